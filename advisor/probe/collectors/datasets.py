"""Tries a loader's dataset on a few samples: what a fetch costs, and whether it is random or has state."""

import contextlib
import pickle
import sys
from time import perf_counter, thread_time
from typing import Any

from ...model.recording import Dataset, Fetch, Loader, Stage
from ..collector import Collector, Event
from ..hooks.digests import digest, generator_kind, global_random_state, is_handle, reachable, state_of
from ..hooks.variables import type_name
from ..hooks.work import tensors_in
from ..preview.placement import is_placed
from .line_times import LineTimes
from .loaders import Loaders
from .operations import Operations

MOST_SAMPLES, MOST_SECONDS = 48, 0.25


class Datasets(Collector[list[Loader]]):
    """It adds to the loaders' records."""

    name = "datasets"
    fills = ("loaders",)

    def start(self) -> None:
        self.loaders, self.tracer = self.run.use(Loaders), self.run.use(LineTimes).tracer
        self.audit_seconds = 0.0
        self._states: dict[int, dict[str, str]] = {}

    def before(self, event: Event) -> None:
        if event.kind != "data" or not (record := self.loaders.record_of(event.subject)):
            return
        if not hasattr(event.subject, "__next__"):
            self._begin_pass(event.subject, record)
        else:
            record.in_step |= self.in_step
            if not self.run.is_timed and event.subject._num_yielded < 4:
                changed = self._changes_in(event.subject._dataset)
                if changed and record.dataset:
                    record.dataset.changed_within_pass = changed
        event.notes["started"] = perf_counter()

    def after(self, event: Event) -> None:
        if event.kind == "data" and (record := self.loaders.record_of(event.subject)):
            if not hasattr(event.subject, "__next__"):
                record.start_seconds = perf_counter() - event.notes["started"]
            elif event.result is not None:
                loops = self.run.work.loops.stack
                record.batch_bytes = sum(each.numel() * each.element_size() for each in tensors_in(event.result))
                record.loop, record.fetched_at = loops[-1].key if loops else None, next(iter(self.stack()), None)

    def result(self) -> list[Loader]:
        for loader, record in self.loaders.built:  # one may never have run, but a fix to a shared setting reaches it
            record.dataset = record.dataset or _audit(loader)
        return self.loaders.result()

    def _begin_pass(self, loader: Any, record: Loader) -> None:
        started = perf_counter()
        self.tracer.stop()
        self.run.use(Operations).pause()
        record.passes, record.dataset = record.passes + 1, record.dataset or _audit(loader)
        record.dataset.changed_between_passes = (
            self._changes_in(loader.dataset) or record.dataset.changed_between_passes
        )
        self.audit_seconds += perf_counter() - started
        self.tracer.start()

    def _changes_in(self, dataset: Any) -> list[str]:
        state = state_of(dataset)
        earlier, self._states[id(dataset)] = self._states.get(id(dataset), state), state
        return changed_paths(earlier, state)


def _audit(loader: Any) -> Dataset:
    held = reachable(loader.dataset)
    record = Dataset(
        generators={path: kind for path, value in held.items() if (kind := generator_kind(value))},
        handles=[path for path, value in held.items() if is_handle(value)],
        on_device=any(_is_on_device(value) for value in held.values() if hasattr(type(value), "grad_fn")),
        held=list(held)[:300],
        types=sorted({type_name(value) for value in held.values()}),
        picklable=all(map(_is_picklable, (*held.values(), loader.collate_fn))),
    )
    if not isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset):
        with contextlib.suppress(Exception):  # it is indexed by something other than a position
            record.fetch = _try_fetching(loader)
    return record


def changed_paths(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))[:20]


def _is_on_device(tensor: Any) -> bool:
    return tensor.device.type != "cpu" or is_placed(tensor)


def _is_picklable(value: Any) -> bool:
    """Judged part by part, since pickling a whole dataset would copy it."""
    try:
        pickle.dumps(value if hasattr(value, "__code__") else type(value) if hasattr(value, "__dict__") else None)
    except Exception:
        return False
    return not is_handle(value)


