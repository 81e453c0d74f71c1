"""Counts a model's methods as forward work where they are called directly: `encode`, `generate`, `forward` itself.

torch's hooks see only the layers that such a method calls. The first of those calls gives the method away, and from
then on the time between the layers is counted too.
"""

import inspect
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

from ..faults import hook_library, safely
from .device_clock import DeviceClock
from .imports import wrap
from .work import Event, Work

MOST_SEARCHES = 3000


class ModelMethods:
    def __init__(
        self, work: Work, device_clock: DeviceClock | None = None, book: Callable[[float], None] | None = None
    ) -> None:
        """`book` is given the seconds that a method spent outside its layers."""
        self.work, self.device_clock, self.book = work, device_clock, book
        self.on_change: Callable[[Any], None] | None = None
        """Is given the model whose method begins, and None when that ends."""
        self._seen: dict[int, CodeType] = {}
        self._originals: dict[tuple[type, str], Any] = {}
        self._running: list[tuple[type, str]] = []
        self._since, self._searches = 0.0, 0
        self._owner = os.getpid(), threading.get_ident()
        work.before.append(self._begin)
        work.after.append(lambda _: self.resume())
        hook_library("torch", self._make_way_for_torchscript)

    def pause(self) -> None:
        if self._running and self.book:
            self.book(perf_counter() - self._since)

    def resume(self) -> None:
        self._since = perf_counter()

    def _begin(self, event: Event) -> None:
        if event.kind not in ("forward", "loss"):
            if self._running:  # a method that trains or loads batches, such as `fit`, is no forward pass
                self._restore(self._running)
                self._change([], None)
        elif len(self.work.open) == 1:
            self.pause()
            if self._searches < MOST_SEARCHES:
                self._searches += 1
                self._search(sys._getframe())

    def _search(self, frame: FrameType | None) -> None:
        while frame:
            code = frame.f_code
            if id(code) not in self._seen:
                self._seen[id(code)] = code
                if code.co_varnames[:1] == ("self",) and code.co_argcount and not code.co_name.startswith("__"):
                    self._watch(frame.f_locals.get("self"), code)
            frame = frame.f_back

    def _watch(self, model: Any, code: CodeType) -> None:
        if not isinstance(model, self.work.torch.nn.Module) or code.co_flags & inspect.CO_GENERATOR:
            return
        for owner in type(model).__mro__:
            method = vars(owner).get(code.co_name)
            is_it = inspect.isfunction(method) and getattr(inspect.unwrap(method), "__code__", None) is code
            if is_it and (code.co_name == "forward" or not owner.__module__.startswith("torch.")):
                self._originals[owner, code.co_name] = method
                wrap(owner, code.co_name)(partial(self._call, (owner, code.co_name)))

    def _call(self, name: tuple[type, str], method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.work.torch.compiler.is_compiling() or self._running or self.work.open:
            return method(*args, **kwargs)
        if self._owner != (os.getpid(), threading.get_ident()):
            return method(*args, **kwargs)
        self._change([name], args[0] if args else kwargs.get("self"))
        self.resume()
        try:
            return method(*args, **kwargs)
        finally:
            self.pause()
            self._change([], None)

    def _change(self, running: list[tuple[type, str]], model: Any) -> None:
        self._running = running
        if self.device_clock:
            self.device_clock.resting_phase = "forward" if running else "other"
            if not self.work.open:  # or the work that has begun has made its own mark
                self.device_clock.mark()
        if self.on_change:
            safely(self.on_change, model)

    def _restore(self, names: list[tuple[type, str]]) -> None:
        for name in names:
            if name in self._originals:
                setattr(*name, self._originals.pop(name))

    def _make_way_for_torchscript(self, torch: Any) -> None:
        """It would look for a method's names among those of our wrapper."""

        @wrap(torch.jit._recursive, "create_script_module")
        def _(create: Any, *args: Any, **kwargs: Any) -> Any:
            self._restore(list(self._originals))
            return create(*args, **kwargs)
