"""Times iterations and their phases as the GPU saw them, without ever waiting for it.

The host only queues work, so its own clock books the GPU's time to whichever later line happens to wait.
"""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any

from ...model.scouting import Iteration
from . import machine
from .work import Event, Work

MOST_MARKS = 50_000


class DeviceClock:
    def __init__(self, work: Work) -> None:
        self.work = work
        self.stream: Any = None
        self.marks: list[tuple[Any, str]] = []
        """A CUDA event, and the phase that begins with it."""
        self.resting_phase = "other"
        """That of the time between two events."""
        self.left_out: set[int] = set()
        """Marks that begin time which belongs to no iteration."""
        self._marked: list[float] = []
        self._reached: list[float] = []
        self._pending: list[tuple[Iteration, int, int]] = []
        work.before.append(self._begin)
        work.after.append(self._end)

    def _begin(self, event: Event) -> None:
        if self.stream is None and event.kind == "forward" and (gpus := machine.used_gpus()):
            self.stream = self.work.torch.cuda.current_stream(gpus[0])
        self.mark(event.kind)

    def _end(self, _: Event) -> None:
        self.mark(self.work.open[-2].kind if len(self.work.open) > 1 else None)

    def mark(self, phase: str | None = None) -> int | None:
        """The mark's number, or None where the host's clock has to do."""
        if self.stream is None or len(self.marks) >= MOST_MARKS or self.work.torch.cuda.is_current_stream_capturing():
            return None
        event = self.work.torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        self.marks.append((event, (phase or self.resting_phase).replace("loss", "forward")))
        self._marked.append(perf_counter())
        return len(self.marks) - 1

    def book(self, iteration: Iteration, start: int | None, end: int | None) -> None:
        """Have `settle` replace the iteration's `seconds` and `phases`."""
        if start is not None and end is not None:
            self._pending.append((iteration, start, end))

    def caught_up(self, moment: float) -> float:
        """When the GPU had done what the host had queued by that moment. It is known after `settle`."""
        last = min(bisect_right(self._marked, moment), len(self._reached)) - 1
        return max(moment, self._reached[last]) if last >= 0 else moment

    def settle(self) -> None:
        pending, self._pending = self._pending, []
        if not self.marks:
            return
        try:
            self.stream.synchronize()
        except RuntimeError:  # a failed kernel, which the script's own traceback reports
            return
        spans = [(phase, a.elapsed_time(b) / 1000) for (a, phase), (b, _) in pairwise(self.marks)]
        elapsed = list(accumulate((seconds for _, seconds in spans), initial=0.0))
        # The GPU reaches no mark before the host has made it, and that ties the two clocks together.
        origin = max(marked - seconds for marked, seconds in zip(self._marked, elapsed, strict=True))
        self._reached = [origin + seconds for seconds in elapsed]
        for iteration, start, end in pending:
            spent = defaultdict[str, float](float)
            for mark, (phase, seconds) in enumerate(spans[start:end], start):
                spent[phase] += 0 if mark in self.left_out and start not in self.left_out else seconds
            iteration.seconds = sum(spent.values())
            # Only a DataLoader's fetches are marked.
            spent["data"] = spent["data"] or min(iteration.phases["data"], spent["other"])
            iteration.phases = {phase: spent[phase] for phase in iteration.phases}
