"""Names the modules that a script calls, by the model that holds them and the variable that holds the model."""

import sys
from types import FrameType
from typing import Any

from ...model.profile import CalledModule
from .modules import describe
from .sites import Sites
from .variables import named_values

MOST_SEARCHES = 100
"""A step may build a new loss or activation for each call."""


class ModuleNames:
    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.by_id: dict[int, str] = {}
        self._roots: list[tuple[Any, str, str | None]] = []
        """Each with its name, and the method through which it was reached. Holding them keeps their ids unique."""
        self._taken: set[str] = set()

    def meet(self, module: Any) -> None:
        """Call when a module is called from outside any other."""
        if id(module) in self.by_id:
            return
        has_time = len(self._roots) < MOST_SEARCHES
        root, method = (has_time and owner_on_the_stack(module)) or (module, None)
        name = self.by_id.get(id(root)) or self._new_name(root, self._variable_of(root) if has_time else None)
        self._roots.append((root, name, method))
        # Those met earlier by themselves are named anew, so that every module lies below the model that holds it.
        self.by_id.update({id(inner): path for path, inner in root.named_modules(prefix=name)})
        self.by_id.setdefault(id(module), name)

    def owners_of(self, called: list[CalledModule]) -> list[CalledModule]:
        """The models that were not called themselves, though a method of theirs called some of these."""
        names = {module.name for module in called}
        owners = {name: (root, method) for root, name, method in self._roots if method and name not in names}
        return [
            CalledModule(**describe(root, name), method=method)
            for name, (root, method) in owners.items()
            if any(each.startswith(f"{name}.") for each in names)
        ]

    def devices(self) -> set[str]:
        return {weight.device.type for root, _, _ in self._roots for weight in root.parameters()}

    def _new_name(self, module: Any, variable: str | None) -> str:
        name = variable or type(module).__name__
        if name in self._taken and (variable or next(module.parameters(), None) is not None):
            name = f"{name}#{len(self._taken)}"
        self._taken.add(name)
        return name

    def _variable_of(self, module: Any) -> str | None:
        frames = reversed(list(self.sites.frames()))
        names = (name for frame in frames for name, value in named_values(frame) if value is module)
        return next((name for name in names if name != "self"), None)


def owner_on_the_stack(module: Any) -> tuple[Any, str] | None:
    """The outermost model that holds the module and is running a method, as in `model.encode(x)`."""
    owner, base = None, sys.modules["torch"].nn.Module
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            held = frame.f_locals.get("self")
            if issubclass(type(held), base) and held is not module and any(each is module for each in held.modules()):  # type: ignore[union-attr]
                owner = held, frame.f_code.co_name
        frame = frame.f_back
    return owner
