"""Every live module, optimizer and scheduler, in the order in which they were made, however they are held."""

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from ..hooks.imports import when_imported


class Census:
    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._schedulers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        when_imported("torch", self._install)

    def _install(self, torch: Any) -> None:
        _count(torch.nn.Module, self._modules)
        _count(torch.optim.Optimizer, self._optimizers)
        _count(torch.optim.lr_scheduler.LRScheduler, self._schedulers)

    def modules(self) -> list[Any]:
        return [module for module in self._modules.values() if "_modules" in vars(module)]

    def models(self) -> list[Any]:
        """The modules that are part of no other."""
        modules = [module for module in self.modules() if isinstance(module._modules, dict)]
        parts = {id(part) for module in modules for part in module._modules.values()}
        return [module for module in modules if id(module) not in parts]

    def state(self) -> Iterator[Any]:
        """The tensors that training itself changes."""
        for module in self.modules():
            yield from (*module._parameters.values(), *module._buffers.values())
        for optimizer in list(self._optimizers.values()):
            yield from (
                value
                for each in vars(optimizer).get("state", {}).values()
                if isinstance(each, dict)
                for value in each.values()
            )

    def schedulers(self) -> list[Any]:
        """Those that count their own steps and are not stepped by another that does."""
        counting = [each for each in self._schedulers.values() if type(getattr(each, "last_epoch", None)) is int]
        parts = {id(part) for each in counting for part in getattr(each, "_schedulers", ())}
        return [each for each in counting if id(each) not in parts and not hasattr(each, "num_bad_epochs")]

    def plateaus(self) -> list[Any]:
        """The schedulers that follow a metric."""
        return [each for each in self._schedulers.values() if hasattr(each, "num_bad_epochs")]


@functools.cache
def census_of_this_process() -> Census:
    return Census()


def _count(kind: Any, instances: "weakref.WeakValueDictionary[int, Any]") -> None:
    numbers = itertools.count()

    def create(cls: type, *_: Any, **__: Any) -> Any:  # unlike `__init__`, it also runs for copies
        instance = instances[next(numbers)] = super(kind, cls).__new__(cls)
        return instance

    kind.__new__ = staticmethod(create)
