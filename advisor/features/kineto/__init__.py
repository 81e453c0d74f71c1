"""Reads torch.profiler (Kineto) traces. Times are in microseconds until they enter the model."""

from collections.abc import Sequence
from pathlib import Path

from advisor.features.kineto.breakdown import break_down
from advisor.features.kineto.decode import ForeignFileError
from advisor.features.kineto.events import load_events
from advisor.features.kineto.files import find_traces
from advisor.features.kineto.profile import profile_events
from advisor.features.kineto.ranks import combine_ranks
from advisor.model.base import AdvisorError
from advisor.model.recording import Breakdown
from advisor.model.trace import TraceProfile

__all__ = ["read_marked_traces", "read_traces"]


def read_traces(paths: Sequence[Path]) -> TraceProfile:
    """Describes trace files and folders of them. Only one file's events are in memory at a time."""
    profiles: dict[Path, TraceProfile] = {}
    for path in find_traces(paths):
        try:
            profiles[path] = profile_events(load_events(path))
        except ForeignFileError:
            # A folder may hold other JSON, but a file that the user named has to be a trace.
            if path in paths:
                raise
    if not profiles:
        where = ", ".join(map(str, paths)) or "an empty list of paths"
        raise AdvisorError(
            f"Found no torch.profiler trace in {where}. Give a .json or .json.gz file from "
            "export_chrome_trace, or the folder that tensorboard_trace_handler wrote to."
        )
    return combine_ranks(profiles)


def read_marked_traces(paths: Sequence[Path]) -> tuple[TraceProfile, Breakdown]:
    """For the traces of our own runs, one for each rank. The breakdown is that of the first."""
    events = load_events(paths[0])
    profiles, breakdown = {paths[0]: profile_events(events)}, break_down(events)
    del events
    return combine_ranks(profiles | {path: profile_events(load_events(path)) for path in paths[1:]}), breakdown
