"""Cuts a timing run into slices, by the host's clock or by a GPU's."""

from itertools import pairwise
from time import perf_counter
from typing import Any

from . import machine

SHORTEST_LAP_SECONDS = 1e-6
"""A GPU that is behind may pass two events at once, and laps are divided by each other."""


class HostStopwatch:
    can_pause = True

    def __init__(self) -> None:
        self.laps = 0
        self._seconds: list[float] = []
        self._since = 0.0

    def resume(self) -> None:
        """Time since the last lap is left out."""
        self._since = perf_counter()

    def lap(self, last: bool) -> None:
        machine.synchronize()
        self._seconds.append(perf_counter() - self._since)
        self.laps += 1

    def seconds(self) -> list[float]:
        return self._seconds


class GpuStopwatch:
    """A lap ends when the GPU gets to it, and the host never waits for that.

    The host prepares a step while the GPU computes the one before. A wait or a pause would end that overlap, and the
    slice would then take the sum of two times of which the script only ever pays the longer.
    """

    can_pause = False

    def __init__(self, cuda: Any, gpu: int) -> None:
        self.cuda, self.stream = cuda, cuda.current_stream(gpu)
        self.laps = 0
        self._events: list[Any] = []

    def resume(self) -> None:
        if not self._events:
            self._mark()

    def lap(self, last: bool) -> None:
        if last:
            machine.synchronize()  # for work on other streams and cards
        self._mark()
        self.laps += 1

    def _mark(self) -> None:
        self._events.append(self.cuda.Event(enable_timing=True))
        self._events[-1].record(self.stream)

    def seconds(self) -> list[float]:
        try:
            self.stream.synchronize()
        except RuntimeError:  # a failed kernel, which the script's own traceback reports
            return []
        return [max(SHORTEST_LAP_SECONDS, start.elapsed_time(end) / 1000) for start, end in pairwise(self._events)]


Stopwatch = HostStopwatch | GpuStopwatch


def new_stopwatch() -> Stopwatch:
    gpus = machine.used_gpus()
    return GpuStopwatch(machine.cuda_in_use(), gpus[0]) if gpus else HostStopwatch()
