"""`# advisor: ignore`, which protects the statement on any of whose lines it stands."""

import io
import re
import tokenize
from collections.abc import Iterator
from functools import lru_cache

from advisor.model.base import Edit, Site
from advisor.patching.compose import split_lines
from advisor.patching.project import Project, is_python

IGNORE_COMMENT = re.compile(r"#\s*advisor:\s*ignore(?:\[([^\]]*)\])?")


def is_ignored(rule: str, site: Site, project: Project) -> bool:
    return any(site.line in lines for lines in _protected(rule, site.file, project))


def protected_line(rule: str, edit: Edit, project: Project) -> int | None:
    """The first line of a protected statement that the edit would change. Indenting it changes nothing."""
    lengths = [len(line) for line in split_lines(project.text(edit.file))]
    for lines in _protected(rule, edit.file, project) if edit.kind == "replace" else ():
        start, end = sum(lengths[: lines.start - 1]), sum(lengths[: lines.stop - 1])
        is_new_line = edit.start == edit.end and (edit.text.rstrip(" \t").endswith("\n") or edit.text[:1] in "\r\n")
        if edit.start < end and start < edit.end and not is_new_line:
            return lines.start
    return None


def _protected(rule: str, file: str, project: Project) -> Iterator[range]:
    for lines, names in _comments(project.text(file), is_python(file)):
        if names is None or rule in re.split(r"[\s,]+", names):
            yield lines


@lru_cache(maxsize=64)
def _comments(text: str, is_code: bool) -> list[tuple[range, str | None]]:
    """Of a block, such as a loop, the statement is its head."""
    if not is_code or not IGNORE_COMMENT.search(text):
        matches = enumerate(map(IGNORE_COMMENT.search, split_lines(text)), 1)
        return [(range(line, line + 1), match[1]) for line, match in matches if match]
    found, pending, first = [], list[str | None](), 0
    for token in tokenize.generate_tokens(io.StringIO(text, newline=None).readline):
        if token.type == tokenize.COMMENT:
            pending += [match[1] for match in IGNORE_COMMENT.finditer(token.string) if first]
        elif token.type == tokenize.NEWLINE:
            found += [(range(first, token.start[0] + 1), names) for names in pending]
            pending, first = [], 0
        elif token.type not in (tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
            first = first or token.start[0]
    return found
