"""Takes items from a loop's iterator without running its body, and without loading the batches among them."""

import itertools
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..hooks.imports import when_imported, wrap
from ..hooks.loops import Pass


class Skipper:
    def __init__(self, beat: Callable[[], None]) -> None:
        self.beat = beat
        self._is_skipping = False
        self._owed: dict[Any, int] = {}
        when_imported("torch", self._install)

    def _install(self, torch: Any) -> None:
        @wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
        def _(fetch: Any, iterator: Any) -> Any:
            is_stream = isinstance(iterator._dataset, torch.utils.data.IterableDataset)
            if self._is_skipping and not is_stream and hasattr(iterator, "_advisor_batch"):
                self._pass_over(fetch, iterator)
            else:
                iterator._advisor_batch = fetch(iterator)
            return iterator._advisor_batch

    def skip(self, current: Pass, count: float, seconds: float = math.inf) -> tuple[int, bool]:
        """Going through `enumerate` and the like keeps their counts. Returns how many, and whether that was all."""
        is_while_loop = isinstance(current.sources[0], itertools.repeat)
        taken, ran_out = (int(count), False) if is_while_loop else self.take(current.sources[1], count, seconds)
        current.done += taken
        return taken, ran_out

    def take(self, iterator: Any, count: float, seconds: float) -> tuple[int, bool]:
        self._is_skipping, until, taken = True, perf_counter() + seconds, 0
        try:
            while taken < count and perf_counter() < until:
                next(iterator)
                taken += 1
                self.beat()
        except StopIteration:
            return taken, True
        finally:
            self._is_skipping = False
            self._restart_workers()
        return taken, False

    def _pass_over(self, fetch: Any, iterator: Any) -> None:
        """Batches that workers are making already are thrown away. For the rest, only the sampler moves on."""
        if getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 0):
            self._owed[iterator] = self._owed.get(iterator, 0) + 1
            iterator._try_put_index = lambda: None
            fetch(iterator)
        elif next(iterator._sampler_iter, self) is self:
            fetch(iterator)  # which ends the pass as it would have ended
        else:
            iterator._num_yielded += 1

    def _restart_workers(self) -> None:
        for iterator, count in self._owed.items():
            del iterator._try_put_index
            for _ in range(0 if iterator._shutdown else count):
                iterator._try_put_index()
        self._owed.clear()
