"""Calls back when the script imports a module, so that nothing is imported ahead of it."""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _watch_imports()
    _waiting.setdefault(name, []).append(callback)


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` by the decorated function, which gets the original as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]  # what `torch.jit` compiles
        setattr(owner, name, wrapper)

    return install


@functools.cache
def _watch_imports() -> None:
    """Around all finders. One of our own in `sys.meta_path` is passed over once Comet puts its own in front."""

    @wrap(importlib._bootstrap, "_find_spec")
    def _(find: Any, name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        spec: ModuleSpec | None = find(name, *args, **kwargs)
        if name in _waiting and spec and spec.loader:
            wrap(spec.loader, "exec_module")(_execute_and_call_back)
        return spec


def _execute_and_call_back(execute: Any, module: Any) -> None:
    execute(module)
    for callback in _waiting.pop(module.__name__, []):
        callback(module)
