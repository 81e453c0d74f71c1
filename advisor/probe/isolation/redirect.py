"""Sends Python's file calls into the mirror."""

import builtins
import functools
import io
import os
import shutil
from collections.abc import Callable
from typing import Any

from ..hooks.imports import when_imported
from .mirror import Mirror, routed_opener

OPENER_POSITION = 8
Route = Callable[..., str]
"""From a path, and the call's arguments, to the path to use."""


def redirect_file_calls(mirror: Mirror) -> None:
    def read(path: str, *_: Any, **__: Any) -> str:
        return mirror.for_reading(path)

    def look(path: str, *_: Any, **__: Any) -> str:
        path = mirror.for_reading(path)
        return mirror.outside(os.path.abspath(path)) if mirror.stands_for_real_entry(path) else path

    def change(path: str, *_: Any, **__: Any) -> str:
        return mirror.for_writing(path)

    def overwrite(path: str, *_: Any, **__: Any) -> str:
        return mirror.for_writing(path, keep=False)

    def entry(path: str, *_: Any, **__: Any) -> str:
        return mirror.for_writing(path, follow=False)

    def by_mode(path: str, file: Any = None, mode: str = "r", *_: Any, **__: Any) -> str:
        if "x" in mode:
            return entry(path)
        return overwrite(path) if "w" in mode else change(path) if set(mode) & set("a+") else read(path)

    def by_flags(target: str, /, path: Any, flags: int, *_: Any, **__: Any) -> str:
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return mirror.for_writing(target, keep=not flags & os.O_TRUNC)
        return read(target)

    def database(path: str, *_: Any, **__: Any) -> str:
        return path if path == ":memory:" or path.startswith("file:") else change(path)

    def unlink_or(remove: Any) -> Any:
        @functools.wraps(remove)
        def remove_folder(path: Any, *args: Any, **kwargs: Any) -> None:
            if "dir_fd" not in kwargs and mirror.stands_for_real_entry(os.fsdecode(path)):
                os.unlink(path)
            else:
                remove(path, *args, **kwargs)

        return remove_folder

    shutil.rmtree, os.rmdir = unlink_or(shutil.rmtree), unlink_or(os.rmdir)
    for owner in (builtins, io):
        _route(owner, "open", file=by_mode, adjust=_marked_as_routed)
    _route(os, "open", path=by_flags)
    _route(os, "lstat", path=look)
    _route(os, "readlink", path=look)
    _route(shutil, "rmtree", path=entry)
    _route(os, "symlink", src=None, dst=entry)
    _route(os, "link", src=change, dst=entry)
    for name in ("stat", "access", "listdir", "scandir", "chdir", "statvfs", "listxattr", "getxattr"):
        _route(os, name, path=read)
    for name in ("mkdir", "remove", "unlink", "rmdir"):
        _route(os, name, path=entry)
    for name in ("chmod", "chown", "utime", "truncate", "setxattr"):
        _route(os, name, path=change)
    for name in ("rename", "replace"):
        _route(os, name, src=lambda path, *_, **__: mirror.for_moving(path), dst=entry)
    when_imported("torch", lambda torch: _route(torch, "save", obj=None, f=overwrite))
    when_imported("sqlite3", lambda sqlite3: _route(sqlite3, "connect", database=database))
    when_imported("safetensors.torch", lambda module: _route(module, "save_file", tensors=None, filename=overwrite))


def _marked_as_routed(args: list[Any], kwargs: dict[str, Any]) -> None:
    """A loader opens thousands of files a second, and the keeper need not look at them again."""
    if len(args) < OPENER_POSITION and not kwargs.get("opener"):
        kwargs["opener"] = routed_opener


def _route(owner: Any, name: str, /, adjust: Callable[..., None] | None = None, **parameters: Route | None) -> None:
    """Wrap `owner.name`, whose leading parameters are `parameters`."""
    original = getattr(owner, name, None)
    if original is None:
        return

    def rerouted(route: Route, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(value, str | bytes | os.PathLike) or not (path := os.fsdecode(value)):
            return value
        relative_to_handle = any(key.endswith("dir_fd") and given is not None for key, given in kwargs.items())
        if relative_to_handle and not os.path.isabs(path):
            return value
        named = {key: given for key, given in kwargs.items() if key != "path" or name == "open"}
        new = route(path, *args, **named)
        return value if new == path else os.fsencode(new) if isinstance(value, bytes) else new

    @functools.wraps(original)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        positional, named = list(args), dict(kwargs)
        for position, (parameter, route) in enumerate(parameters.items()):
            if route and position < len(args):
                positional[position] = rerouted(route, args[position], args, kwargs)
            elif route and parameter in kwargs:
                named[parameter] = rerouted(route, kwargs[parameter], args, kwargs)
        if adjust:
            adjust(positional, named)
        return original(*positional, **named)

    wrapper = staticmethod(redirected)  # like a built-in, it must not bind when a class holds it
    wrapper.__dict__.update(redirected.__dict__)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in abilities:
            abilities.add(wrapper)
    setattr(owner, name, wrapper)
