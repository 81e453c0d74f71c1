"""Time by line, on the scale of the steps that were not traced."""

from statistics import fmean
from typing import NamedTuple

from advisor.features.module_times import divide
from advisor.model.profile import LineTime
from advisor.model.recording import Breakdown, Survey, TimedLine
from advisor.model.scouting import Plan

MOST_LINES = 40
OTHER = "other"


class LineShare(NamedTuple):
    """Of a step."""

    own: float
    whole: float
    """With the user's functions that the line calls."""
    in_backward: float
    """The part of `own` in which a backward pass ran."""


def line_shares(plan: Plan, lines: list[TimedLine]) -> dict[tuple[str, int], LineShare]:
    """Tracing slows Python and not torch, so the lines of each phase share what that phase took without it."""
    own = [_parts(line.own_seconds, line.own_by_phase) for line in lines]
    traced = {phase: sum(parts.get(phase, 0) for parts in own) for phase in (*plan.steady[0].phases, OTHER)}
    if not any(traced.values()):
        return {}
    rate = {phase: share / (traced[phase] or 1) for phase, share in _phase_shares(plan, traced).items()}
    return {
        (line.file, line.line): LineShare(
            own=sum(rate[phase] * seconds for phase, seconds in parts.items()),
            whole=sum(rate[phase] * seconds for phase, seconds in _parts(line.seconds, line.by_phase).items()),
            in_backward=rate["backward"] * parts.get("backward", 0),
        )
        for line, parts in zip(lines, own, strict=True)
    }


def line_times(plan: Plan, survey: Survey, breakdown: Breakdown, texts: dict[str, list[str]]) -> list[LineTime]:
    """The dearest lines. The backward pass goes to the lines whose work it differentiates, as far as they are known."""
    shares, step_ms = line_shares(plan, survey.lines), 1000 * plan.step_seconds
    backward_ms = step_ms * sum(share.in_backward for share in shares.values())
    by_place = divide(backward_ms, breakdown.backward_by_line)
    caused = {(file, line): by_place.get(f"{file}:{line}", 0.0) for file, line in shares}
    moved = sum(caused.values()) / (backward_ms or 1)

    def time_of(line: TimedLine) -> LineTime:
        share, caused_ms = shares[line.file, line.line], caused[line.file, line.line]
        ms = step_ms * max(0.0, share.own - moved * share.in_backward) + caused_ms
        return LineTime(
            file=line.file,
            line=line.line,
            code="".join(texts.get(line.file, [])[line.line - 1 : line.line]).strip()[:200],
            hits=line.hits / survey.timed_steps,
            ms=ms,
            share=ms / step_ms,
            backward_ms=caused_ms if by_place else None,
        )

    timed = survey.lines if shares and survey.timed_steps else []
    return sorted(map(time_of, timed), key=lambda line: -line.ms)[:MOST_LINES]


def _parts(seconds: float, by_phase: dict[str, float]) -> dict[str, float]:
    return by_phase | {OTHER: max(0.0, seconds - sum(by_phase.values()))}


def _phase_shares(plan: Plan, traced: dict[str, float]) -> dict[str, float]:
    """The share of a step that goes to each phase's lines."""
    real = {
        phase: fmean(step.phases[phase] for step in plan.steady) / plan.step_seconds for phase in plan.steady[0].phases
    }
    shares = {phase: real[phase] if traced[phase] else 0.0 for phase in ("forward", "backward", "update")}
    left, total = max(0.0, 1 - sum(shares.values())), sum(traced.values())
    # The rest is never stretched: work that comes too seldom for the traced steps must not be laid on other lines.
    rate = min(1 / total, left / (traced["data"] + traced[OTHER] or 1))
    other = rate * traced[OTHER]
    # Workers get ahead of a traced step, and so hide a wait.
    return shares | {OTHER: other, "data": max(rate * traced["data"], min(real["data"], left - other))}
