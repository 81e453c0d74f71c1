"""Finds the range that encloses an event. Ids in the trace often fail to name it, but thread and time do."""

import numpy as np

from advisor.features.kineto.table import NONE, Floats, Ints, Table, take


class Nesting:
    def __init__(self, ranges: Table) -> None:
        self.ranges = ranges
        # Laying the threads end to end on one axis lets a single search serve them all.
        self._stride = float(ranges.end.max(initial=0)) + 1
        self._rows = np.argsort(ranges.thread, kind="stable")
        self._start = self._on_axis(ranges.thread, ranges.start)[self._rows]
        self._end = self._on_axis(ranges.thread, ranges.end)[self._rows]
        self._parent = _parents(self._start, self._end)

    @property
    def parent(self) -> Ints:
        parent = np.empty_like(self._parent)
        parent[self._rows] = take(self._rows, self._parent)
        return parent

    def around(self, events: Table) -> Ints:
        return self.at(events.thread, events.middle)

    def at(self, thread: Ints, time: Floats) -> Ints:
        """The row of the innermost range at each moment, or NONE."""
        points = self._on_axis(thread, time)
        found = np.searchsorted(self._start, points, side="right") - 1
        climbing = np.flatnonzero(found != NONE)
        while len(climbing := climbing[self._end[found[climbing]] < points[climbing]]):
            found[climbing] = self._parent[found[climbing]]
            climbing = climbing[found[climbing] != NONE]
        return take(self._rows, found)

    def _on_axis(self, thread: Ints, time: Floats) -> Floats:
        points: Floats = thread * self._stride + np.minimum(time, self._stride - 0.5)
        return points


def outermost(ranges: Table) -> Table:
    return ranges[Nesting(ranges).parent == NONE]


def _parents(start: Floats, end: Floats) -> Ints:
    # Times are rounded, so a child may stick out of its parent. Its middle does not.
    middles, ends = ((start + end) / 2).tolist(), end.tolist()
    parents: list[int] = []
    for row, middle in enumerate(middles):
        parent = row - 1
        while parent != NONE and ends[parent] <= middle:
            parent = parents[parent]
        parents.append(parent)
    return np.array(parents, dtype=int)
