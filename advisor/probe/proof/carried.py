"""What a script carries from step to step, and how to move it on over steps that are skipped.

A skipped step is taken to do what the last one did: counters and sums grow by as much, lists get the same items,
iterators move on, and schedulers step. Conditions then see their real counters, and a mean comes out alike however
it is kept.
"""

import ast
import contextlib
import ctypes
import sys
import types
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import setitem
from typing import Any

from ..hooks.digests import digest
from ..hooks.sites import Sites
from .accumulators import accumulators, fetches
from .census import Census
from .sketches import is_tensor

DEEPEST, WIDEST, MOST_PLACES = 5, 64, 4000
MOST_ADDED_ITEMS = 2_000_000
LARGEST_SUM = 10_000
"""A larger tensor is no table of counts."""
PLAIN_HOLDERS = ("SimpleNamespace", "Namespace")


@dataclass
class Slot:
    value: Any
    """For the kind `other`, only its identity: to hold a step's tensors would add them to the next step's peak."""
    mark: Any
    """What tells later whether it has changed: a copy of a number, a length, or a tensor's version."""
    kind: str
    """`sum`, `product`, `list`, `iterator`, `scheduler`, or `other` for what cannot be moved on."""
    assign: Callable[[Any], None]


Snapshot = dict[str, Slot]
Part = tuple[Any, str, Any, Callable[[Any], None]]
"""Something that an object holds: its name, its kind, its value, and how to replace it."""
Found = tuple[str, str, Any, Callable[[Any], None], int]
"""The same with its whole path, and its depth."""


