"""What some lines cost, in steps or between them, and whether that is worth a finding."""

import math
from collections.abc import Iterable

from advisor.analysis.evidence import Evidence
from advisor.features.shortening import OTHER_ITERATIONS
from advisor.model.ledger import Part

SMALLEST_SHARE = 0.02
SHORTENED = ("step", "beside", "inner")
BETWEEN_STEPS: tuple[Part, ...] = ("evaluation", "saving", "periodic", "between", "other training")

Lines = Iterable[tuple[str, int]]


def step_share(evidence: Evidence, lines: Lines) -> float:
    wanted = set(lines)
    files = {file for file, _ in wanted}
    return min(1.0, sum(evidence.line_share(file, (n for each, n in wanted if each == file)) for file in files))


def share_with_backward(evidence: Evidence, lines: Lines) -> float:
    """`step_share`, and the part of the backward pass that differentiates what the lines compute themselves."""
    wanted = set(lines)
    caused_ms = sum(line.backward_ms or 0 for line in evidence.profile.lines if (line.file, line.line) in wanted)
    return min(1.0, step_share(evidence, wanted) + caused_ms / evidence.step_ms)


def share_between_steps(evidence: Evidence) -> float:
    """The part of an epoch that is not steps. The ledger bounds it, since some epochs may just have slower steps."""
    plan, ledger = evidence.plan, evidence.profile.ledger
    if not (plan.epoch_seconds and plan.steps_per_epoch):
        return 0.0
    left_over = max(0.0, 1 - plan.steps_per_epoch * plan.step_seconds / plan.epoch_seconds)
    rows = [row for row in ledger.rows if row.part in BETWEEN_STEPS] if ledger else []
    if not ledger or any(row.seconds is None or row.bound not in (None, "at most") for row in rows):
        return left_over
    seen = ledger.seconds_of(*BETWEEN_STEPS)
    return min(left_over, seen / (seen + ledger.seconds_of("steps", "data") or 1))


def epoch_share_between_steps(evidence: Evidence, lines: Lines) -> float:
    """The lines' part of validation and the like, times the part of an epoch that is not steps."""
    plan, timed, wanted = evidence.plan, evidence.survey.lines_between_steps, set(lines)
    total = sum(line.own_seconds for line in timed)
    if not (total and plan.epoch_seconds and plan.steps_per_epoch):
        return 0.0
    seconds = sum(line.seconds for line in timed if (line.file, line.line) in wanted)
    # That part may be noise, or work that the survey did not reach. So no line gets more than it can have taken.
    longest = max((loop.length or math.inf for loop in plan.loops.values() if loop.role in SHORTENED), default=1)
    at_most = seconds and seconds * max(1, longest / OTHER_ITERATIONS) / plan.epoch_seconds
    return min(at_most, share_between_steps(evidence) * min(1.0, seconds / total))


def matters(evidence: Evidence, share: float, smallest: float = SMALLEST_SHARE) -> bool:
    """Judged against the step without its worst overhead, so that one large fault does not hide the others."""
    collecting = step_share(
        evidence,
        (
            (source.file, source.site(call).line)
            for source in evidence.project.sources()
            for call in source.calls_to("gc.collect")
        ),
    )
    overhead = collecting + evidence.phase_share("data")
    return share >= smallest * max(0.05, 1 - overhead)
