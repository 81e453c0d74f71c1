"""Sees the work of a step: batches fetched, models called, backward passes and updates."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..faults import safely
from . import machine
from .imports import when_imported, wrap
from .loops import Loops


@dataclass
class Event:
    kind: str
    """`data`, `forward`, `loss` (a module without parameters), `backward` or `update`."""
    subject: Any
    """The loader's iterator, the module, the tensors to differentiate, or the optimizer."""
    arguments: Any = None
    result: Any = None
    notes: dict[str, Any] = field(default_factory=dict)


Listener = Callable[[Event], None]


class Work:
    def __init__(self, loops: Loops) -> None:
        self.loops = loops
        self.before: list[Listener] = []
        self.after: list[Listener] = []
        self.torch: Any = None
        self.open: list[Event] = []
        self._module_depth = self._update_depth = 0
        self._has_parameters: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._owner = (os.getpid(), threading.get_ident())
        when_imported("torch", self._install)

    def abandon(self) -> None:
        """Forget the work that is under way. torch tells no hook of a call that was interrupted."""
        self.open.clear()
        self.loops.muted, self._module_depth = False, 0

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """For the probe's own calls of a model or a loader."""
        owner, was_muted, self._owner, self.loops.muted = self._owner, self.loops.muted, (0, 0), True
        try:
            yield
        finally:
            self._owner, self.loops.muted = owner, was_muted

    def _is_ours(self) -> bool:
        if self.torch.compiler.is_compiling() or self._owner != (os.getpid(), threading.get_ident()):
            return False
        if self.torch._guards.CompileContext.try_get():  # older versions say no above while they trace a backward pass
            return False
        cuda = machine.cuda_in_use()  # to read a tensor would spoil a CUDA graph's capture
        return not (cuda and cuda.is_current_stream_capturing())

    def _inside(self, *kinds: str) -> bool:
        return any(event.kind in kinds for event in self.open)

    def _begin(self, event: Event) -> None:
        if event.kind != "data":
            self.loops.end_setup()
        self.open.append(event)
        self.loops.muted = True
        for listener in self.before:
            safely(listener, event)

    def _end(self, result: Any = None) -> None:
        self.open[-1].result = result
        for listener in self.after:
            safely(listener, self.open[-1])
        self.open.pop()
        self.loops.muted = bool(self.open)

    @contextlib.contextmanager
    def _during(self, event: Event) -> Iterator[Event]:
        self._begin(event)
        try:
            yield event
        finally:
            self._end(event.result)

    def _install(self, torch: Any) -> None:
        self.torch = torch
        self._watch_modules(torch)
        self._watch_backward(torch)
        self._watch_loaders(torch)
        self._watch_updates()

    def _watch_modules(self, torch: Any) -> None:
        def before(module: Any, inputs: Any) -> None:
            if self._is_ours() and not self._inside("data", "backward"):
                self._module_depth += 1
                if self._module_depth == 1:
                    self._begin(Event("forward" if self._is_model(module) else "loss", module, inputs))

        def after(module: Any, inputs: Any, output: Any) -> None:
            if self._is_ours() and self._module_depth and not self._inside("data", "backward"):
                self._module_depth -= 1
                if not self._module_depth:
                    self._end(output)

        # Compiling in place takes the hooks into the compiled code, where they do nothing.
        @wrap(torch.nn.Module, "compile")
        def _(compile_in_place: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            compile_in_place(module, *args, **kwargs)
            compiled = module._compiled_call_impl

            def call(*inputs: Any, **options: Any) -> Any:
                before(module, inputs)
                output = None
                try:
                    output = compiled(*inputs, **options)
                    return output
                finally:
                    after(module, inputs, output)

            module._compiled_call_impl = call

        torch.nn.modules.module.register_module_forward_pre_hook(before)
        torch.nn.modules.module.register_module_forward_hook(after, always_call=True)

    def _is_model(self, module: Any) -> bool:
        if type(module).__hash__ is None:
            return next(module.parameters(), None) is not None
        if module not in self._has_parameters:
            self._has_parameters[module] = next(module.parameters(), None) is not None
        return self._has_parameters[module]

    def _watch_backward(self, torch: Any) -> None:
        def differentiate(original: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_ours() or self._inside("backward"):
                return original(*args, **kwargs)
            roots = args[0] if args else kwargs.get("tensors", kwargs.get("outputs"))
            options = dict(zip(("retain_graph", "create_graph"), args[2:], strict=False)) | kwargs
            if original.__name__ == "grad":
                options = dict(kwargs, returns_gradients=True)
            with self._during(Event("backward", list(tensors_in(roots)), options)):
                return original(*args, **kwargs)

        wrap(torch.autograd, "backward")(differentiate)
        wrap(torch.autograd, "grad")(differentiate)

    def _watch_loaders(self, torch: Any) -> None:
        def fetch(original: Any, source: Any) -> Any:
            if not self._is_ours() or self._inside("data"):
                return original(source)
            with self._during(Event("data", source)) as event:
                event.result = original(source)
                return event.result

        wrap(torch.utils.data.DataLoader, "__iter__")(fetch)
        wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")(fetch)

    def _watch_updates(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        # Both hooks fire twice for a subclass that calls `super().step()`.
        def before(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if not self._is_ours():
                return None
            self._update_depth += 1
            if self._update_depth > 1:
                return None
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if closure and _calls_its_closure_first(optimizer):
                return args[:1], kwargs | {"closure": partial(begin_after, closure, optimizer)}
            self._begin(Event("update", optimizer))
            return None

        # Lightning's whole step is a closure, and the update begins once that has made the gradients.
        def begin_after(closure: Any, optimizer: Any) -> Any:
            loss = closure()
            self._begin(Event("update", optimizer))
            return loss

        def after(optimizer: Any, *_: Any) -> None:
            if self._is_ours():
                self._update_depth -= 1
                if not self._update_depth:
                    self._end()

        register_optimizer_step_pre_hook(before)
        register_optimizer_step_post_hook(after)


def _calls_its_closure_first(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.") and type(optimizer).__name__ != "LBFGS"


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    if hasattr(type(value), "grad_fn"):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1)
