"""Runs the script as `python` would."""

import builtins
import importlib.util
import os
import sys
import traceback
import types
from importlib.machinery import SourceFileLoader
from typing import Any

from ...notebook import cells
from ..faults import PROBE_FOLDER
from ..hooks.imports import wrap
from ..isolation.tiers import visible_path
from ..spec import Spec
from . import notebook_kernel


def prepare(spec: Spec) -> str:
    """Set up `__main__`, `sys.argv` and `sys.path`, and return the path of the file to run."""
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    # Our output is a file, where the user has a terminal.
    wrap(os, "get_terminal_size")(lambda original, *_: os.terminal_size((80, 24)))
    if spec.target.endswith(cells.SUFFIX) and not spec.is_module:
        return _open_notebook(spec, main)
    path = _find_module(spec, main) if spec.is_module else _find_script(spec, main)
    main.__file__ = path
    return path


def _take_arguments(spec: Spec) -> str:
    """Returns the path of the file that they name."""
    sys.argv = [spec.target, *spec.arguments]
    sys.orig_argv = [sys.executable, *sys.argv]
    return visible_path(spec, spec.target) if os.path.isabs(spec.target) else os.path.join(os.getcwd(), spec.target)


def _open_notebook(spec: Spec, main: types.ModuleType) -> str:
    """As under Jupyter, there is no `__file__`, and imports follow the working folder."""
    path = _take_arguments(spec)
    _search_first("")
    notebook_kernel.start(path, vars(main))
    return path


def _find_script(spec: Spec, main: types.ModuleType) -> str:
    path = _take_arguments(spec)
    _search_first(os.path.dirname(os.path.realpath(path)))
    main.__loader__ = SourceFileLoader("__main__", path)
    return path


def _find_module(spec: Spec, main: types.ModuleType) -> str:
    sys.argv = ["-m", *spec.arguments]
    sys.orig_argv = [sys.executable, "-m", spec.target, *spec.arguments]
    _search_first(os.getcwd())
    found = importlib.util.find_spec(spec.target)
    if found and found.submodule_search_locations is not None:
        found = importlib.util.find_spec(f"{spec.target}.__main__")
    if not found or not found.origin:
        raise SystemExit(f"No module named {spec.target}")
    vars(main).update(__spec__=found, __loader__=found.loader, __package__=found.parent, __cached__=found.cached)
    sys.argv[0] = found.origin
    return found.origin


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def describe(error: BaseException) -> str:
    """The traceback as the user would have seen it."""
    if isinstance(error, SystemExit):
        return f"The script called exit({error.code!r})."
    summary = traceback.TracebackException.from_exception(error)
    pending: list[Any] = [summary]
    for link in pending:
        link.stack[:] = [frame for frame in link.stack if not _is_hidden(frame.filename)]
        pending += filter(None, [link.__cause__, link.__context__, *(link.exceptions or [])])
    return notebook_kernel.by_cell("".join(summary.format()))


def _is_hidden(filename: str) -> bool:
    return filename.startswith((PROBE_FOLDER, "<frozen importlib")) or filename == sys.modules["ast"].__file__
