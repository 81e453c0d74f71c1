"""What every record shares."""

from typing import Literal, get_args

from .record import Record

Effect = Literal["exact", "rounding", "random-stream", "precision", "training"]
"""How far a fix may move the result, from least to most."""

EFFECTS: tuple[Effect, ...] = get_args(Effect)


def weakest(effects: list[Effect]) -> Effect:
    return max(effects, key=EFFECTS.index)


class AdvisorError(Exception):
    """A failure that the user can act on. The message names the cause and what to do."""


class Site(Record):
    """A place in the user's code. `file` is relative to the project's root, with forward slashes."""

    file: str
    line: int
    call_end: tuple[int, int] | None = None
    """Line and UTF-8 column at which the running call ends, which tells calls on one line apart."""
    cell: int | None = None
    """In a report on a notebook: the cell, from 1, in which `line` counts. Rules see one text, without cells."""

    def __str__(self) -> str:
        return place(self.file, self.line, self.cell)


def place(file: str, line: int, cell: int | None = None) -> str:
    return f"{file}:{line}" if cell is None else f"{file}, cell {cell}, line {line}"


class Edit(Record):
    """A change to a span of a file's original text. Edits to separate spans compose in any order."""

    file: str
    start: int
    end: int
    text: str
    kind: Literal["replace", "import", "indent", "dedent"] = "replace"
    """`indent` opens a block with the header `text`. `dedent` closes it, and its `text` is one level of indent."""
