"""Which lines of code differ between two versions of a project."""

import difflib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType

from advisor.patching.notebooks import as_script, is_notebook
from advisor.patching.project import is_python

Files = Mapping[str, bytes | None]


@dataclass(frozen=True)
class CodeLine:
    file: str
    line: int
    text: bytes
    function_is_gone: bool = False
    """For a removed line: its `def` was removed with it."""


@dataclass(frozen=True)
class ChangedLines:
    added: list[CodeLine] = field(default_factory=list)
    """By their numbers in the second version, and `removed` by those in the first."""
    removed: list[CodeLine] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    """Changed files that hold no Python."""

    def by_file(self) -> dict[str, list[int]]:
        files: dict[str, list[int]] = {}
        for each in self.added:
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
        if not is_python(file):
            changed.other_files.extend([file] * (old != new))
            continue
        old_lines, new_lines = (_script(file, content).splitlines() for content in (old, new))
        same = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False).get_matching_blocks()
        kept = {block.a + offset + 1 for block in same for offset in range(block.size)}
        taken_over = {block.b + offset + 1 for block in same for offset in range(block.size)}
        for line, start in code_lines(file, old).items():
            if line not in kept:
                changed.removed.append(CodeLine(file, line, old_lines[line - 1], start not in kept or not new))
        changed.added.extend(CodeLine(file, n, new_lines[n - 1]) for n in code_lines(file, new) if n not in taken_over)
    return changed


def code_lines(file: str, content: bytes) -> dict[int, int]:
    """Each line that does something, with the first line of its function. None, if the file does not compile."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = compile(_script(file, content), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    starts = ((line, code.co_firstlineno) for code in _within(module) for _, _, line in code.co_lines() if line)
    return dict(sorted(starts)) if content.strip() else {}


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _script(file: str, content: bytes) -> bytes:
    return as_script(content) if is_notebook(file) and content else content
