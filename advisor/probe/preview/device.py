"""Runs a script that demands a GPU on the CPU, and notes what would have been on the device."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ...model.device import Preview
from ..frameworks import on_cpu
from ..hooks.dispatch import MATH, direct_caller, function_mode
from ..hooks.imports import when_imported, wrap
from ..hooks.sites import Sites
from ..hooks.work import tensors_in
from . import gloo, standins
from .ledger import Ledger
from .placement import PINNED, is_cuda, is_pinned, is_placed, place
from .transfers import transfer_in

MOVES = {"to", "cuda", "cpu", "type", "type_as"}
FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
LENGTHS_STAY_ON_HOST = {"_pack_padded_sequence", "_pad_packed_sequence"}


class PretendGpu:
    _instance: "PretendGpu | None" = None

    @classmethod
    def of_this_process(cls, sites: Sites) -> "PretendGpu":
        """A forked rank carries on with its parent's."""
        cls._instance = cls._instance or cls(sites)
        return cls._instance

    def __init__(self, sites: Sites) -> None:
        self.sites, self.ledger = sites, Ledger(sites)
        self.in_step = False
        """Set by the survey."""
        self.autocasts: list[bool] = []
        """For each autocast on the device that is open, whether the script wants it on."""
        self._default_is_device = False
        self._facts: dict[str, Any] = {}
        self.torch: Any = None
        when_imported("torch", self._install)

    @property
    def in_autocast(self) -> bool:
        return bool(self.autocasts and self.autocasts[-1])

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        muted, self.ledger.muted = self.ledger.muted, True
        try:
            yield
        finally:
            self.ledger.muted = muted

    def _install(self, torch: Any) -> None:
        self.torch = torch
        self.disguise = torch.device("cpu")
        """What libraries are given as the device. They see the CPU, and we know this very object when it comes back."""
        self.gpus = standins.install(torch, self.sites, self._note)
        gloo.install(torch, lambda backend: self._facts.setdefault("backend", backend))
        on_cpu.install(self.disguise, self.sites.spec.ranks)
        self._watch_autocast(torch.autocast)
        self._watch_default_device(torch)
        self._watch_loaders(torch.utils.data.dataloader._BaseDataLoaderIter)
        self.mode = function_mode(torch, self._handle).__enter__()

        # A mode ends at a thread's start, and is suspended during `backward`.
        @wrap(threading.Thread, "_bootstrap_inner")
        def _(run: Any, thread: Any) -> None:
            with self.mode:
                run(thread)

        @wrap(torch.autograd, "_engine_run_backward")
        def _(run: Any, *args: Any, **kwargs: Any) -> Any:
            with self.mode, self.uncounted():
                return run(*args, **kwargs)

    def _watch_default_device(self, torch: Any) -> None:
        @wrap(torch, "set_default_device")
        def _(original: Any, device: Any) -> None:
            self._default_is_device = self._is_device(device)

        @wrap(torch, "set_default_tensor_type")
        def _(original: Any, kind: Any) -> None:
            self._default_is_device, dtype = self._tensor_type(kind)
            torch.set_default_dtype(dtype)

        def watch_contexts(module: Any) -> None:
            @wrap(module.DeviceContext, "__enter__")
            def _(enter: Any, context: Any) -> Any:
                context.outer, self._default_is_device = self._default_is_device, is_cuda(context.device)
                return None if is_cuda(context.device) else enter(context)

            @wrap(module.DeviceContext, "__exit__")
            def _(leave: Any, context: Any, *error: Any) -> Any:
                self._default_is_device = context.outer
                return None if is_cuda(context.device) else leave(context, *error)

        when_imported("torch.utils._device", watch_contexts)

    def _watch_loaders(self, iterator: Any) -> None:
        @wrap(iterator, "__init__")
        def _(init: Any, batches: Any, loader: Any) -> None:
            init(batches, loader)
            batches.would_pin = loader.pin_memory

        @wrap(iterator, "__next__")
        def _(fetch: Any, batches: Any) -> Any:
            batch = fetch(batches)
            if any(map(is_placed, tensors_in(batch))):
                self._facts["loads_on_device"] = True
            return place(batch, mark=PINNED) if batches.would_pin else batch

    def _watch_autocast(self, autocast: Any) -> None:
        @wrap(autocast, "__init__")
        def _(
            init: Any,
            context: Any,
            device_type: str,
            dtype: Any = None,
            enabled: bool = True,
            *rest: Any,
            **options: Any,
        ) -> None:
            context.on_device, context.wanted = device_type == "cuda" or on_cpu.is_a_trainers_autocast(), enabled
            init(context, device_type, dtype, enabled and not context.on_device, *rest, **options)

        @wrap(autocast, "__enter__")
        def _(enter: Any, context: Any) -> Any:
            self.autocasts += [context.wanted] * context.on_device
            return enter(context)

        @wrap(autocast, "__exit__")
        def _(leave: Any, context: Any, *error: Any) -> Any:
            if context.on_device:
                self.autocasts.pop()
            return leave(context, *error)

    def _handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("device", "_parse_to"):
            result = function(*args, **kwargs)
            if not any(value is self.disguise for value in (*args, *kwargs.values())):
                return result
            return self.disguise if name == "device" else (self.disguise, *result[1:])
        if name == "__set__":
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in MOVES and args and isinstance(args[0], self.torch.Tensor):
            return self._move(name, function, args, kwargs)
        if name == "pin_memory":
            return place(args[0].clone(), mark=PINNED)
        if name == "get_device" and is_placed(args[0]) and direct_caller(self.sites):
            return self.gpus.current
        if not (kwargs or self._default_is_device or name in FROM_HOST_DATA or self._may_hold_placed(args)):
            return function(*args)  # most of a dataset's calls
        result = self._compute(name, function, args, {key: kwargs[key] for key in kwargs if key != "pin_memory"})
        return place(result, mark=PINNED) if kwargs.get("pin_memory") else result

    def _may_hold_placed(self, args: tuple[Any, ...]) -> bool:
        for arg in args:
            if is_placed(arg) if isinstance(arg, self.torch.Tensor) else isinstance(arg, (list, tuple, dict)):
                return True
        return False

    def _compute(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_in([args[:1] if name == "__deepcopy__" else args, kwargs]))
        placed = [tensor for tensor in inputs if is_placed(tensor)]
        device = kwargs.get("device")
        result = function(*args, **(kwargs | {"device": "cpu"} if is_cuda(device) else kwargs))
        if name in FROM_HOST_DATA:
            return self._from_data(name, args, kwargs, result)
        if placed and (kind := transfer_in(name, args, kwargs)):
            self._note(kind, name, pinned=any(map(is_pinned, inputs)))
        elif placed and name in MATH:
            self._note_math(name, placed[0])
        if self._is_device(device) if device is not None else placed or (self._default_is_device and not inputs):
            place(result[0] if name in LENGTHS_STAY_ON_HOST else result, apart_from=inputs)
        return result

    def _note_math(self, name: str, operand: Any) -> None:
        if self.in_autocast or self.torch.is_autocast_enabled("cpu"):
            if self.in_step and not self.ledger.muted:
                self._facts["uses_autocast"] = True
        elif operand.dtype == self.torch.float32:
            self._note("fp32_math", name)

    def _from_data(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """`torch.tensor` and its like, which read a list of tensors back one by one."""
        like, given = (args[0], args[1:]) if name == "new_tensor" else (None, args)
        data, device = given[0] if given else kwargs.get("data", kwargs.get("obj")), kwargs.get("device")
        was_placed = isinstance(data, self.torch.Tensor) and is_placed(data)
        by_default = was_placed or self._default_is_device if like is None else is_placed(like)
        wanted = by_default if device is None else self._is_device(device)
        if any(map(is_placed, tensors_in(data))) and not (was_placed and wanted):
            self._note("syncs", name)
        elif wanted and not was_placed:
            self._note("uploads", name)
        if wanted != was_placed and not result.requires_grad:
            result = result.clone()
        return place(result) if wanted else result

    def _attribute(self, getter: Any, tensor: Any) -> Any:
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name not in ("device", "is_cuda", "is_cpu", "grad") or not is_placed(tensor):
            return value
        if name == "grad":
            return place(value)
        if direct_caller(self.sites):
            return self.torch.device("cuda", self.gpus.current) if name == "device" else name == "is_cuda"
        return self.disguise if name == "device" and value == self.disguise else value

    def _move(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, target = args[0], args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("dtype"))
        wanted = was_placed = is_placed(tensor)
        if name == "type" and target is None:
            spelled = function(*args, **kwargs)
            return spelled.replace("torch.", "torch.cuda.") if was_placed and direct_caller(self.sites) else spelled
        if name in ("cuda", "cpu"):
            wanted = name == "cuda"
            result = tensor.to(memory_format=kwargs.get("memory_format", self.torch.preserve_format))
        elif name == "type" and not isinstance(target, self.torch.dtype):
            wanted, dtype = self._tensor_type(target)
            result = tensor.to(dtype)
        elif name == "to" and isinstance(target, str | int | self.torch.device):
            wanted, rest = self._is_device(target), {key: value for key, value in kwargs.items() if key != "device"}
            result = function(tensor, "cpu" if wanted else target, *args[2:], **rest)
        else:
            wanted = is_placed(target) if isinstance(target, self.torch.Tensor) else was_placed
            result = function(*args, **kwargs)
        if wanted != was_placed:
            if wanted or not kwargs.get("non_blocking"):
                self._note("uploads" if wanted else "syncs", name, pinned=is_pinned(tensor))
            result = result.clone() if result is tensor else result
        return place(result) if wanted else result

    def _tensor_type(self, kind: Any) -> tuple[bool, Any]:
        """Whether a type such as `torch.cuda.FloatTensor`, or its name, is on the device, and its dtype."""
        if isinstance(kind, str):
            kind = getattr(self.torch.cuda if ".cuda." in kind else self.torch, kind.rpartition(".")[2])
        if kind is self.torch.Tensor:
            return self._default_is_device, self.torch.get_default_dtype()
        return kind.is_cuda, kind.dtype

    def _is_device(self, device: Any) -> bool:
        return device is self.disguise or is_cuda(device)

    def _note(self, kind: str, name: str, pinned: bool = False) -> None:
        self.ledger.note(kind, name, self.in_step, pinned)

    def result(self, steps: int) -> Preview:
        fields: dict[str, Any] = self._facts | self.ledger.result(steps)
        return Preview(**fields)
