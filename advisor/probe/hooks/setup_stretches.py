"""Where the set-up spends its time, in order."""

import sys
from collections.abc import Callable

from ...model.base import Site
from ...model.scouting import Stretch
from .sampler import Sampler, Stack
from .sites import Sites


class SetUpStretches:
    def __init__(self, sites: Sites, has_optimizer: Callable[[], bool]) -> None:
        self.stretches: list[Stretch] = []
        self._has_optimizer = has_optimizer
        self._last: tuple[Stack, bool] | None = None
        self._sampler = Sampler(sites, self._book)

    def end(self) -> None:
        self._sampler.sample()
        self._sampler.stop()

    def _book(self, stack: Stack, seconds: float) -> None:
        can_fork = not (self._has_optimizer() or getattr(sys.modules.get("torch.cuda"), "_initialized", False))
        if (stack, can_fork) != self._last:
            self._last = stack, can_fork
            sites = [Site(file=file, line=line) for file, line in stack]
            self.stretches.append(Stretch(stack=sites, seconds=0.0, can_fork=can_fork))
        self.stretches[-1].seconds += seconds
