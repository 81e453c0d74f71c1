"""Makes a run that skips most steps meet the largest batch, by looking ahead and putting it in second place."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, Literal

from ..hooks.imports import wrap
from ..hooks.loops import Pass
from ..hooks.work import Work, tensors_in

ALIKE_BATCHES = 30
SECONDS = 15
"""For each loader."""


class LargestBatch:
    def __init__(self, work: Work, beat: Callable[[], None]) -> None:
        self.work, self.beat = work, beat
        self.found: Literal["alike", "largest run", "vary"] = "alike"
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_looking = False

    def install(self, torch: Any) -> None:
        waiting: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

        @wrap(torch.utils.data.DataLoader, "_get_iterator")
        def _(start: Any, loader: Any) -> Any:
            iterator = start(loader)
            if loader not in self._seen and not self._is_looking:
                self._seen.add(loader)
                waiting[iterator] = loader
            return iterator

        @wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")
        def _(fetch: Any, iterator: Any) -> Any:
            batch = fetch(iterator)
            if iterator._num_yielded != 2 or iterator not in waiting:
                return batch
            loader = copy.copy(waiting.pop(iterator))
            loader._iterator = None
            if isinstance(loader.dataset, torch.utils.data.IterableDataset):  # a second pass may use up the stream
                self.found = "vary"
                return batch
            return self._largest(loader, batch)

    def look_into(self, current: Pass) -> None:
        """For batches that a list holds."""
        batches, iterator = current.sources
        if current.done == 1 and type(batches) in (list, tuple) and len(batches) > 2 and _size(batches[1]):
            largest = self._largest(batches, batches[1], gives_up_early=False)
            current.sources = batches, itertools.chain([largest], itertools.islice(iterator, 1, None))

    def _largest(self, batches: Iterable[Any], largest: Any, gives_up_early: bool = True) -> Any:
        sizes, until, self._is_looking = [_size(largest)], perf_counter() + SECONDS, True
        most, is_whole = sizes[0], True
        try:
            with self.work.unseen():
                for batch in batches:
                    self.beat()
                    sizes.append(_size(batch))
                    if sizes[-1] > most:
                        most, largest = sizes[-1], batch
                    if gives_up_early and len(sizes) == ALIKE_BATCHES and len(set(sizes)) == 1:
                        break
                    if perf_counter() > until:
                        is_whole = False
                        break
        finally:
            self._is_looking = False
        if len(set(sizes[:-1])) > 1 and self.found != "vary":  # the last batch may only be short
            self.found = "largest run" if is_whole else "vary"
        return largest


def _size(batch: Any) -> int:
    parts = dict(batch) if hasattr(batch, "keys") and not isinstance(batch, dict) else batch
    return sum(each.numel() for each in tensors_in(parts))
