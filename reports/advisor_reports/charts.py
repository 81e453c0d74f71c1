"""The geometry of the charts, in percent of the plot, so that they stretch while their text keeps its size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from advisor.model.memory import MemoryUse
from advisor.model.profile import MemoryTrend, Phases
from advisor.model.report import GateResult, Measurement, Report, Speedup, Trial
from advisor_reports import formats, modules, wording
from advisor_reports.verdict import Headline

MAX_POINTS = 200

Point = tuple[float, float | None]
Part = tuple[str, str, float]
"""A kind, which picks the colour, a label and milliseconds."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    """Position and label."""

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Segment:
    kind: str
    label: str
    ms: float
    start: float
    width: float


@dataclass(frozen=True)
class TrialGain:
    label: str
    fate: Headline
    speedup: Speedup
    has_interval: bool = True
    """False after a single pair of runs, where `low` and `high` only repeat the estimate."""


@dataclass(frozen=True)
class PhaseRow:
    kind: str
    label: str
    times: list[str]
    """Before and, if it was measured, after."""
    share: float
    """Of the original's step."""


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    paths: dict[str, str]
    """SVG path data by the name of the series."""


def axis(values: Sequence[float], label: Callable[[float], str], finest: float = 0) -> Axis:
    """A range around the values that ends on round ticks, at least `finest` apart."""
    low, high = min(values), max(values)
    rough = max((high - low) / 4, abs(high) / 200, finest) or 1
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    count = max(math.ceil(high / step) - first, 1)
    ticks = [(round(100 * index / count, 2), label((first + index) * step)) for index in range(count + 1)]
    return Axis(first * step, (first + count) * step, ticks)


def axis_up_to(end: float, label: Callable[[float], str], finest: float = 0) -> Axis:
    """From zero to exactly `end`, since room after the data would read as part of it."""
    rounded = axis([0, end], label, finest)
    stretch = rounded.high / (end or rounded.high)
    ticks = [(round(position * stretch, 2), text) for position, text in rounded.ticks if position * stretch < 78]
    return Axis(0, rounded.high / stretch, [*ticks, (100, label(end))])


def step_bars(report: Report) -> dict[str, list[Segment]]:
    """A step's phases before and after the patch, on one scale."""
    times = _steps(report)
    longest = max((sum(ms for _, _, ms in parts) for parts in times.values()), default=0)
    return {name: stack(parts, longest) for name, parts in times.items()}


def phase_rows(report: Report) -> list[PhaseRow]:
    """The legend of `step_bars`, without the phases that the script lacks."""
    steps = list(_steps(report).values())
    total = sum(ms for _, _, ms in steps[0])
    return [
        PhaseRow(phase[0][0], phase[0][1], formats.times(*(ms for _, _, ms in phase)), phase[0][2] / (total or 1))
        for phase in zip(*steps, strict=True)
        if any(ms for _, _, ms in phase)
    ]


def module_bars(report: Report) -> list[tuple[modules.Part, list[Segment]]]:
    parts = modules.parts_of(report)
    longest = max((part.ms for part in parts), default=0)
    return [
        (part, stack([("forward", "Forward", part.forward_ms), ("backward", "Backward", part.backward_ms)], longest))
        for part in parts
    ]


def _steps(report: Report) -> dict[str, list[Part]]:
    if report.crash or not report.profile.phases:
        return {}
    patch = report.recommended
    steps = {"Original": report.profile.phases, "Patched": patch and patch.phases_after}
    return {name: _phase_times(phases) for name, phases in steps.items() if phases}


def _phase_times(phases: Phases) -> list[Part]:
    return [
        ("loader", "Waiting for data", phases.data_ms),
        ("forward", "Forward", phases.forward_ms),
        ("backward", "Backward", phases.backward_ms),
        ("optimizer", "Optimizer", phases.optimizer_ms),
        ("other", "Other", phases.other_ms),
    ]


