"""The geometry of the pictures that only a profiler trace can give."""

from dataclasses import dataclass, replace

from advisor.model.trace import GpuProfile, Span, SpanKind, Timeline
from advisor_reports import formats
from advisor_reports.charts import Axis, Segment, axis_up_to, stack

# More than the trace reader keeps in a lane. It bounds the page, whoever wrote the report.
MAX_SPANS = 200

SPAN_KINDS: dict[SpanKind, str] = {
    "loader": "Waiting for data",
    "operator": "Operators",
    "optimizer": "Optimizer",
    "kernel": "Kernels",
    "copy": "Copies",
    "communication": "Communication",
    "sync": "Host blocked by the GPU",
}


@dataclass(frozen=True)
class Lanes:
    axis: Axis
    lanes: dict[str, list[Segment]]
    legend: dict[SpanKind, str]


def step_lanes(timeline: Timeline, in_percent: bool = False) -> Lanes:
    """`in_percent` is for a page whose other times are those of a step without the profiler."""
    spans = {"Host": timeline.host, "Syncs": timeline.syncs, "GPU": timeline.device, "Network": timeline.communication}
    clock = axis_up_to(timeline.step_ms, formats.milliseconds)
    if in_percent:
        clock = replace(clock, ticks=[(share, f"{share}%") for share in range(0, 101, 25)])
    lanes = {name: [_segment(span, clock) for span in _longest(lane)] for name, lane in spans.items() if lane}
    shown = {segment.kind for lane in lanes.values() for segment in lane}
    return Lanes(clock, lanes, {kind: label for kind, label in SPAN_KINDS.items() if kind in shown})


def _longest(spans: list[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: span.ms, reverse=True)[:MAX_SPANS]


def _segment(span: Span, clock: Axis) -> Segment:
    start, end = (min(max(clock.at(ms), 0), 100) for ms in (span.start_ms, span.start_ms + span.ms))
    label = formats.one_line(span.name, 60) + (f" and {span.count - 1} more" if span.count > 1 else "")
    # The briefest sync can still drain the queue, so it must stay visible.
    thinnest = 0.15 if span.kind == "sync" else 0.02
    return Segment(span.kind, label, span.ms, start, max(round(end - start, 2), thinnest))


def busy_share(gpu: GpuProfile) -> float:
    return gpu.busy_ms / (gpu.busy_ms + gpu.idle_ms or 1)


def gpu_bar(gpu: GpuProfile) -> list[Segment]:
    """The GPU's time in a step: busy, or idle and why."""
    idle = gpu.idle
    parts = [
        ("kernel", "Computing", gpu.compute_ms),
        ("copy", "Copying or communicating", gpu.busy_ms - gpu.compute_ms),
        ("loader", "Idle for data", idle.loader_ms),
        ("sync", "Idle after a sync", idle.sync_ms),
        ("communication", "Idle for other ranks", idle.communication_ms),
        ("launch", "Idle until the host launches more", idle.launch_ms),
        ("other", "Idle otherwise", idle.other_ms),
    ]
    return stack([(kind, label, ms) for kind, label, ms in parts if ms is not None], gpu.busy_ms + gpu.idle_ms)
