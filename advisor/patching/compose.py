"""Applies the edits of any set of fixes to a file's original text."""

import ast
import re
from collections.abc import Iterable

from advisor.model.base import Edit
from advisor.patching.source import Declined

# At one offset: a block closes, imports and whole lines go in, a block opens, and then text is replaced.
_ORDER = {"dedent": 0, "import": 1, "replace": 2, "indent": 3}
_OPEN, _CLOSE = "\0(", "\0)"
LINES = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def compose(text: str, edits: Iterable[Edit]) -> str:
    ordered = sorted(_without_repeats(edits), key=_rank)
    pieces, position = [], 0
    for edit in ordered:
        if edit.start < position:
            raise Declined(f"another fix changes the same code in {edit.file}")
        marker = {"indent": edit.text + _OPEN, "dedent": _CLOSE}.get(edit.kind, edit.text)
        pieces += [text[position : edit.start], marker]
        position = edit.end
    unit = next((edit.text for edit in ordered if edit.kind == "dedent"), "")
    return _indent_marked("".join(pieces) + text[position:], unit)


def _rank(edit: Edit) -> tuple[int, bool, float, str]:
    within_a_line = edit.kind == "replace" and not edit.text.endswith(("\n", "\r"))
    order = 4 if within_a_line else _ORDER[edit.kind]
    return edit.start, edit.end > edit.start, order, (edit.text.strip() or "~") if edit.kind == "import" else ""


def _without_repeats(edits: Iterable[Edit]) -> list[Edit]:
    """Two fixes may need the same import or helper. Two blocks that end together both need their end."""
    kept: list[Edit] = []
    for edit in edits:
        is_whole_lines = edit.text.endswith(("\n", "\r")) or edit.end > edit.start
        if edit.kind in ("indent", "dedent") or not is_whole_lines or edit not in kept:
            kept.append(edit)
    return kept


def _indent_marked(text: str, unit: str) -> str:
    lines, depth = [], 0
    for line in LINES.findall(text):
        while line.startswith((_OPEN, _CLOSE)):
            depth, line = depth + (1 if line.startswith(_OPEN) else -1), line[2:]
        line = line.replace(_CLOSE, "")  # a block that ends the file, with no last newline
        lines.append(unit * depth + line if line.strip() else line)
    return "".join(lines)


def drop_unused_imports(original: str, patched: str) -> str:
    """Remove an import of one name that only the patch has made unused."""
    tree = ast.parse(patched)
    lost = _names_read(ast.parse(original)) - _names_read(tree)
    lines = LINES.findall(patched)
    for statement in reversed(tree.body):
        if isinstance(statement, ast.Import | ast.ImportFrom) and len(statement.names) == 1:
            index = statement.lineno - 1
            alone = lines[index].strip() == ast.unparse(statement)
            if alone and (statement.names[0].asname or statement.names[0].name) in lost:
                own_paragraph = not "".join(lines[max(index - 1, 0) : index] + lines[index + 1 : index + 2]).strip()
                del lines[index : index + 1 + own_paragraph]
    return "".join(lines)


def _names_read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def split_lines(text: str) -> list[str]:
    """As git splits them: at line feeds only."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)
