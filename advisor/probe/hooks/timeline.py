"""Notes when each loop and chore ran, and samples the user's stack meanwhile."""

import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ...model.timeline import Period, Round, Sample, Span, Timeline
from .sampler import Sampler, Stack
from .sites import Sites
from .work import Work

MOST_SAMPLES = 20_000


class TimelineRecorder:
    """It keeps the host's times, which `result` turns into those of the timeline."""

    def __init__(self, sites: Sites, work: Work) -> None:
        self.sites, self.work = sites, work
        self.spans: list[dict[str, Any]] = []
        """The fields of each `Span`."""
        self._samples: list[Sample] = []
        self._stacks: dict[Stack, int] = {}
        self._sampler: Sampler | None = None
        self._was_preloaded = "torch" in sys.modules

    def start_sampling(self) -> None:
        self._sampler = Sampler(self.sites, self._book)

    def _book(self, stack: Stack, seconds: float) -> None:
        innermost = self.work.open[-1:]
        if len(self._samples) < MOST_SAMPLES:
            index = self._stacks.setdefault(stack, len(self._stacks))
            self._samples.append(Sample(perf_counter(), seconds, index, innermost[0].kind if innermost else ""))

    def result(
        self, clock: Callable[[float], float], first_work: float, running: list[dict[str, Any]], periods: list[Period]
    ) -> Timeline:
        def placed(span: dict[str, Any]) -> Span:
            rounds = [Round(clock(each.start), clock(each.end), *each[2:]) for each in span.get("rounds", ())]
            times: dict[str, Any] = {"start": clock(span["start"]), "end": clock(span["end"]), "rounds": rounds}
            return Span(**span | times)

        samples = self._samples[:]  # before the stacks, to which the sampler may still add
        return Timeline(
            first_work=clock(first_work),
            end=clock(perf_counter()),
            spans=[placed(span) for span in [*self.spans, *running]],
            periods=periods,
            samples=[each._replace(time=clock(each.time)) for each in samples],
            stacks=[list(stack) for stack in list(self._stacks)],
            was_preloaded=self._was_preloaded,
        )
