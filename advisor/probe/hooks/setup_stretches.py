"""Where the set-up spends its time, in order."""

import sys
from collections.abc import Callable
from typing import Any

from ...model.base import Site
from ...model.scouting import Stretch
from .imports import when_imported, wrap
from .sampler import Sampler, Stack
from .sites import Sites


class SetUpStretches:
    def __init__(self, sites: Sites, has_optimizer: Callable[[], bool]) -> None:
        self.stretches: list[Stretch] = []
        self._has_optimizer = has_optimizer
        self._last: tuple[Stack, bool] | None = None
        self._has_loader = False
        when_imported("torch", self._watch_loaders)
        self._sampler = Sampler(sites, self._book)

    def _watch_loaders(self, torch: Any) -> None:
        @wrap(torch.utils.data.DataLoader, "__init__")
        def _(original: Any, *args: Any, **kwargs: Any) -> None:
            self._has_loader = True
            original(*args, **kwargs)

    def end(self) -> None:
        self._sampler.sample()
        self._sampler.stop()

    def _book(self, stack: Stack, seconds: float) -> None:
        has_cuda = getattr(sys.modules.get("torch.cuda"), "_initialized", False)
        can_fork = not (self._has_loader or self._has_optimizer() or has_cuda)
        if (stack, can_fork) != self._last:
            self._last = stack, can_fork
            sites = [Site(file=file, line=line) for file, line in stack]
            self.stretches.append(Stretch(stack=sites, seconds=0.0, can_fork=can_fork))
        self.stretches[-1].seconds += seconds