def stack(parts: list[Part], full_ms: float) -> list[Segment]:
    """The parts side by side, in a bar whose full width stands for `full_ms`."""
    segments, start = [], 0.0
    for kind, label, ms in parts:
        if min(ms, full_ms) > 0:
            width = 100 * ms / full_ms
            segments.append(Segment(kind, label, ms, round(start, 2), round(width, 2)))
            start += width
    return segments


def trial_gains(report: Report) -> list[TrialGain]:
    return [
        TrialGain(trial.title, wording.trial_fate(trial, report), _speedup(measured), measured.speedup is not None)
        for trial in report.trials
        if (measured := trial.measurement) and measured.after_ms > 0
    ]


def _speedup(measured: Measurement) -> Speedup:
    ratio = measured.before_ms / measured.after_ms
    return measured.speedup or Speedup(estimate=ratio, low=ratio, high=ratio)


def speedup_axis(speedups: Sequence[Speedup]) -> Axis:
    # One wild interval must not flatten the others: the chart cuts it at the edge.
    reach = 2 * max(1, *(speedup.estimate for speedup in speedups))
    ends = [min(end, reach) for speedup in speedups for end in (speedup.low, speedup.high)]
    return axis([1, *ends], lambda value: f"{value:g}{formats.TIMES}")


def memory_plot(trend: MemoryTrend) -> Plot | None:
    """Memory by step. Where it grows, the line goes on for as long again as it was watched."""
    if len(trend.samples) < 2:
        return None
    series: dict[str, Sequence[Point]] = {"measured": trend.samples}
    if growth := trend.growth_bytes_per_step:
        (first, _), (last, used) = trend.samples[0], trend.samples[-1]
        series["forecast"] = [(last, used), (2 * last - first, used + growth * (last - first))]
    return _plot(series, formats.size, from_zero=True)


def step_memory_plot(use: MemoryUse) -> Plot | None:
    """One line, in the colour of each moment. A part begins where the one before it ends."""
    if len(use.step) < 2:
        return None
    kinds = [
        {"forward": "forward", "backward": "backward", "update": "optimizer"}.get(each, "other") for each, _ in use.step
    ]
    last = len(kinds) - 1
    series: dict[str, Sequence[Point]] = {
        kind: [(100 * i / last, held if kind in kinds[i : i + 2] else None) for i, (_, held) in enumerate(use.step)]
        for kind in dict.fromkeys(kinds)
    }
    return _plot(series, formats.size, from_zero=True)


def last_gated(report: Report) -> Trial | None:
    """The last fix that was kept, whose losses stand for the patch, or else an opt-in fix."""
    gated = [trial for trial in reversed(report.trials) if trial.gate and trial.gate.losses_after]
    return next((trial for state in ("kept", "optional") for trial in gated if trial.state == state), None)


def loss_plot(gate: GateResult) -> Plot | None:
    curves = {"original": gate.losses_before, "patched": gate.losses_after}
    series = {name: list(enumerate(losses, 1)) for name, losses in curves.items() if len(losses) > 1}
    return _plot(dict(series), lambda value: f"{value:.6g}")


def _plot(series: dict[str, Sequence[Point]], y_label: Callable[[float], str], from_zero: bool = False) -> Plot | None:
    known = [(x, y) for points in series.values() for x, y in points if y is not None and math.isfinite(y)]
    if not known:
        return None
    x_axis = axis_up_to(max(x for points in series.values() for x, _ in points), formats.number, finest=1)
    y_axis = axis([y for _, y in known] + [0] * from_zero, y_label)
    return Plot(x_axis, y_axis, {name: _path(points, x_axis, y_axis) for name, points in series.items()})


def _path(points: Sequence[Point], x_axis: Axis, y_axis: Axis) -> str:
    """A line through the points, broken where a value is missing."""
    thinned = [*points[: -1 : math.ceil(len(points) / MAX_POINTS)], points[-1]]
    corners = [
        f"{x_axis.at(x):g},{100 - y_axis.at(y):.4g}" if y is not None and math.isfinite(y) else "" for x, y in thinned
    ]
    # `h0` draws a point that stands alone as a dot.
    return "".join(f"M{' '.join(run)}h0" for is_known, run in groupby(corners, bool) if is_known)