def _try_fetching(loader: Any) -> Fetch:
    dataset, length = loader.dataset, len(loader.dataset)
    state, random_state = state_of(dataset), global_random_state()
    indices = sorted({position * length // MOST_SAMPLES for position in range(MOST_SAMPLES)})
    digests, samples, wall, cpu = [], [], 0.0, 0.0
    dataset[indices[-1]]  # the first fetch is slow
    for index in indices:
        queued = _seconds_queued()
        started, cpu_started = perf_counter(), thread_time()  # other threads spin, which would pass for work
        samples.append(dataset[index])
        elapsed, worked = perf_counter() - started, thread_time() - cpu_started
        wall, cpu = wall + max(min(worked, elapsed), elapsed - (_seconds_queued() - queued)), cpu + worked
        digests.append(digest(samples[-1]))
        if wall > MOST_SECONDS:
            break
    repeats = all(digest(dataset[index]) == first for index, first in zip(indices, digests[:8], strict=False))
    return Fetch(
        length=length,
        seconds=wall / len(samples),
        cpu_seconds=min(wall, cpu) / len(samples),
        deterministic=repeats and random_state == global_random_state(),
        changes=changed_paths(state, state_of(dataset)),
        stages=_within(_time_stages(dataset, indices[: len(samples)]), wall / len(samples)),
        **_collate(loader, samples),
    )


def _seconds_queued() -> float:
    """How long this thread has waited for a core. On a busy machine that would pass for waiting on I/O."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb") as statistics:
        return int(statistics.read().split()[1]) / 1e9
    return 0.0


def _collate(loader: Any, samples: list[Any]) -> dict[str, Any]:
    if loader.batch_sampler is None:
        return {}
    samples = samples[: loader.batch_size or len(samples)]
    loader.collate_fn(list(samples))  # the first call is slow
    started = perf_counter()
    batch = loader.collate_fn(samples)
    seconds = perf_counter() - started
    columns = list(batch.values()) if type(batch) is dict else batch if type(batch) is list else [batch]
    is_flat = all(type(column) is sys.modules["torch"].Tensor for column in columns)
    return {
        "collate_seconds": seconds / len(samples),
        "bytes": sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch)) // len(samples),
        "layout": ("dict" if type(batch) is dict else "list" if type(batch) is list else "tensor") if is_flat else None,
    }


def _time_stages(dataset: Any, indices: list[int]) -> list[Stage]:
    """Time each step of `dataset.transform`, where it is a list of transforms."""
    holder = dataset
    while not hasattr(holder, "transform") and hasattr(holder, "dataset"):
        holder = holder.dataset
    pipeline = getattr(getattr(holder, "transform", None), "transforms", None)
    if not isinstance(pipeline, list) or type(holder.transform).__name__ != "Compose":
        return []
    originals = list(pipeline)
    stages = [
        Stage(
            name=type_name(stage),
            seconds=0.0,
            deterministic=True,
            in_place=bool(getattr(stage, "inplace", 0)),
        )
        for stage in originals
    ]

    def timed(stage: Any, record: Stage) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            before, started = global_random_state(), perf_counter()
            result = stage(*args, **kwargs)
            record.seconds += (perf_counter() - started) / len(indices)
            record.deterministic &= before == global_random_state()
            record.bytes = _size(result)
            return result

        return run

    indices = indices[:12]
    pipeline[:] = map(timed, originals, stages)
    try:
        for index in indices:
            dataset[index]
    finally:
        pipeline[:] = originals
    return stages


def _within(stages: list[Stage], fetch_seconds: float) -> list[Stage]:
    """Reading the random state between stages cools the caches, so their times can add up to more than a fetch."""
    total = sum(stage.seconds for stage in stages)
    for stage in stages if total > fetch_seconds else ():
        stage.seconds *= fetch_seconds / total
    return stages


def _size(value: Any) -> int | None:
    if hasattr(value, "getbands"):
        return int(value.width * value.height * 4)  # Pillow pads pixels to four bytes
    return getattr(value, "nbytes", None)
