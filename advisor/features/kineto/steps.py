"""Finds the steps, and the window of time that every figure refers to."""

from dataclasses import dataclass, replace
from typing import Literal, SupportsFloat

import numpy as np

from advisor.features.kineto.events import Events
from advisor.features.kineto.intervals import Intervals
from advisor.features.kineto.nesting import outermost
from advisor.features.kineto.table import Floats, Mask, Table

OPTIMIZER_STEP = r"Optimizer\.step#"


@dataclass(frozen=True)
class Steps:
    source: Literal["ProfilerStep", "Optimizer.step"] | None
    start: Floats
    end: Floats
    """Without a source, one step that spans the trace."""
    window: Intervals
    thread: int
    """The thread that runs the training loop."""

    def hold(self, times: Floats) -> Mask:
        return (times >= float(self.window.start[0])) & (times <= float(self.window.end[0]))

    def during(self, table: Table) -> Table:
        return table[self.hold(table.start)]

    def per_step(self, count: SupportsFloat) -> float:
        return round(float(count) / len(self.start), 3)

    def ms_per_step(self, microseconds: SupportsFloat) -> float:
        return round(float(microseconds) / 1000 / len(self.start), 6)


def find_steps(events: Events) -> Steps:
    marks = events.annotations.only("ProfilerStep#")
    if len(marks):
        marks = marks[marks.thread == _busiest_thread(marks)]
        window = _window(marks.start[0], marks.end.max())
        return Steps("ProfilerStep", marks.start, marks.end, window, int(marks.thread[0]))
    tables = [table for table in (events.operators, events.annotations, events.runtime, events.gpu) if len(table)]
    window = _window(min(table.start[0] for table in tables), max(table.end.max() for table in tables))
    updates = optimizer_steps(events)
    if len(updates):
        updates = updates[updates.thread == _busiest_thread(updates)]
        # With several optimizers, the rarest marks the cycle, and the last of equally rare ones ends it.
        counts = updates.total_by_name()[updates.name]
        ends = updates.end[updates.name == updates.name[counts == counts.min()][-1]]
        return Steps("Optimizer.step", np.append(window.start, ends[:-1]), ends, window, int(updates.thread[0]))
    forward = events.operators[~events.operators.named("autograd::")]
    return Steps(None, window.start, window.end, window, _busiest_thread(forward if len(forward) else events.runtime))


def optimizer_steps(events: Events) -> Table:
    # A subclass that calls `super().step()` is recorded twice.
    return outermost(events.annotations.only(OPTIMIZER_STEP))


def optimizer_updates(events: Events) -> Table:
    """Those steps, from the end of the last backward pass in each. Lightning runs both passes there, as a closure."""
    calls = optimizer_steps(events)
    ends = np.append(-np.inf, np.sort(events.operators.only("autograd::engine::evaluate_function").end))
    return replace(calls, start=np.maximum(calls.start, ends[np.searchsorted(ends, calls.end) - 1]))


def loader_waits(events: Events, steps: Steps) -> Table:
    """Only on the loop's thread: a loader that a background thread drains makes nobody wait."""
    waits = events.annotations.only(r"enumerate\(DataLoader\)")
    return waits[waits.thread == steps.thread]


def _window(start: float, end: float) -> Intervals:
    # At least a nanosecond, since shares divide by it.
    return Intervals(np.array([start]), np.array([max(end, start + 1e-3)]))


def _busiest_thread(table: Table) -> int:
    return int(np.bincount(table.thread, table.duration, minlength=1).argmax())
