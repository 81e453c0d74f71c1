"""Reads from the stack how an object that is being built got its arguments."""

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal

from ...model.base import Site
from ...model.recording import Supply
from ..faults import PROBE_FOLDER
from ..hooks.sites import Sites

REBUILDERS = ("prepare_data_loader", "skip_first_batches", "_update_dataloader")
"""Accelerate's and Lightning's functions that make a loader anew from their `dataloader`."""


def stack_outside(sites: Sites, built: Any) -> list[Site]:
    """The user's frames, without the constructors of a subclass."""
    return [sites.of(frame) for frame in sites.frames() if not _constructs(frame, built)]


def supply_of(sites: Sites, built: Any) -> Supply:
    kind: Literal["call", "library"] = "call"
    for frame in _library_frames(sites, built):
        package, function = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if package == "hydra" and function == "_call_target":
            return Supply(kind="hydra", key=frame.f_locals["full_key"] or "") if kind == "call" else Supply(kind=kind)
        if function == "parse_args_into_dataclasses":
            return Supply(kind="command", key="--")
        if function in ("parse_json_file", "parse_yaml_file"):
            path = frame.f_locals.get("json_file") or frame.f_locals["yaml_file"]
            return Supply(kind="file", key=sites.user_file(os.path.abspath(path)) or "")
        if function == "instantiate_trainer":
            return Supply(kind="command", key="--trainer.")
        if not _constructs(frame, built):
            kind = "library"
    return Supply(kind=kind)


def built_by_trainer(sites: Sites, built: Any) -> Any:
    """The Hugging Face Trainer whose own code builds the object from its `TrainingArguments`, if any."""
    frames = (frame for frame in _library_frames(sites, built) if _is_in_trainer(frame))
    return next((frame.f_locals["self"] for frame in frames if "self" in frame.f_locals), None)


def rebuilt_from(sites: Sites, loader: Any) -> Any:
    """The loader of which a framework is making this copy, if any."""
    frames = (frame for frame in _library_frames(sites, loader) if frame.f_code.co_name in REBUILDERS)
    return next((frame.f_locals.get("dataloader") for frame in frames), None)


def _library_frames(sites: Sites, built: Any) -> Iterator[FrameType]:
    """From the constructor out to the user's call."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (not sites.user_file(frame.f_code.co_filename) or _constructs(frame, built)):
        if not frame.f_code.co_filename.startswith(PROBE_FOLDER):
            yield frame
        frame = frame.f_back


def _constructs(frame: FrameType, built: Any) -> bool:
    code = frame.f_code
    return bool(code.co_argcount) and frame.f_locals.get(code.co_varnames[0]) is built


def _is_in_trainer(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "transformers.trainer"
