"""The user's files as they were when the check began, and what edits make of them."""

import difflib
import hashlib
import io
import tokenize
from collections.abc import Iterable, Mapping
from pathlib import Path

import libcst as cst

from advisor.model.base import Edit
from advisor.patching.compose import compose, drop_unused_imports, split_lines
from advisor.patching.layout import break_long_calls
from advisor.patching.notebooks import LARGEST_NOTEBOOK_BYTES, Notebook, as_script, is_notebook
from advisor.patching.source import Declined, Source

LARGEST_FILE_BYTES = 2_000_000
LARGEST_CONFIG_BYTES = 100_000
"""Anything larger is data."""


class Project:
    def __init__(self, root: Path, files: Iterable[str] = (), in_place: Mapping[str, bytes] | None = None) -> None:
        """`in_place` has contents that stand in for those on disk."""
        self.root = root
        # A file that the script wrote and then read existed only in the run's scratch.
        self.files = [
            file for file in files if (root / file).is_file() and (root / file).stat().st_size <= _limit(file)
        ]
        self._contents = {file: (root / file).read_bytes() for file in self.files} | dict(in_place or {})
        self._sources: dict[str, Source] = {}
        self._notebooks: dict[str, Notebook] = {}

    def content(self, file: str) -> bytes:
        if file not in self._contents:
            limit = max(_limit(file), LARGEST_FILE_BYTES)
            if (self.root / file).stat().st_size > limit:
                raise Declined(f"{file} is larger than {limit // 10**6} MB")
            self._contents[file] = (self.root / file).read_bytes()
        return self._contents[file]

    def text(self, file: str) -> str:
        """What edits refer to. For a notebook, its code cells joined."""
        return self._notebook(file).script if is_notebook(file) else self.content(file).decode(self._encoding(file))

    def source(self, file: str) -> Source:
        if file not in self._sources:
            try:
                self._sources[file] = Source(file, self.text(file))
            except cst.ParserSyntaxError as error:
                raise Declined(f"LibCST cannot parse {file}: {error.message}") from error
        return self._sources[file]

    def sources(self) -> list[Source]:
        """Every Python file of the user's that the script loaded."""
        return [self.source(file) for file in self.files if is_python(file)]

    def notebooks(self) -> dict[str, Notebook]:
        return {file: self._notebook(file) for file in self._contents if is_notebook(file)}

    def configs(self) -> list[str]:
        return [file for file in self.files if not is_python(file)]

    def digests(self) -> dict[str, str]:
        return {file: proof_digest(file, content) for file, content in sorted(self._contents.items())}

    def patched(self, edits: Iterable[Edit]) -> dict[str, bytes]:
        """The new bytes of each file that the edits change."""
        files = {file: self._encoded(file, text) for file, text in self._edited(edits).items()}
        return {file: content for file, content in files.items() if content != self.content(file)}

    def patch(self, edits: Iterable[Edit]) -> bytes:
        """A unified diff of the files' own bytes, for `git apply`."""
        parts = (_unified(file, self.content(file), new) for file, new in self.patched(edits).items())
        return b"".join(parts)

    def diff(self, edits: Iterable[Edit]) -> str:
        """The same changes, for reading."""
        return "".join(self._readable(file, text) for file, text in self._edited(edits).items())

    def _edited(self, edits: Iterable[Edit]) -> dict[str, str]:
        edits, texts = list(edits), {}
        for file in sorted({edit.file for edit in edits}):
            if any(notebook.writes(file) for notebook in self.notebooks().values()):
                raise Declined(f"a `%%writefile` cell of the notebook would write {file} again")
            text = compose(self.text(file), [edit for edit in edits if edit.file == file])
            texts[file] = self._tidied(file, text) if is_python(file) else text
        return texts

    def _tidied(self, file: str, text: str) -> str:
        try:
            style = self.source(file).module
            text = drop_unused_imports(self.text(file), text)
            return break_long_calls(self.text(file), text, style.default_indent, style.default_newline)
        except SyntaxError as error:
            raise Declined(f"the patched {file} would not parse: {error.msg}") from error

    def _encoded(self, file: str, text: str) -> bytes:
        if is_notebook(file):
            return self._notebook(file).with_cells(self._notebook(file).cells_of(text))
        return text.encode(self._encoding(file))

    def _readable(self, file: str, text: str) -> str:
        if is_notebook(file):
            return self._notebook(file).diff(file, self._notebook(file).cells_of(text))
        return _unified(file, self.text(file).encode(), text.encode()).decode().replace("\r\n", "\n")

    def _notebook(self, file: str) -> Notebook:
        if file not in self._notebooks:
            self._notebooks[file] = Notebook(self.content(file))
        return self._notebooks[file]

    def _encoding(self, file: str) -> str:
        return tokenize.detect_encoding(io.BytesIO(self.content(file)).readline)[0]


def is_python(file: str) -> bool:
    return file.endswith(".py") or is_notebook(file)


def _limit(file: str) -> int:
    if is_notebook(file):
        return LARGEST_NOTEBOOK_BYTES
    return LARGEST_FILE_BYTES if is_python(file) else LARGEST_CONFIG_BYTES


def diff_between(file: str, before: bytes, after: bytes) -> str:
    """For reading. Of a notebook, only its code."""
    old, new = (as_script(content) if is_notebook(file) and content else content for content in (before, after))
    return _unified(file, old, new).decode(errors="replace").replace("\r\n", "\n")


def proof_digest(file: str, content: bytes) -> str:
    """Of the part of a file that a proof rests on."""
    return digest(Notebook(content).code if is_notebook(file) else content)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _unified(file: str, before: bytes, after: bytes) -> bytes:
    name = file.encode().decode("latin-1") + "\t" * (" " in file)
    old, new = (split_lines(content.decode("latin-1")) for content in (before, after))
    lines = difflib.unified_diff(old, new, f"a/{name}", f"b/{name}")
    ending = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + ending for line in lines).encode("latin-1")
