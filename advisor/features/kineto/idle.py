"""Explains the gaps in the GPU's work."""

import numpy as np

from advisor.features.kineto.intervals import Intervals
from advisor.features.kineto.launches import Launches
from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import NONE, Floats, Table
from advisor.model.trace import IdleTime


class Gaps:
    def __init__(self, launches: Launches, steps: Steps) -> None:
        self._steps = steps
        self.window = launches.window_of(steps)
        self.idle = self.window - Intervals.of(launches.work)
        self._starved = self.idle - _queued(launches)

    def idle_after(self, waits: Table) -> Floats:
        """The most that removing each wait could win back. A host that ran ahead would hide loading too."""
        return _charge_to_waits(self._starved, waits)

    def causes(self, waits: Table, loader: Table, communication: Intervals) -> IdleTime:
        loading = self.idle & Intervals.of(loader)
        communicating = (self.idle - loading) & communication
        starved = self._starved - loading - communicating - Intervals.of(waits)
        sync = float(_charge_to_waits(starved, waits).sum())
        ms = self._steps.ms_per_step
        return IdleTime(
            loader_ms=ms(loading.total) if len(loader) else None,
            sync_ms=ms(sync),
            communication_ms=ms(communicating.total),
            launch_ms=ms(max(starved.total - sync, 0)),
            other_ms=ms(max(self.idle.total - loading.total - communicating.total - starved.total, 0)),
        )


def _queued(launches: Launches) -> Intervals:
    """When the next GPU event was already launched, or its launch is not in the trace."""
    work = launches.work
    previous_end = np.append(0, np.maximum.accumulate(work.end)[:-1])
    launched = np.where(launches.call != NONE, launches.calls.end, 0)
    return Intervals.covering(np.maximum(previous_end, launched), work.start)


def _charge_to_waits(idle: Intervals, waits: Table) -> Floats:
    """A wait costs the host its lead over the GPU. Later idle time is its fault, up to the time it blocked."""
    following = idle.total_before(np.append(waits.start[1:], idle.end.max(initial=0))[: len(waits)])
    following = following - idle.total_before(waits.end)
    blocked = waits.duration.tolist()
    charged = [0.0] * len(waits)
    unspent: list[int] = []
    for row, gap in enumerate(following.tolist()):
        unspent.append(row)
        while gap > 0 and unspent:
            latest = unspent[-1]
            room = blocked[latest] - charged[latest]
            charged[latest] += min(gap, room)
            if room <= gap:
                unspent.pop()
            gap -= room
    return np.array(charged)
