"""Follows the memory behind each tensor, from the operator that makes it until it is freed."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...model.base import Site
from ...model.memory import HOST, Holder, Kind
from ..faults import safely
from ..hooks.work import tensors_in

SMALLEST_BYTES = 1024
MOST_FREED = 20_000
MOST_HOLDERS = 12


@dataclass(slots=True, eq=False)
class Storage:
    device: str
    bytes: int
    shape: tuple[int, ...]
    dtype: str
    kind: Kind
    born: int
    site: tuple[str, int] | None = None
    name: str | None = None
    died: float = float("inf")
    watcher: Any = None


class Storages:
    """Time is counted in ticks, one for each new storage. Who held a peak is worked out afterwards from those."""

    def __init__(self, place: Callable[[], tuple[str, int] | None], on_growth: Callable[[Storage], None]) -> None:
        self.place, self.on_growth = place, on_growth
        self.tick = 0
        self.live: dict[int, Storage] = {}
        self.bytes: defaultdict[str, int] = defaultdict(int)
        self.new_kind: Kind = "temporaries"
        self.is_paused = False
        self.ticks_to_keep: Callable[[], list[int]] = list
        self._freed: list[Storage] = []
        self._room = MOST_FREED
        self._pid = os.getpid()

    def start(self) -> None:
        from torch.utils._python_dispatch import TorchDispatchMode

        note = self._note_results

        class Mode(TorchDispatchMode):  # type: ignore[misc]
            supports_higher_order_operators = True

            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = operator(*args, **(kwargs or {}))
                safely(note, result)
                return result

        Mode().__enter__()

    def _note_results(self, result: Any) -> None:
        if not self.is_paused and os.getpid() == self._pid:
            for tensor in tensors_in(result):
                self.of(tensor, is_new=True)

    def of(self, tensor: Any, is_new: bool = False) -> Storage | None:
        """One that no operator was seen to make counts as there from the start."""
        if tensor.is_meta or tensor.is_nested or str(tensor.layout) != "torch.strided" or _is_a_wrapper(tensor):
            return None
        memory = tensor.untyped_storage()
        if (known := self.live.get(id(memory))) or memory.nbytes() < SMALLEST_BYTES:
            return known
        self.tick += is_new
        storage = self.live[id(memory)] = Storage(
            device=HOST if tensor.device.type == "cpu" else str(tensor.device),
            bytes=memory.nbytes(),
            shape=tuple(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            kind=self.new_kind if is_new else "data",
            born=self.tick if is_new else 0,
            site=self.place() if is_new else None,
        )
        storage.watcher = weakref.ref(memory, partial(self._free, id(memory)))
        self.bytes[storage.device] += storage.bytes
        if is_new:
            self.on_growth(storage)
        return storage

    def of_array(self, array: Any) -> Storage | None:
        """A NumPy array that the set-up left."""
        if id(array) not in self.live and array.nbytes >= SMALLEST_BYTES:
            storage = self.live[id(array)] = Storage(HOST, array.nbytes, array.shape, str(array.dtype), "data", 0)
            storage.watcher = weakref.ref(array, partial(self._free, id(array)))
            self.bytes[HOST] += storage.bytes
        return self.live.get(id(array))

    def _free(self, key: int, _: object) -> None:
        if storage := self.live.pop(key, None):
            storage.died = self.tick
            self.bytes[storage.device] -= storage.bytes
            self._freed.append(storage)
        if len(self._freed) > self._room:
            ticks = self.ticks_to_keep()
            self._freed = [each for each in self._freed if any(each.born <= tick <= each.died for tick in ticks)]
            self._room = 2 * len(self._freed) + MOST_FREED

    def made_since(self, tick: int) -> Iterator[Storage]:
        return (each for each in list(self.live.values()) if each.born > tick)

    def held_at(self, tick: int, device: str) -> tuple[dict[Kind, int], list[Holder]]:
        kinds: defaultdict[Kind, int] = defaultdict(int)
        alike: defaultdict[object, list[Storage]] = defaultdict(list)
        for each in (*self.live.values(), *self._freed):
            if each.device == device and each.born <= tick <= each.died:
                kinds[each.kind] += each.bytes
                alike[each.kind, each.site, each.shape, each.dtype].append(each)
        largest = sorted(alike.values(), key=lambda group: -sum(each.bytes for each in group))[:MOST_HOLDERS]
        return dict(kinds), [_holder(group) for group in largest]


def _holder(group: list[Storage]) -> Holder:
    first = group[0]
    return Holder(
        kind=first.kind,
        bytes=sum(each.bytes for each in group),
        count=len(group),
        shape=list(first.shape),
        dtype=first.dtype,
        site=Site(file=first.site[0], line=first.site[1]) if first.site else None,
        name=first.name,
    )


def _is_a_wrapper(tensor: Any) -> bool:
    """Such as a sharded or a lazy tensor, which has no memory of its own."""
    return hasattr(type(tensor), "__tensor_flatten__") or type(tensor).__name__.startswith("Uninitialized")
