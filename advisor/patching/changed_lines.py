"""Which lines differ between two versions of a project."""

import difflib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

from advisor.patching.notebooks import as_script, is_notebook
from advisor.patching.project import LARGEST_CONFIG_BYTES, is_python

Files = Mapping[str, bytes | None]


@dataclass(frozen=True)
class ChangedLine:
    file: str
    line: int
    text: bytes
    is_code: bool
    """Whether it could run. A line that was removed together with its `def` does not count."""

    @property
    def code(self) -> str:
        """Without its indent and its comment."""
        return " ".join(f" {self.text.decode(errors='replace')}".partition(" #")[0].split())


@dataclass(frozen=True)
class ChangedLines:
    added: list[ChangedLine] = field(default_factory=list)
    """By their numbers in the second version, and `removed` by those in the first."""
    removed: list[ChangedLine] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    """Changed files that hold no Python."""

    def by_file(self) -> dict[str, list[int]]:
        files: dict[str, list[int]] = {}
        for each in (each for each in self.added if each.is_code):
            files.setdefault(each.file, []).append(each.line)
        return files


def content_of(root: Path, files: Files, file: str) -> bytes:
    """In the version that has `files` in place of those on disk. A file that is not there is empty."""
    if file in files:
        return files[file] or b""
    return (root / file).read_bytes() if (root / file).is_file() else b""


def changed_lines(root: Path, before: Files, after: Files) -> ChangedLines:
    changed = ChangedLines()
    for file in sorted({*before, *after}):
        old, new = (content_of(root, version, file) for version in (before, after))
        changed.other_files.extend([file] * (old != new and not is_python(file)))
        if not is_python(file) and max(len(old), len(new)) > LARGEST_CONFIG_BYTES:
            continue
        old_lines, new_lines = (_script(file, content).splitlines() for content in (old, new))
        kept = unchanged_lines(file, old, new)
        taken_over = set(kept.values())
        was, now = (code_lines(file, content) if is_python(file) else {} for content in (old, new))
        changed.removed.extend(
            ChangedLine(file, number, text, number in was and was[number] in {0, *kept} and bool(new))
            for number, text in enumerate(old_lines, 1)
            if number not in kept
        )
        changed.added.extend(
            ChangedLine(file, number, text, number in now)
            for number, text in enumerate(new_lines, 1)
            if number not in taken_over
        )
    return changed


def unchanged_lines(file: str, old: bytes, new: bytes) -> dict[int, int]:
    """From their old numbers to their new ones."""
    old_lines, new_lines = (_script(file, content).splitlines() for content in (old, new))
    same = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False).get_matching_blocks()
    return {block.a + offset + 1: block.b + offset + 1 for block in same for offset in range(block.size)}


def code_lines(file: str, content: bytes) -> dict[int, int]:
    """Each line that does something, with the first line of its function or 0. Empty if the file does not compile."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = compile(_script(file, content), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    starts = (
        (line, code.co_firstlineno * (code is not module))
        for code in _within(module)
        for _, _, line in code.co_lines()
        if line
    )
    return dict(sorted(starts)) if content.strip() else {}


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _script(file: str, content: bytes) -> bytes:
    return as_script(content) if is_notebook(file) and content else content
