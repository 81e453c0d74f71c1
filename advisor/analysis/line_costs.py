"""What some lines cost, in steps or between them, and whether that is worth a finding."""

import math
from collections.abc import Iterable

from advisor.analysis.evidence import Evidence
from advisor.features.shortening import OTHER_ITERATIONS

SMALLEST_SHARE = 0.02
SHORTENED = ("step", "beside", "inner")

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


def epoch_share_between_steps(evidence: Evidence, lines: Lines) -> float:
    """The lines' part of validation and the like, times the part of an epoch that is not steps."""
    plan, timed, wanted = evidence.plan, evidence.survey.lines_between_steps, set(lines)
    total = sum(line.own_seconds for line in timed)
    if not (total and plan.epoch_seconds and plan.steps_per_epoch):
        return 0.0
    between = max(0.0, 1 - plan.steps_per_epoch * plan.step_seconds / plan.epoch_seconds)
    seconds = sum(line.seconds for line in timed if (line.file, line.line) in wanted)
    # That part may be noise, or work that the survey did not reach. So no line gets more than it can have taken.
    longest = max((loop.length or math.inf for loop in plan.loops.values() if loop.role in SHORTENED), default=1)
    at_most = seconds and seconds * max(1, longest / OTHER_ITERATIONS) / plan.epoch_seconds
    return min(at_most, between * min(1.0, seconds / total))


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
