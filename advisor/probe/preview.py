"""Runs a script that demands a GPU on the CPU, and notes what would have been on the device.

A mark on a tensor's storage says that it is on the device, so views and `.data` share it.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from . import standins
from .dispatch import MATH, direct_caller, function_mode
from .imports import when_imported, wrap
from .sites import Site, Sites
from .work import tensors_in

MARK = "_advisor_on_device"
READS = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__", "__contains__"),
    *("nonzero", "argwhere", "masked_select", "unique", "equal", "allclose", "is_nonzero"),
}
MOVES = {"to", "cuda", "cpu", "type", "type_as"}
FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Preview:
    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.in_step = False
        """Set by the survey."""
        self.autocasts: list[bool] = []
        """For each CUDA autocast that is open, whether the script wants it on."""
        self._counts: dict[str, Counter[Any]] = {kind: Counter() for kind in ("syncs", "uploads", "fp32_math")}
        self._default_is_device = self._used_autocast = False
        self.torch: Any = None
        when_imported("torch", self._install)

    @property
    def in_autocast(self) -> bool:
        return bool(self.autocasts and self.autocasts[-1])

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        in_step, self.in_step = self.in_step, False
        try:
            yield
        finally:
            self.in_step = in_step

    def _install(self, torch: Any) -> None:
        self.torch = torch
        standins.install(torch, self.sites, self._place, lambda: self._note("syncs", "synchronize", self._user_line()))
        self._watch_autocast(torch.autocast)

        @wrap(torch, "set_default_device")
        def _(original: Any, device: Any) -> None:
            self._default_is_device = self._is_cuda(device)

        @wrap(torch, "set_default_tensor_type")
        def _(original: Any, kind: Any) -> None:
            self._default_is_device, dtype = self._tensor_type(kind)
            torch.set_default_dtype(dtype)

        self.mode = function_mode(torch, self._handle).__enter__()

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
            context.wanted = enabled
            init(context, device_type, dtype, enabled and device_type != "cuda", *rest, **options)

        @wrap(autocast, "__enter__")
        def _(enter: Any, context: Any) -> Any:
            self.autocasts += [context.wanted] if context.device == "cuda" else []
            return enter(context)

        @wrap(autocast, "__exit__")
        def _(leave: Any, context: Any, *error: Any) -> Any:
            if context.device == "cuda":
                self.autocasts.pop()
            return leave(context, *error)

    def _handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("device", "_parse_to", "__set__"):
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in MOVES and args and isinstance(args[0], self.torch.Tensor):
            return self._move(name, function, args, kwargs)
        if name in ("pin_memory", "record_stream"):
            return args[0]
        inputs = list(tensors_in([args, kwargs]))
        placed = [tensor for tensor in inputs if self._is_placed(tensor)]
        device = kwargs.get("device")
        wanted = (
            self._is_cuda(device) if device is not None else bool(placed) or (self._default_is_device and not inputs)
        )
        if self._is_cuda(device):
            kwargs = kwargs | {"device": "cpu"}
        result = function(*args, **{key: value for key, value in kwargs.items() if key != "pin_memory"})
        if wanted and name in FROM_HOST_DATA and (name == "new_tensor" or not placed):
            self._note("uploads", name)
            return self._place(result if result.requires_grad else result.clone())
        if placed and self.in_step:
            self._note_work(name, args, placed)
        return self._place(result, apart_from=inputs) if wanted else result

    def _note_work(self, name: str, args: tuple[Any, ...], placed: list[Any]) -> None:
        is_masking = name == "__getitem__" and any(index.dtype == self.torch.bool for index in tensors_in(args[1]))
        if name in READS or is_masking or (name == "where" and len(args) == 1):
            self._note("syncs", name)
        elif name == "copy_" and len(placed) == 1 and len(list(tensors_in(args))) == 2:
            self._note("uploads" if placed[0] is args[0] else "syncs", name)
        elif name in MATH and self.in_autocast:
            self._used_autocast = True
        elif name in MATH and placed[0].dtype == self.torch.float32:
            self._note("fp32_math", name, self._user_line())

    def _attribute(self, getter: Any, tensor: Any) -> Any:
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name in ("device", "is_cuda") and self._is_placed(tensor) and direct_caller(self.sites):
            return self.torch.device("cuda", 0) if name == "device" else True
        return self._place(value) if name == "grad" and self._is_placed(tensor) else value

    def _move(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, target = args[0], args[1] if len(args) > 1 else kwargs.get("device")
        wanted = was_placed = self._is_placed(tensor)
        if name in ("cuda", "cpu"):
            wanted, result = (
                name == "cuda",
                tensor.to(memory_format=kwargs.get("memory_format", self.torch.preserve_format)),
            )
        elif name == "type" and target is not None and not isinstance(target, self.torch.dtype):
            wanted, dtype = self._tensor_type(target)
            result = tensor.to(dtype)
        elif name == "to" and isinstance(target, str | int | self.torch.device):
            wanted, rest = self._is_cuda(target), {key: value for key, value in kwargs.items() if key != "device"}
            result = function(tensor, "cpu" if wanted else target, *args[2:], **rest)
        else:
            wanted = self._is_placed(target) if isinstance(target, self.torch.Tensor) else was_placed
            result = function(*args, **kwargs)
        if wanted != was_placed:
            self._note("uploads" if wanted else "syncs", name)
            result = result.clone() if result is tensor else result
        return self._place(result) if wanted else result

    def _tensor_type(self, kind: Any) -> tuple[bool, Any]:
        """Whether a type such as `torch.cuda.FloatTensor`, or its name, is on the device, and its dtype."""
        if isinstance(kind, str):
            kind = getattr(self.torch.cuda if ".cuda." in kind else self.torch, kind.rpartition(".")[2])
        if kind is self.torch.Tensor:
            return self._default_is_device, self.torch.get_default_dtype()
        return kind.is_cuda, kind.dtype

    def _is_cuda(self, device: Any) -> bool:
        return type(device) is int or (isinstance(device, str | self.torch.device) and str(device).startswith("cuda"))

    def _storage(self, tensor: Any) -> Any:
        try:
            with self.torch._C.DisableTorchFunction():
                return tensor.untyped_storage()
        except (RuntimeError, ValueError):  # sparse and lazy tensors have none
            return tensor

    def _is_placed(self, tensor: Any) -> bool:
        return hasattr(self._storage(tensor), MARK)

    def _place(self, value: Any, apart_from: Any = ()) -> Any:
        """A result that shares an input's storage stays where that input is."""
        for storage in map(self._storage, tensors_in(value)):
            if not any(storage is self._storage(tensor) for tensor in apart_from):
                setattr(storage, MARK, True)
        return value

    def _user_line(self) -> Site | None:
        return next(map(self.sites.of, self.sites.frames()), None)

    def _note(self, kind: str, name: str, site: Site | None = None) -> None:
        if self.in_step and (site := site or direct_caller(self.sites)):
            self._counts[kind][site["file"], site["line"], site["call_end"], name] += 1

    def result(self, steps: int) -> dict[str, Any]:
        return {"uses_autocast": self._used_autocast} | {
            kind: [
                {
                    "site": {"file": file, "line": line, "call_end": end},
                    "name": name,
                    "calls_per_step": calls / max(steps, 1),
                }
                for (file, line, end, name), calls in counts.most_common()
            ]
            for kind, counts in self._counts.items()
        }
