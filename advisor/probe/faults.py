"""Errors in the probe's own code. They are noted for the report, and must not pass for a crash of the script."""

import os
import traceback
from collections.abc import Callable
from typing import Any

from .hooks.imports import when_imported

PROBE_FOLDER = os.path.dirname(__file__)
MOST_FAULTS = 3

noted: list[str] = []


def safely(call: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return call(argument)
    except Exception as error:
        fault = f"{type(error).__name__} at {our_place(error)}: {error}"[:200]
        if fault not in noted and len(noted) < MOST_FAULTS:
            noted.append(fault)
        return None


def hook_library(name: str, install: Callable[[Any], None]) -> None:
    """For a library whose inner names may be other in the user's version. The script runs on without the hook."""
    when_imported(name, lambda module: safely(install, module))


def our_place(error: BaseException) -> str | None:
    """The innermost line of the probe that the error passed through."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    ours = (frame for frame in frames if frame.filename.startswith(PROBE_FOLDER) and frame.name != "wrapper")
    return next((f"probe{frame.filename.removeprefix(PROBE_FOLDER)}:{frame.lineno}" for frame in ours), None)
