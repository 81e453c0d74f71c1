"""Short fingerprints of batches, weights and a dataset's state."""

import dis
import functools
import hashlib
import io
import random
import sys
from collections.abc import Iterator
from typing import Any

from ...model.recording import GeneratorKind
from .variables import attributes, type_name

HANDLE_PACKAGES = ("sqlite3", "h5py", "lmdb", "zipfile", "tarfile", "socket", "tables", "netCDF4", "psycopg", "redis")
HANDLE_TYPES = ("Connection", "Cursor", "File", "Dataset", "Group", "Environment", "ZipFile", "TarFile", "socket")
WIDEST = 32


def digest(value: Any) -> str:
    state = hashlib.blake2b(digest_size=8)
    for part in _bytes_of(value, depth=6):
        state.update(part)
    return state.hexdigest()


def _bytes_of(value: Any, depth: int) -> Iterator[Any]:
    if hasattr(type(value), "grad_fn"):
        for part in value.unbind() if value.is_nested else [value]:
            dense = part.detach().to_dense().cpu().contiguous()
            yield f"{dense.dtype}{list(dense.shape)}".encode()
            flat = dense.reshape(-1).clone(memory_format=sys.modules["torch"].contiguous_format)
            yield flat.view(sys.modules["torch"].uint8).numpy() if flat.numel() else b""
    elif hasattr(type(value), "tobytes"):
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | type(None)):
        yield repr(value).encode()
    elif depth:
        parts = (
            value if isinstance(value, list | tuple) else (value if _is_mapping(value) else attributes(value)).values()
        )
        for part in parts:
            yield from _bytes_of(part, depth - 1)


def _is_mapping(value: Any) -> bool:
    return hasattr(type(value), "values") and hasattr(type(value), "keys") and callable(value.values)


def generator_kind(value: Any) -> GeneratorKind | None:
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else "python"
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    kinds: dict[tuple[str, str], GeneratorKind] = {
        ("numpy", "RandomState"): "numpy-legacy",
        ("numpy", "Generator"): "numpy",
        ("torch", "Generator"): "torch",
    }
    return kinds.get((package, name))


def generator_state(value: Any) -> str:
    kind = generator_kind(value)
    if kind == "numpy":
        return digest(value.bit_generator.state)
    return digest(value.getstate() if kind == "python" else value.get_state())


def global_random_state() -> str:
    numpy = sys.modules.get("numpy.random")
    return digest([random.getstate(), sys.modules["torch"].get_rng_state(), numpy and numpy.get_state()])


def is_handle(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_file = isinstance(value, io.IOBase) and not value.closed
    return is_file or (package in HANDLE_PACKAGES and type(value).__name__ in HANDLE_TYPES)


def reachable(dataset: Any) -> dict[str, Any]:
    """What a dataset holds, by the expression that reaches it. Globals that its code uses start with `:`."""
    found: dict[str, Any] = {}
    level: list[tuple[str, Any]] = [("", dataset)]
    seen = set()
    for _ in range(7):
        following = []
        for path, value in level:
            found[path] = value
            if id(value) not in seen and len(found) < 5000 and not (generator_kind(value) or is_handle(value)):
                seen.add(id(value))
                following += _parts(path, value)
        level = following
    return found


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(f"{path}[{index}]", item) for index, item in enumerate(value[:WIDEST])]
    if isinstance(value, dict):
        return [(f"{path}[{key!r}]", item) for (key, item), _ in zip(value.items(), range(WIDEST), strict=False)]
    if isinstance(value, type | type(sys)):
        return []
    if hasattr(value, "__code__") and hasattr(value, "__globals__"):
        return _used_by(value)
    parts = attributes(value)
    functions = []
    for owner in type(value).__mro__:
        if owner.__module__.partition(".")[0] not in ("builtins", "torch", "typing", "numpy", "pandas", "PIL", "abc"):
            for name, member in vars(owner).items():
                if hasattr(member, "__code__") and name != "__init__":
                    functions += _used_by(member)
                elif not name.startswith("_") and not callable(member) and not hasattr(member, "__get__"):
                    parts = {name: member, **parts}
    return [*((f"{path}.{name}", part) for name, part in parts.items()), *functions]


def _used_by(function: Any) -> list[tuple[str, Any]]:
    if "site-packages" in function.__code__.co_filename or function.__module__ in sys.stdlib_module_names:
        return []
    used = {name: function.__globals__[name] for name in _globals_in(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=False):
        try:
            used[name] = cell.cell_contents
        except ValueError:
            continue
    return [(f":{name}", value) for name, value in used.items() if not isinstance(value, type | type(sys))]


@functools.cache
def _globals_in(code: Any) -> list[str]:
    """Not its attributes: `self.labels` has nothing to do with a script's variable `labels`."""
    return [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]


def state_of(dataset: Any) -> dict[str, str]:
    return {path: _summary(value) for path, value in reachable(dataset).items()}


def _summary(value: Any) -> str:
    if isinstance(value, str | bytes | int | float | type(None)):
        return repr(value)[:200]
    if generator_kind(value):
        return generator_state(value)
    if hasattr(type(value), "grad_fn"):
        return f"{id(value)} {0 if value.is_inference() else value._version}"
    if type(value).__name__ == "ndarray":
        return f"{id(value)} {digest(value.flat[:: max(1, value.size // 4096)])}"
    if isinstance(value, list):
        return f"{len(value)} {hash(tuple(map(id, value[:: max(1, len(value) // 50_000)])))}"
    if isinstance(value, dict | set | tuple):
        return str(len(value))
    return type_name(value)
