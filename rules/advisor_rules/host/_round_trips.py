"""Tensors that a step brings to the host and then uploads again."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from advisor.analysis import gpu_work
from advisor.engine import Declined, Edit, Evidence, Site
from advisor.model.recording import Operation
from advisor.patching import Source, edits, method_name, receiver

MOST_ASSIGNMENTS = 4


@dataclass(frozen=True)
class RoundTrip:
    source: Source
    download: cst.Call
    upload: cst.Call


def round_trips(evidence: Evidence) -> Iterator[RoundTrip]:
    downloads = {call for _, call in gpu_work.moves_at(evidence, _download_sites(evidence))}
    for source, upload in gpu_work.moves_at(evidence, gpu_work.upload_sites(evidence)):
        sources = _calls_behind(source, receiver(upload) or upload, MOST_ASSIGNMENTS)
        if download := next((call for call in sources if call in downloads), None):
            yield RoundTrip(source, download, upload)


def stay_on_device(evidence: Evidence, trip: RoundTrip) -> list[Edit]:
    """Only for a chain of tensor methods, which the GPU can run as well."""
    source, link = trip.source, receiver(trip.upload)
    recorded = evidence.operations_on(source.file, source.lines(trip.upload))
    while link is not trip.download:
        ran = [op for op in recorded if link and op.name == method_name(link)]
        if not isinstance(link, cst.Call) or not ran or not all(map(_runs_anywhere, ran)):
            raise Declined(f"what is downloaded at {source.site(trip.download)} meets more than its own methods")
        link = receiver(link)
    if len(trip.download.args) > (method_name(trip.download) == "to"):
        raise Declined(f"the download at {source.site(trip.download)} also converts")
    kept = trip.download.func
    assert isinstance(kept, cst.Attribute)
    dot = source.span(kept.dot)[0]
    return edits.splice(source, dot, source.span(trip.download)[1], "")


def _runs_anywhere(op: Operation) -> bool:
    """A method that works in place would change the original, once it no longer gets a copy."""
    return bool(op.output) and len(op.inputs) == 1 and not op.name.endswith("_") and op.name != "pin_memory"


def _download_sites(evidence: Evidence) -> list[Site]:
    if preview := evidence.survey.preview:
        return [sync.site for sync in preview.syncs if sync.name in ("to", "cpu") and not sync.inside]
    moves = [op for op in evidence.survey.operations if op.name in ("to", "cpu") and op.calls_in_steps and op.inputs]
    return [op.site for op in moves if op.output and (op.inputs[0].device, op.output.device) == ("cuda", "cpu")]


def _calls_behind(source: Source, node: cst.CSTNode, depth: int) -> Iterator[cst.Call]:
    """The calls in an expression, and in the latest assignments to its variables."""
    yield from source.find(cst.Call, node)
    for name in source.find(cst.Name, node) if depth else ():
        earlier = [
            each
            for each in source.assignments(name.value)
            if source.scope(each) is source.scope(node) and source.span(each)[1] < source.span(node)[0]
        ]
        if earlier and (value := max(earlier, key=source.span).value):
            yield from _calls_behind(source, value, depth - 1)
