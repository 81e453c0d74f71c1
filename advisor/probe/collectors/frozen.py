"""Models, and parts of them, that compute the same for a sample however far training has got.

One step's calls are watched, and so is the first call of each such model between steps. They are made again once the
survey is over.
"""

import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...model.samples import FrozenCall, FrozenWork
from ..collector import Collector, Event
from ..faults import PROBE_FOLDER
from ..hooks.aside import aside
from ..hooks.digests import digest, global_random_state
from ..hooks.frozen_parts import WatchedCall, is_plain, unseen
from ..hooks.sites import identity
from ..hooks.variables import named_values
from ..hooks.work import tensors_in
from .loaders import Loaders
from .optimizers import Optimizers, parameters_of

MOST_CALLS = 64


@dataclass
class Pending:
    call: WatchedCall
    record: FrozenCall
    pool: tuple[Any, int] | None = None
    """A weak reference to the tensor that the input was cut from, and its version."""


class Frozen(Collector[FrozenWork]):
    name = "frozen"

    def start(self) -> None:
        self.loaders, self.optimizers = self.run.use(Loaders), self.run.use(Optimizers)
        self.watched_step, self.steps = 0, 0
        self.pending: list[Pending] = []
        self.batches: dict[int, list[tuple[Any, int]]] = {}
        """The latest of each loader: its tensors, with their versions."""
        self.frozen: list[Any] = []
        self.seen_between: set[Any] = set()
        self.found: FrozenWork | None = None

    def end_step(self) -> None:
        self.steps += 1
        self.batches.clear()

    def before(self, event: Event) -> None:
        if event.kind == "forward" and self._is_confirming():
            self._confirm(event)
        if event.kind != "forward" or not self._is_watching() or len(self.pending) >= MOST_CALLS:
            return
        model, stack, torch = event.subject, self.stack(), self.run.work.torch
        if not self.in_step:
            if (place := (identity(stack), id(model))) in self.seen_between:
                return
            self.seen_between.add(place)
        if not stack or not _can_be_repeated(model, torch):
            return
        model = model.module if hasattr(type(model), "no_sync") else model  # a repeat must not wait for other ranks
        loops = self.run.work.loops.stack
        record = FrozenCall(
            stack=stack,
            parts=[],
            is_direct=self._is_called_directly(),
            loop=loops[-1].key if loops else None,
            in_step=self.in_step,
            batch_size=0,
            loader=None,
            pool=None,
        )
        optimized = {id(p) for optimizer, _ in self.optimizers.known for p in parameters_of(optimizer)}
        call = WatchedCall(torch, model, self.stack, self.safely, partial(self._is_frozen, optimized))
        self.pending.append(Pending(call, record))
        call.watch(partial(self._note_end, self.pending[-1]))

    def after(self, event: Event) -> None:
        if event.kind == "forward" and event.result is None and self.pending:  # the call raised an error
            self.pending[-1].call.unhook()
        is_batch = event.kind == "data" and hasattr(event.subject, "__next__")
        if (
            is_batch
            and (self._is_watching() or self._is_confirming())
            and (record := self.loaders.record_of(event.subject))
        ):
            batch = dict(event.result) if isinstance(event.result, Mapping) else event.result
            index = next(i for i, each in enumerate(self.loaders.result()) if each is record)
            with unseen(self.run.work.torch):
                self.batches[index] = [(each, _version(each)) for each in tensors_in(batch)]

    def result(self) -> FrozenWork:
        if self.found is None:
            for each in (each for each in self.pending if each.call.arguments):
                with aside(self.run.work):
                    self._repeat(each)
            calls = [each.record for each in self.pending]
            has_parts = any(each.parts for each in calls)
            self.found = FrozenWork(calls=calls, steady_loaders=list(self._steady())) if has_parts else FrozenWork()
            self.pending, self.batches = [], {}
        return self.found

    def _is_watching(self) -> bool:
        if self.found is not None:
            return False
        return self.steps == self.watched_step if self.in_step else bool(self.frozen and self.run.work.loops.stack)

    def _is_confirming(self) -> bool:
        return bool(self.frozen) and self.in_step and self.steps > self.watched_step and not self.run.is_timed

    def _confirm(self, event: Event) -> None:
        """An input that equals the batch at first may cease to, as when noise grows from nothing."""
        place = identity(self.stack())
        for record in (each.record for each in self.pending if each.call.model is event.subject):
            if record.loader is not None and record.loader in self.batches and identity(record.stack) == place:
                with unseen(self.run.work.torch):
                    if not all(_is_among(each, self.batches[record.loader]) for each in tensors_in(event.arguments)):
                        record.loader = None

    def _is_called_directly(self) -> bool:
        frame: Any = sys._getframe()
        while frame.f_code.co_filename.startswith(PROBE_FOLDER) or frame.f_globals["__name__"].endswith(
            "modules.module"
        ):
            frame = frame.f_back
        return bool(self.run.sites.user_file(frame.f_code.co_filename))

    def _is_frozen(self, optimized: set[int], module: Any, arguments: Any, output: Any) -> bool:
        if not self.in_step:
            return any(each is module for each in self.frozen)
        if not any(each.requires_grad for each in tensors_in(output)):
            return True
        is_left_out = bool(optimized) and not any(id(each) in optimized for each in module.parameters())
        return is_left_out and not any(each.requires_grad for each in tensors_in(arguments))

    def _note_end(self, pending: Pending) -> None:
        call, record = pending.call, pending.record
        assert call.arguments
        given = [*call.arguments[0], *call.arguments[1].values()]
        with unseen(call.torch):
            inputs = list(tensors_in(given))
            are_plain = bool(inputs) and all(
                is_plain(e) and e.dim() and e.numel() and not e.requires_grad for e in inputs
            )
            if not (are_plain and call.is_worth_repeating()):
                call.arguments = None
                return
            self.frozen += [each.module for each in call.outputs.values()]
            record.batch_size = len(inputs[0])
            if any(type(each) is float for each in given):  # it may follow a schedule
                return
            holders = (i for i, batch in self.batches.items() if all(_is_among(each, batch) for each in inputs))
            record.loader = next(holders, None)
            if not self.batches and len(inputs) == 1:
                pending.pool = self._pool_of(inputs[0])

    def _pool_of(self, batch: Any) -> tuple[Any, int] | None:
        first = batch[0].flatten()
        for _, value in (each for frame in self.run.sites.frames() for each in named_values(frame, depth=1)):
            is_tensor = hasattr(type(value), "grad_fn") and is_plain(value) and value.is_contiguous()
            if is_tensor and value.shape[1:] == batch.shape[1:] and value.dim() and len(value) > len(batch):
                rows, wanted = value.flatten(1) if value.dim() > 1 else value[:, None], first.to(value)
                stride = 1 + len(wanted) // 16
                likely = (rows[:, ::stride] == wanted[::stride]).all(1).nonzero()[:16, 0]
                if (rows[likely].to(first) == first).all(1).any():
                    return weakref.ref(value), _version(value)
        return None

    def _repeat(self, pending: Pending) -> None:
        call, trained = pending.call, {id(p) for each, _ in self.optimizers.known for p in each.state}
        for path, output in list(call.outputs.items()):  # one that is trained may not have moved yet
            if any(id(each) in trained for each in output.module.parameters()):
                del call.outputs[path]
        if call.is_worth_repeating():
            pending.record.parts = call.steady_parts()
        if pending.pool and (pool := pending.pool[0]()) is not None and _version(pool) == pending.pool[1]:
            pending.record.pool = len(pool)

    def _steady(self) -> Iterator[int]:
        latest = {id(record): loader for loader, record in self.loaders.built}
        for index, record in enumerate(self.loaders.result()):
            is_steady = record.default_collate
            if not (is_steady or record.is_stream):
                with aside(self.run.work):
                    is_steady = _collates_alike(latest[id(record)])
            if is_steady:
                yield index


def _can_be_repeated(model: Any, torch: Any) -> bool:
    """Scripted code takes no hooks, compiled code would be compiled again, and shards would wait for other ranks."""
    return not any(
        isinstance(each, torch.jit.ScriptModule)
        or hasattr(each, "_orig_mod")
        or each._compiled_call_impl is not None
        or any(name in type(each).__name__ for name in ("FSDP", "FullySharded", "DeepSpeed"))
        or type(each) is torch.nn.DataParallel
        for each in model.modules()
    )


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _is_among(tensor: Any, batch: list[tuple[Any, int]]) -> bool:
    """It may have been moved, cast or reshaped since the loader gave it."""
    untouched = (each for each, version in batch if _version(each) == version and is_plain(each))
    return any(
        each.numel() == tensor.numel() and each.to(tensor).flatten().equal(tensor.flatten()) for each in untouched
    )


def _collates_alike(loader: Any) -> bool:
    state, indices = global_random_state(), range(min(4, len(loader.dataset)))
    first, second = (digest(loader.collate_fn([loader.dataset[i] for i in indices])) for _ in range(2))
    return first == second and state == global_random_state()
