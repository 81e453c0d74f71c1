"""What a search hands to the report: its trials in order, the opt-in fixes, and the patch that it recommends."""

from collections.abc import Sequence

from advisor.model.base import weakest
from advisor.model.report import Measurement, OptionalFix, Recommendation, Trial
from advisor.patching.project import Project
from advisor.trials.search import costs
from advisor.trials.search.attempts import Attempt
from advisor.trials.search.bench import Bench, edits_of


def trials_and_opt_ins(ordered: Sequence[Attempt], project: Project) -> tuple[list[Trial], list[OptionalFix]]:
    optional = [
        OptionalFix(
            rule=attempt.rule,
            trial=index,
            reason=attempt.reason,
            speedup=attempt.measurement.speedup if attempt.measurement else None,
            measurement=attempt.measurement,
        )
        for index, attempt in enumerate(ordered)
        if attempt.state == "optional"
    ]
    return [attempt.as_trial(project) for attempt in ordered], optional


def recommendation(
    bench: Bench, chosen: Sequence[Attempt], measured: Measurement | None, *, is_for_memory: bool = False
) -> Recommendation | None:
    if not (measured and measured.speedup):
        return None
    fixes, probed = [attempt.fix for attempt in chosen], bench.probed
    job = bench.job(fixes)
    units = None if job.is_shrunk else costs.job_length(probed.plan, measured)
    return Recommendation(
        rules=list(dict.fromkeys(attempt.rule for attempt in chosen)),
        gain="speed" if measured.verdict == "faster" and not is_for_memory else "memory",
        effect=weakest([attempt.gate.effect for attempt in chosen if attempt.gate]),
        speedup=measured.speedup,
        measurement=measured,
        diff=probed.project.diff(edits_of(fixes)),
        command=job.command if job.arguments != probed.job.arguments else None,
        job_seconds_before=units * measured.before_ms / 1000 if units else None,
        job_seconds_after=units * measured.after_ms / 1000 + max(0, measured.one_off_seconds) if units else None,
    )
