"""Times iterations and their phases as the GPU saw them, without ever waiting for it.

The host only queues work, so its own clock books the GPU's time to whichever later line happens to wait.
"""

from collections import defaultdict
from itertools import pairwise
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
        self._pending: list[tuple[Iteration, int, int]] = []
        work.before.append(self._begin)
        work.after.append(self._end)

    def _begin(self, event: Event) -> None:
        if self.stream is None and event.kind == "forward" and (gpus := machine.used_gpus()):
            self.stream = self.work.torch.cuda.current_stream(gpus[0])
        self.mark(event.kind)

    def _end(self, _: Event) -> None:
        self.mark(self.work.open[-2].kind if len(self.work.open) > 1 else "other")

    def mark(self, phase: str = "other") -> int | None:
        """The mark's number, or None where the host's clock has to do."""
        if self.stream is None or len(self.marks) >= MOST_MARKS or self.work.torch.cuda.is_current_stream_capturing():
            return None
        event = self.work.torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        self.marks.append((event, phase.replace("loss", "forward")))
        return len(self.marks) - 1

    def book(self, iteration: Iteration, start: int | None, end: int | None) -> None:
        """Have `settle` replace the iteration's `seconds` and `phases`."""
        if start is not None and end is not None:
            self._pending.append((iteration, start, end))

    def settle(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        try:
            self.stream.synchronize()
        except RuntimeError:  # a failed kernel, which the script's own traceback reports
            return
        spans = [(phase, a.elapsed_time(b) / 1000) for (a, phase), (b, _) in pairwise(self.marks)]
        for iteration, start, end in pending:
            spent = defaultdict[str, float](float)
            for phase, seconds in spans[start:end]:
                spent[phase] += seconds
            iteration.seconds = sum(spent.values())
            # Only a DataLoader's fetches are marked.
            spent["data"] = spent["data"] or min(iteration.phases["data"], spent["other"])
            iteration.phases = {phase: spent[phase] for phase in iteration.phases}
