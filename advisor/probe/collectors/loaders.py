"""The loaders that the script builds, and where."""

import copy
from collections.abc import Sized
from typing import Any

from ...model.recording import Built, Loader
from ..collector import Collector, Event
from ..frameworks import supply
from ..hooks.sites import identity
from ..hooks.variables import type_name
from .frameworks import Frameworks

MOST_DATASETS_AT_A_SITE = 6


class Loaders(Collector[list[Loader]]):
    name = "loaders"

    def start(self) -> None:
        self.built: list[tuple[Any, Loader]] = []
        """A copy of each loader, without its workers. It also keeps ids from being used twice."""
        self._by_place: dict[Any, Loader] = {}
        self._by_dataset: dict[tuple[int, int], Loader] = {}
        self._datasets_at: dict[Any, list[int]] = {}

    def torch_imported(self, torch: Any) -> None:
        self.watch(torch.utils.data.DataLoader, "__init__", self._note)

    def before(self, event: Event) -> None:
        if event.kind == "data" and hasattr(event.subject, "__next__") and (record := self.record_of(event.subject)):
            record.batches += 1

    def result(self) -> list[Loader]:
        return list(self._by_place.values())

    def record_of(self, source: Any) -> Loader | None:
        """For a loader or its iterator."""
        dataset = source._dataset if hasattr(source, "_dataset") else source.dataset
        return self._by_dataset.get((id(dataset), id(source._index_sampler)))

    def _note(self, loader: Any, /, *_: Any, **__: Any) -> None:
        original = supply.rebuilt_from(self.run.sites, loader)
        record = self.record_of(original) if hasattr(original, "_index_sampler") else None
        record = record or self._describe(loader)
        self.built.append((copy.copy(loader), record))
        self._by_dataset[id(loader.dataset), id(loader._index_sampler)] = record

    def _describe(self, loader: Any) -> Loader:
        place, data = self.run.use(Frameworks).where_built(loader), self.run.work.torch.utils.data
        key = self._key_in_trainer(loader, place) if place.by_trainer else self._key_at_call(loader, place)
        earlier = self._by_place.get(key)
        latest = Loader(
            **vars(place),
            built=earlier.built + 1 if earlier and not place.by_trainer else 1,
            batches=earlier.batches if earlier else 0,
            type=type_name(loader),
            dataset_type=type_name(loader.dataset),
            workers=loader.num_workers,
            persistent=loader.persistent_workers,
            pin_memory=loader.pin_memory,
            prefetch_factor=loader.prefetch_factor,
            batch_size=loader.batch_size,
            default_collate=loader.collate_fn is data.default_collate,
            has_worker_init=loader.worker_init_fn is not None and not place.by_trainer,
            is_stream=isinstance(loader.dataset, data.IterableDataset),
        )
        record = self._by_place.setdefault(key, latest)
        vars(record).update(vars(latest))
        return record

    def _key_at_call(self, loader: Any, place: Built) -> Any:
        call = identity(place.stack), place.supply.key
        datasets = self._datasets_at.setdefault(call, [])
        if id(loader.dataset) not in datasets and len(datasets) < MOST_DATASETS_AT_A_SITE:
            datasets.append(id(loader.dataset))
        return call, datasets.index(id(loader.dataset)) if id(loader.dataset) in datasets else len(datasets) - 1

    def _key_in_trainer(self, loader: Any, place: Built) -> Any:
        """The Trainer builds a loader for each evaluation, unless its workers persist. Either way it counts as one."""
        size = len(loader.dataset) if isinstance(loader.dataset, Sized) else id(loader.dataset)
        return identity(place.stack), type(loader.sampler), type(loader.dataset), size
