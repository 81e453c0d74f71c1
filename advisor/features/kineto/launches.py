"""Joins GPU events to the host calls that launched them."""

from dataclasses import dataclass

import numpy as np

from advisor.features.kineto.events import Events
from advisor.features.kineto.intervals import Intervals
from advisor.features.kineto.kernel_names import COLLECTIVE, TRANSFER
from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import NONE, Ints, Mask, Table, find, take


@dataclass(frozen=True)
class Launches:
    """GPU events, each beside its launch. One graph launch stands beside many kernels."""

    work: Table
    call: Ints
    """Rows of `runtime`, or NONE."""
    runtime: Table

    def __getitem__(self, rows: Mask) -> "Launches":
        return Launches(self.work[rows], self.call[rows], self.runtime)

    @property
    def calls(self) -> Table:
        """A row for each GPU event. A missing launch is on no thread, so nothing encloses it."""
        runtime, rows = self.runtime, self.call
        columns = (runtime.name, runtime.thread, runtime.start, runtime.end, runtime.link, runtime.size)
        return Table(runtime.names, *(take(column, rows) for column in columns))

    def of_steps(self, steps: Steps) -> "Launches":
        """The work that the steps asked for, even where the GPU got to it after they ended."""
        first_call = self.runtime.link[self.runtime.link != NONE].min() if (self.call != NONE).any() else NONE
        # Correlation ids count up, so a lower one was launched before the trace began.
        unlaunched = (self.work.link >= first_call) & steps.hold(self.work.start)
        return self[np.where(self.call != NONE, steps.hold(self.calls.start), unlaunched)]

    def window_of(self, steps: Steps) -> Intervals:
        """When the GPU went through the steps. It lags behind a host that never waits for it."""
        own, start, end = self.of_steps(steps).work, steps.window.start, steps.window.end
        if not len(own):
            return steps.window
        earlier = self.work.end[self.work.start < own.start.min()]
        free = min(own.start.min(), earlier.max(initial=-np.inf))
        return Intervals(np.maximum(start, free), np.maximum(end, own.end.max()))


def join_launches(events: Events) -> Launches:
    """For the busiest device."""
    devices, device = np.unique(events.gpu.thread, return_inverse=True)
    work = events.gpu
    if len(devices) > 1:
        work = work[device == np.bincount(device, work.duration).argmax()]
    return Launches(work, find(events.runtime.link, work.link), events.runtime)


def computation(work: Table) -> Table:
    return work[~work.named(TRANSFER) & ~work.named(COLLECTIVE)]
