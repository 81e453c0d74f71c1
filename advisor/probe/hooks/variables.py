"""Names values as the user's code would: a variable, then attributes and keys."""

import types
from collections.abc import Iterator
from typing import Any

_OPAQUE = (types.ModuleType, type, types.FunctionType, types.MethodType, str, bytes, int, float, type(None))
MOST_ATTRIBUTES = 200


def named_values(frame: types.FrameType, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Variables that the frame can see, then what objects among them hold, nearest first."""
    visible = {**frame.f_globals, **frame.f_locals}
    level = [(name, value) for name, value in visible.items() if name.isidentifier() and not name.startswith("__")]
    for remaining in range(depth, -1, -1):
        level = [(name, value) for name, value in level if not isinstance(value, _OPAQUE)]
        yield from level
        if remaining:
            level = [(f"{name}.{key}", inner) for name, value in level for key, inner in attributes(value).items()]


def attributes(value: Any) -> dict[str, Any]:
    """Public and private attributes, with a module's children and buffers, without running any property."""
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if hasattr(type(value), "grad_fn") or len(own) > MOST_ATTRIBUTES:
        return {}
    if "_modules" in own and "_buffers" in own:
        plain = {key: inner for key, inner in own.items() if not key.endswith(("_hooks", "_modules", "_parameters"))}
        own = {**plain, **plain.pop("_buffers"), **own["_modules"]}
        own.pop("_buffers")
    return {key: inner for key, inner in own.items() if isinstance(key, str) and key.isidentifier()}


def type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
