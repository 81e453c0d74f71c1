"""Finds the parts of a model's call whose output depends only on the sample, by making that call again later."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from ...model.base import Site
from ...model.samples import FrozenPart
from . import machine
from .variables import type_name
from .work import tensors_in

DEEPEST_PART, MOST_VALUES = 4, 4096
RANDOM_LAYERS = ("Drop", "BatchNorm", "StochasticDepth", "Attention", "LSTM", "GRU", "RNN")
SMALLEST_SHARE = 0.1
"""Of the call. Less is not worth making it again."""


@contextlib.contextmanager
def unseen(torch: Any) -> Iterator[None]:
    """Other collectors must not take our operators for the script's."""
    with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
        yield


@dataclass
class Output:
    """Of a part's first call. Only some values of the first sample are kept."""

    module: Any
    stack: list[Site]
    values: Any
    rows: int
    sample_bytes: int
    is_tensor: bool
    training: set[str]
    """The types of its layers that were in train mode."""
    needs_grad: bool
    seconds: float


@dataclass
class WatchedCall:
    torch: Any
    model: Any
    stack: Callable[[], list[Site]]
    safely: Callable[..., Any]
    is_frozen: Callable[[Any, Any, Any], bool]
    """Given a module, its arguments and its output."""
    outputs: dict[str, Output] = field(default_factory=dict)
    arguments: tuple[Any, dict[str, Any]] | None = None
    seconds: float = 0

    def watch(self, on_end: Callable[[], None], only: list[str] | None = None) -> None:
        """The hooks go when the call ends, so it may already have begun."""
        self.modes = [(each, each.training) for each in self.model.modules()]
        self.has_grad = self.torch.is_grad_enabled()
        self.autocast = {
            d: self.torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if self.torch.is_autocast_enabled(d)
        }
        self._began, self._handles, self._on_end = {"": self._now()}, list[Any](), on_end
        for path, module in self.model.named_modules():
            is_wanted = path.count(".") < DEEPEST_PART if only is None else path in only
            if not path or (is_wanted and next(module.parameters(), None) is not None):
                self._handles += [
                    module.register_forward_pre_hook(partial(self._hook, self._begin, path)),
                    module.register_forward_hook(partial(self._hook, self._end, path), with_kwargs=True),
                ]

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def is_worth_repeating(self) -> bool:
        return bool(self.outputs) and sum(e.seconds for e in self.outputs.values()) >= SMALLEST_SHARE * self.seconds

    def steady_parts(self) -> list[FrozenPart]:
        """Dropout and changed weights show in the first repeat. BatchNorm shows once the other samples are gone."""
        assert self.arguments
        rows = next(tensors_in(list(self.arguments))).shape[0]
        again, alone = self._repeat(self.arguments), self._repeat(_copies_of_the_first(self.arguments, rows))
        return [
            FrozenPart(
                stack=first.stack,
                path=path,
                type=type_name(first.module),
                seconds=min(first.seconds, again[path].seconds, alone[path].seconds),
                sample_bytes=first.sample_bytes,
                gives_tensor=first.is_tensor,
                in_eval_mode=not first.training,
                has_random_layers=any(name in layer for layer in first.training for name in RANDOM_LAYERS),
                needs_grad=first.needs_grad,
            )
            for path, first in self.outputs.items()
            if first.rows == rows and path in again and path in alone
            if self.torch.equal(first.values, again[path].values) and _is_close(first.values, alone[path].values)
        ]

    def _repeat(self, arguments: Any) -> dict[str, Output]:
        wanted = [each.module for each in self.outputs.values()]
        repeat = WatchedCall(self.torch, self.model, list, self.safely, lambda module, *_: module in wanted)
        modes = [(each, each.training) for each, _ in self.modes]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.torch.set_grad_enabled(self.has_grad))
            for device, dtype in self.autocast.items():
                stack.enter_context(self.torch.autocast(device, dtype))
            stack.callback(_set_modes, modes)
            _set_modes(self.modes)
            repeat.watch(lambda: None, list(self.outputs))
            stack.callback(repeat.unhook)
            self.model(*arguments[0], **arguments[1])
        return repeat.outputs

    def _hook(self, method: Callable[..., None], *arguments: Any) -> None:
        self.safely(method, *arguments)

    def _now(self) -> float:
        if gpus := machine.used_gpus():
            machine.wait_for(gpus)
        return perf_counter()

    def _begin(self, path: str, *_: Any) -> None:
        self._began[path] = self._now()

    def _end(self, path: str, module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        seconds = self._now() - self._began[path]
        with unseen(self.torch):
            if path in self.outputs:
                self.outputs[path].seconds += seconds
            elif self.is_frozen(module, [args, kwargs], output):
                self._keep(path, module, output, seconds)
        if not path:
            self.arguments, self.seconds = (args, kwargs), seconds
            self.unhook()
            self._on_end()

    def _keep(self, path: str, module: Any, output: Any, seconds: float) -> None:
        tensors = [each for each in tensors_in(output) if each.dim() and each.numel() and is_plain(each)]
        if not tensors:
            return
        firsts = [each.detach()[0].flatten() for each in tensors[:4]]
        self.outputs = {name: each for name, each in self.outputs.items() if path and not name.startswith(f"{path}.")}
        self.outputs[path] = Output(
            module=module,
            stack=self.stack(),
            values=self.torch.cat([each[:: 1 + len(each) // MOST_VALUES].float() for each in firsts]),
            rows=len(tensors[0]),
            sample_bytes=sum(each.nbytes // len(each) for each in tensors),
            is_tensor=output is tensors[0],
            training={type(each).__name__ for each in module.modules() if each.training},
            needs_grad=any(each.requires_grad for each in module.parameters()),
            seconds=seconds,
        )


def is_plain(tensor: Any) -> bool:
    return not (tensor.is_nested or tensor.is_meta or tensor.is_complex()) and str(tensor.layout) == "torch.strided"


def _set_modes(modes: list[tuple[Any, bool]]) -> None:
    for module, training in modes:
        module.training = training


def _is_close(first: Any, second: Any) -> bool:
    return first.shape == second.shape and bool((first - second).norm() <= 1e-4 * first.norm())


def _copies_of_the_first(value: Any, rows: int) -> Any:
    if hasattr(type(value), "grad_fn"):
        return value[:1].expand_as(value).clone() if value.dim() and len(value) == rows else value
    if type(value) is dict:
        return {key: _copies_of_the_first(each, rows) for key, each in value.items()}
    return type(value)(_copies_of_the_first(each, rows) for each in value) if type(value) in (list, tuple) else value
