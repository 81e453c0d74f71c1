"""Sets of time, with union, intersection and difference."""

from dataclasses import dataclass

import numpy as np

from advisor.features.kineto.table import Floats, Table, take


@dataclass(frozen=True)
class Intervals:
    """Sorted and disjoint."""

    start: Floats
    end: Floats

    @classmethod
    def covering(cls, start: Floats, end: Floats) -> "Intervals":
        has_length = end > start
        start, end = start[has_length], end[has_length]
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        opens = np.ones(len(start), dtype=bool)
        opens[1:] = start[1:] > reach[:-1]
        return cls(start[opens], reach[np.roll(opens, -1)])

    @classmethod
    def of(cls, table: Table) -> "Intervals":
        return cls.covering(table.start, table.end)

    @property
    def total(self) -> float:
        return float((self.end - self.start).sum())

    def total_before(self, times: Floats) -> Floats:
        last = np.searchsorted(self.start, times, side="right") - 1
        still_to_come = np.maximum(take(self.end, last, -np.inf) - times, 0)
        totals: Floats = take(np.cumsum(self.end - self.start), last, 0) - still_to_come
        return totals

    def __invert__(self) -> "Intervals":
        return Intervals(np.append(-np.inf, self.end), np.append(self.start, np.inf))

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.covering(np.append(self.start, other.start), np.append(self.end, other.end))

    def __and__(self, other: "Intervals") -> "Intervals":
        return self - ~other

    def __sub__(self, other: "Intervals") -> "Intervals":
        rest = ~(~self | other)
        return Intervals.covering(rest.start, rest.end)