class Carried:
    def __init__(
        self, sites: Sites, census: Census, fetched: Counter[str], take: Callable[[Any, str, int], None]
    ) -> None:
        self.sites, self.census, self.fetched, self.take = sites, census, fetched, take
        self._kinds: dict[str, str] = {}
        self._users: dict[str, bool] = {}
        self._loaded: tuple[int, list[str]] = 0, []

    def learn(self, file: str, tree: ast.AST) -> None:
        self._kinds |= accumulators(tree)
        self._kinds = dict.fromkeys(fetches(tree).values(), "iterator") | self._kinds

    def snapshot(self, library_counters: list[Any]) -> Snapshot:
        places: Snapshot = {}
        seen: set[int] = set()
        pending = deque(self._roots(library_counters))
        while pending and len(places) < MOST_PLACES:
            path, kind, value, assign, depth = pending.popleft()
            if kind == "iterator" and hasattr(value, "__next__") and id(value) not in seen:
                places[path] = Slot(value, self.fetched[name_at(path)], kind, assign)
            elif place := _place(value, kind, assign, id(value) in seen):
                places[path] = place
            if depth < DEEPEST and id(value) not in seen:
                pending += _below(path, self._parts(value, kind), depth + 1)
            seen.add(id(value))
        for scheduler in self.census.schedulers():
            places[f"scheduler {id(scheduler)}"] = Slot(scheduler, scheduler.last_epoch, "scheduler", _keep)
        return places

    def move_on(self, before: Snapshot, after: Snapshot, paths: set[str], steps: int) -> float:
        """Returns the sum of the learning rates that the schedulers went through."""
        rates = 0.0
        for path in sorted(paths):
            old, new = before[path], after[path]
            if new.kind == "scheduler":
                rates += _step(new.value, (new.mark - old.mark) * steps)
            elif new.kind == "iterator":
                self.take(new.value, name_at(path), (new.mark - old.mark) * steps)
                self.fetched[name_at(path)] += (new.mark - old.mark) * steps
            elif new.kind == "list" and old.value is new.value and new.mark[0] > old.mark[0]:
                added = list(new.value)[old.mark[0] :]
                new.value.extend(added * min(steps, MOST_ADDED_ITEMS // len(added)))
            elif new.kind in ("sum", "product"):
                with contextlib.suppress(ArithmeticError, RuntimeError, TypeError, ValueError):  # it has another form
                    new.assign(_grown(old, new, steps))
        return rates

    def stores(self, changing: list[Slot]) -> int:
        """How many are caches and the like, which skipped steps leave unfilled. A checkpoint's tensors are not."""
        trained = {_storage(tensor) for tensor in self.census.state() if is_tensor(tensor)}
        held = ((place, place.value() if isinstance(place.value, weakref.ref) else place.value) for place in changing)
        own = (place for place, value in held if not (is_tensor(value) and _storage(value) in trained))
        return sum(place.kind == "other" or _holds_more_than_numbers(place) for place in own)

    def _roots(self, library_counters: list[Any]) -> Iterator[Found]:
        for frame in self.sites.frames():
            if frame.f_locals is not frame.f_globals:
                for name, value in list(frame.f_locals.items()):
                    path = f"{frame.f_code.co_qualname}/{name}"
                    yield path, self._kinds.get(name, ""), value, partial(_set_local, frame, name), 0
        if self._loaded[0] != len(sys.modules):
            self._loaded = len(sys.modules), [name for name in list(sys.modules) if self._is_users(name)]
        modules = {id(sys.modules.get(name)): sys.modules.get(name) for name in self._loaded[1]}.values()
        for holder in (*modules, *(each for each in self.census.modules() if self._is_users(type(each).__module__))):
            yield from _below(str(id(holder)), self._members(holder, ""), 0)
        for holder in library_counters:
            yield f"{id(holder)}", "library", holder, _keep, 0

    def _parts(self, value: Any, kind: str) -> list[Part]:
        if isinstance(value, dict | list) and len(value) <= WIDEST and kind != "library":
            items: Any = value.items() if isinstance(value, dict) else enumerate(value)
            return [(key, kind or self._kinds.get(key, ""), item, partial(setitem, value, key)) for key, item in items]
        if isinstance(value, types.FunctionType) and self._is_users(value.__module__):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            held = [(name, cell) for name, cell in cells if cell != types.CellType()]
            own = [(n, self._kinds.get(n, ""), c.cell_contents, partial(setattr, c, "cell_contents")) for n, c in held]
            return [*own, *self._members(value, "")]
        if kind == "library":
            return self._members(value, kind) if hasattr(type(value), "__dataclass_fields__") else []
        owner = value if isinstance(value, type) else type(value)
        is_open = self._is_users(owner.__module__) or owner.__name__ in PLAIN_HOLDERS
        return self._members(value, "") if is_open and not hasattr(owner, "named_parameters") else []

    def _members(self, holder: Any, kind: str) -> list[Part]:
        members = dict(getattr(holder, "__dict__", {}))
        slots = () if isinstance(holder, type) else getattr(type(holder), "__slots__", ())
        members |= {name: getattr(holder, name, None) for name in slots}
        if isinstance(buffers := members.get("_buffers"), dict):  # a module may count in a buffer
            members |= {name: b for name, b in buffers.items() if b is not None and not b.is_floating_point()}
        put = setattr if isinstance(holder, type) or hasattr(holder, "_buffers") else object.__setattr__
        return [
            (name, kind or self._kinds.get(name, ""), value, partial(put, holder, name))
            for name, value in members.items()
            if not name.startswith("__") and not name.endswith(("_hooks", "_modules", "_parameters", "_buffers"))
        ]

    def _is_users(self, module: Any) -> bool:
        if module not in self._users:
            file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
            self._users[module] = module == "__main__" or bool(isinstance(file, str) and self.sites.files.get(file))
        return self._users[module]


def _below(path: str, parts: list[Part], depth: int) -> list[Found]:
    return [(f"{path}/{name}", kind, value, assign, depth) for name, kind, value, assign in parts]


def changed(before: Snapshot, after: Snapshot) -> dict[str, bool]:
    """For each place that changed, whether it is a number that fell."""
    pairs = ((path, before[path], place) for path, place in after.items() if path in before)
    return {path: _has_fallen(old, new) for path, old, new in pairs if _has_changed(old, new)}


def _has_fallen(old: Slot, new: Slot) -> bool:
    is_number = new.kind in ("sum", "product") and getattr(new.mark, "shape", ()) == ()
    return is_number and bool(new.mark < old.mark)


def name_at(path: str) -> str:
    return path.rpartition("/")[2]


def _grown(old: Slot, new: Slot, steps: int) -> Any:
    if new.kind == "sum":
        return new.value + (new.mark - old.mark) * steps
    return new.value * (new.mark / old.mark) ** steps if type(new.value) is float else new.value


def _place(value: Any, kind: str, assign: Callable[[Any], None], is_alias: bool) -> Slot | None:
    if type(value) is int and kind == "library":
        return Slot(value, value, "sum", assign)
    is_array = type(value).__module__ == "numpy" and hasattr(value, "size") and value.dtype.kind in "iuf"
    if type(value) in (int, float):
        return Slot(value, value, kind, assign) if kind in ("sum", "product") else None
    if is_tensor(value) and not (value.requires_grad and value.is_leaf) and not (value.is_nested or value.is_sparse):
        if kind in ("sum", "product") and value.numel() <= LARGEST_SUM:
            # One version may keep as a number what the other keeps as a tensor, or change between the two.
            return Slot(value, value.item() if value.numel() == 1 else value.detach().clone(), kind, assign)
        return None if is_alias or value.is_inference() else Slot(weakref.ref(value), value._version, "other", _keep)
    if is_array and kind in ("sum", "product") and value.size <= LARGEST_SUM:
        return Slot(value, value.copy(), kind, assign)
    if is_alias:
        return None
    if is_array and value.ndim:
        return Slot(weakref.ref(value), digest(value.flat[:: max(1, value.size // 1024)]), "other", _keep)
    if type(value) in (list, deque):
        return Slot(value, (len(value), value[-1] if value else None), "list", assign)
    if isinstance(value, dict | set):
        return Slot(hex(id(value)), len(value), "other", _keep)
    return None


def _has_changed(old: Slot, new: Slot) -> bool:
    if old.kind != new.kind:
        return False
    if new.kind == "list":
        is_longer = old.value is new.value and new.mark[0] > old.mark[0]
        has_slid = old.mark[1] is not new.mark[1] and any(item is old.mark[1] for item in list(new.value)[-WIDEST:])
        return is_longer or has_slid
    if new.kind in ("sum", "product"):
        if getattr(old.mark, "shape", ()) not in ((), getattr(new.mark, "shape", ())):
            return False
        differs = old.mark != new.mark
        return bool(differs.any() if hasattr(differs, "any") else differs)
    is_the_same = old.value is new.value or (
        isinstance(old.value, str) and isinstance(new.value, str) and old.value == new.value
    )
    return bool((new.kind == "iterator" or is_the_same) and old.mark != new.mark)


def _holds_more_than_numbers(place: Slot) -> bool:
    last = place.mark[1] if place.kind == "list" else 0
    return not (isinstance(last, int | float) or getattr(last, "shape", None) == ())


def _storage(tensor: Any) -> int | None:
    with contextlib.suppress(RuntimeError, ValueError):  # it has none of its own
        return int(tensor.untyped_storage().data_ptr())
    return None


def _step(scheduler: Any, count: int) -> float:
    """Returns the sum of the rates that it went through."""
    total = 0.0
    with warnings.catch_warnings(action="ignore"):
        for _ in range(count):
            scheduler.step()
            total += sum(float(group["lr"]) for group in scheduler.optimizer.param_groups)
    return total


def _set_local(frame: types.FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def _keep(_: Any) -> None:
    """For what is changed in place."""
