"""A notebook's code cells as one Python text. The probe runs that text, and rules read and edit it."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

from .magics import as_python, cell_as_python, split_magic

SUFFIX = ".ipynb"
BORDER = "# <notebook cell>\n"
"""Starts each cell. It has no number, so that new Markdown cells leave every offset as it is."""

_MARGIN = "\n\n"  # keeps the border apart from the comments that belong to a statement
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class BadNotebook(ValueError):
    """The message completes "The notebook ..."."""


@dataclass(frozen=True)
class Cell:
    number: int
    """From 1, counting Markdown cells too."""
    lines: list[str]
    """As saved, with their endings."""
    python: list[str]
    """What runs in place of each line."""
    body: range
    """The lines between a cell magic or blank lines above, and blank lines below."""
    not_run: list[str]
    first_line: int
    """In the joined text."""


def read_cells(content: bytes) -> list[Cell]:
    """The code cells that are not empty."""
    cells: list[Cell] = []
    first_line = gap = (BORDER + _MARGIN).count("\n") + 1
    for number, source in _sources(content):
        cells.append(cell_from(source, number, first_line))
        first_line += len(cells[-1].lines) + gap
    if not cells:
        raise BadNotebook("has no code to run")
    return cells


def cell_from(source: str, number: int, first_line: int) -> Cell:
    lines = _LINE.findall(source)
    plain = [line.rstrip("\r\n") for line in lines]
    start, magic = split_magic(plain)
    python, not_run = cell_as_python(magic, plain[start:]) or as_python(plain[start:])
    python = [""] * (len(plain) - len(python)) + python
    filled = [index for index, line in enumerate(python) if line.strip()]
    try:
        ast.parse("\n".join(python) + "\n")
    except (SyntaxError, ValueError) as error:
        place = f"cell {number}, line {getattr(error, 'lineno', None) or 1}"
        raise BadNotebook(f"has a syntax error in {place}: {getattr(error, 'msg', error)}") from error
    return Cell(number, lines, python, range(filled[0], filled[-1] + 1) if filled else range(0), not_run, first_line)


def joined(cells: list[Cell]) -> str:
    return "".join(BORDER + _MARGIN + "\n".join(cell.python) + "\n\n" for cell in cells)


def locate(cells: list[Cell], line: int) -> tuple[Cell, int]:
    """The cell that holds a line of the joined text, and the line's number within it."""
    cell = next((each for each in reversed(cells) if each.first_line <= line), cells[0])
    return cell, min(max(line - cell.first_line + 1, 1), len(cell.lines))


def not_run(cells: list[Cell], most: int = 4) -> str:
    """A sentence on the commands that a check leaves out, or nothing."""
    commands = [f"`{command[:60]}` (cell {cell.number})" for cell in cells for command in cell.not_run]
    if not commands:
        return ""
    rest = f" and {len(commands) - most} more" if len(commands) > most else ""
    return (
        f"These commands of the notebook were not run: {', '.join(commands[:most])}{rest}. "
        "What they install or make must be there already, and their own time is not measured."
    )


def _sources(content: bytes) -> list[tuple[int, str]]:
    try:
        notebook = json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise BadNotebook(f"is not valid JSON ({error})") from error
    try:
        _refuse_foreign(notebook)
        code = [(number, "".join(cell["source"])) for number, cell in enumerate(notebook["cells"], 1) if _runs(cell)]
    except (AttributeError, KeyError, TypeError) as error:
        raise BadNotebook("does not have the cells that Jupyter saves") from error
    return [(number, source) for number, source in code if source.strip()]


def _runs(cell: Any) -> bool:
    return cell["cell_type"] == "code" and "skip-execution" not in cell.get("metadata", {}).get("tags", ())


def _refuse_foreign(notebook: Any) -> None:
    if notebook["nbformat"] != 4:
        raise BadNotebook(f"has format version {notebook['nbformat']}, and only version 4 is read")
    metadata = notebook.get("metadata", {})
    language = metadata.get("kernelspec", {}).get("language") or metadata.get("language_info", {}).get("name")
    if language and not language.lower().startswith("python"):
        raise BadNotebook(f"is written in {language}, and only Python can be checked")
