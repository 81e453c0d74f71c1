"""Events as columns of numbers."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]

NONE = -1
"""Stands for a missing id, size or row."""


@dataclass(frozen=True)
class Table:
    names: list[str]
    """The distinct names, which `name` points into."""
    name: Ints
    thread: Ints
    """The host thread, or for GPU events the device."""
    start: Floats
    end: Floats
    link: Ints
    """The correlation id of runtime calls and GPU events, or an operator's autograd sequence number."""
    size: Ints

    def __len__(self) -> int:
        return len(self.name)

    def __getitem__(self, rows: Mask | Ints) -> "Table":
        columns = (self.name, self.thread, self.start, self.end, self.link, self.size)
        return Table(self.names, *(column[rows] for column in columns))  # type: ignore[arg-type]

    @cached_property
    def duration(self) -> Floats:
        return self.end - self.start

    @cached_property
    def middle(self) -> Floats:
        return (self.start + self.end) / 2

    def name_of(self, row: int) -> str:
        return self.names[int(self.name[row])]

    def named(self, pattern: str) -> Mask:
        """The rows whose name starts with a match."""
        matches = re.compile(pattern).match
        return np.array([matches(name) is not None for name in self.names], dtype=bool)[self.name]

    def only(self, pattern: str) -> "Table":
        return self[self.named(pattern)]

    def total_by_name(self, weights: Floats | None = None) -> Floats:
        return np.bincount(self.name, weights, minlength=len(self.names)).astype(float)


def take(values: NDArray[Any], rows: Ints, missing: float = NONE) -> NDArray[Any]:
    """`values[rows]`, where a row may be NONE."""
    return np.append(values, np.array(missing, dtype=values.dtype))[rows]


def find(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted key, the last row that has it."""
    order = np.argsort(keys, kind="stable")
    rows = take(order, np.searchsorted(keys[order], wanted, side="right") - 1)
    return np.where((take(keys, rows) == wanted) & (wanted != NONE), rows, NONE)


def largest(values: Floats, limit: int) -> list[int]:
    """The rows of the largest positive values, in descending order."""
    return [int(row) for row in np.argsort(-values, kind="stable")[:limit] if values[row] > 0]


def total_by_row(rows: Ints, values: Floats, length: int) -> Floats:
    return np.bincount(rows[rows != NONE], values[rows != NONE], minlength=length).astype(float)
