"""The trials of a check: for speed, or first of all for fitting into memory."""

import contextlib
import time
from dataclasses import dataclass, field, replace
from typing import Any

from advisor.analysis.evidence import Evidence
from advisor.commands.invocation import Invocation
from advisor.commands.unfinished import Unfinished
from advisor.engine.definition import Fix
from advisor.engine.outcomes import Diagnosis
from advisor.features.memory import has_stopped_growing
from advisor.gather.probing import Prober
from advisor.gather.shrinking import forecast_from
from advisor.gather.weighing import under_limit, weigh
from advisor.launch.run import RunFailed
from advisor.model.memory import Fit, Forecast
from advisor.model.report import Finding, OptionalFix, Recommendation, Trial
from advisor.model.weighing import Weighing
from advisor.trials.fitting.fitting import Fitting
from advisor.trials.search.attempts import Attempt, Budget
from advisor.trials.search.bench import Bench
from advisor.trials.search.search import Search

NOTABLY_BUSY_CORES = 0.4
FITTING_SECONDS, FEWEST_FITTING_SECONDS = 480, 120
"""What is left of the first for the trials, where no budget is given."""


@dataclass
class Tried:
    trials: list[Trial]
    recommended: Recommendation | None
    optional: list[OptionalFix]
    kept: list[Fix]
    attempts: list[Attempt]
    interrupted: bool
    is_finished: bool = True
    has_freed_the_leak: bool = False
    fit: Fit | None = None
    notes: list[str] = field(default_factory=list)

    def without_stale_advice(self, findings: list[Finding]) -> list[Finding]:
        if not self.has_freed_the_leak:
            return findings
        cured = {"advice": None, "is_cured": True}
        return [each.model_copy(update=cured) if each.rule == "memory-growth" else each for each in findings]


def try_fixes(
    prober: Prober, evidence: Evidence, diagnosis: Diagnosis, unfinished: Unfinished, asked: Invocation
) -> Tried:
    budget = asked.settings.budget if "budget" in asked.settings.model_fields_set else None
    bench, spent = Bench(prober.launcher, evidence.live), time.monotonic() - asked.started
    if evidence.live.overweight:
        seconds = max(FEWEST_FITTING_SECONDS, FITTING_SECONDS - spent) if budget is None else budget
        return _make_it_fit(prober, Fitting(bench, evidence, Budget(seconds)), diagnosis)
    return _speed_it_up(prober, Search(bench, budget, asked.progress, spent), diagnosis, unfinished)


def _speed_it_up(prober: Prober, search: Search, diagnosis: Diagnosis, unfinished: Unfinished) -> Tried:
    search.budget.on_progress = lambda: unfinished.save_search(search.saved())
    patched_plan, proof, interrupted, probed = None, None, False, search.bench.probed
    try:
        search.run(diagnosis.candidates, unfinished.search)
        proof = _hold_to_the_limit(search)
        if search.has_time_to_look_again:
            patched_plan = prober.scout_again(search.bench.to_look_at(search.selection.kept)[0])
    except KeyboardInterrupt:
        interrupted = True
        if probed.limit_bytes and not proof:
            search.withdraw("The check ended before the patch was run under the memory limit.")
    results = search.results(patched_plan)
    unfinished.save_search(search.saved())
    tried = Tried(*results, search.selection.kept, search.attempts, interrupted, search.is_finished)
    if patched_plan and tried.recommended and any(fix.frees_memory for fix in tried.kept):
        tried.has_freed_the_leak = has_stopped_growing(probed.plan, patched_plan)
    if tried.recommended and search.busy_cores >= NOTABLY_BUSY_CORES:
        tried.notes.append(
            f"Other programs took about {search.busy_cores:.1f} of the job's cores while the patch was timed. "
            "Its gain holds under that load, and may differ on an idle machine."
        )
    if probed.limit_bytes and probed.weighing:
        after = proof.peak_bytes if proof else None
        gaps = _gaps(proof or probed.weighing, diagnosis, tried.kept)
        tried.fit = _fit(
            prober, probed.weighing, probed.limit_bytes, outcome="fitted already", after_bytes=after, gaps=gaps
        )
    return tried


def _hold_to_the_limit(search: Search) -> Weighing | None:
    """A patch for speed may need more memory than the original."""
    bench, probed = search.bench, search.bench.probed
    if not (probed.limit_bytes and probed.weighing and search.selection.kept):
        return None
    search.progress("Running the patch under the memory limit")
    bench.launcher.deadline, job = None, bench.job(search.selection.kept)
    try:
        return under_limit(bench.launcher, job, probed.plan, probed.weighing.device, probed.limit_bytes)
    except RunFailed as failure:
        search.withdraw(f"The patch did not stay under the memory limit. {str(failure).splitlines()[0]}")
        return None


def _make_it_fit(prober: Prober, fitting: Fitting, diagnosis: Diagnosis) -> Tried:
    overweight, interrupted = fitting.evidence.overweight, False
    forecast = prober.shortage.forecast if prober.shortage else None
    try:
        fitting.run(diagnosis.candidates)
        if not (fitting.proof or prober.shortage):
            forecast = _smaller_batches(prober, overweight.limit_bytes)
    except KeyboardInterrupt:
        interrupted = True
    tried = Tried(*fitting.results(), fitting.kept * bool(fitting.measurement), fitting.attempts, interrupted)
    nearest, least = fitting.nearest or ([], None)
    tried.fit = _fit(
        prober,
        overweight.weighing,
        overweight.limit_bytes,
        outcome="fits with the patch" if fitting.proof else "does not fit",
        after_bytes=fitting.proof.peak_bytes if fitting.proof else least,
        nearest=nearest,
        forecast=forecast,
        gaps=_gaps(fitting.proof, diagnosis, fitting.kept) if fitting.proof else [],
    )
    return tried


def _smaller_batches(prober: Prober, limit_bytes: int) -> Forecast | None:
    prober.progress("Measuring smaller batches")
    prober.launcher.deadline = None
    with contextlib.suppress(RunFailed):
        halved = weigh(prober.launcher, replace(prober.job, batch_divisor=2), None)
        return forecast_from(prober.launcher, prober.job, 2, halved, limit_bytes)
    return None


def _fit(prober: Prober, weighing: Weighing, limit_bytes: int, **outcome: Any) -> Fit:
    shortage = prober.shortage
    return Fit(
        device=weighing.device,
        limit_bytes=limit_bytes,
        is_given=limit_bytes == prober.limit_bytes,
        before_bytes=None if shortage else weighing.peak_bytes,
        died_of=shortage.died_of if shortage else None,
        compared_at_batch_size=shortage.batch_sizes[1] if shortage and shortage.batch_sizes else None,
        compared_in_evaluation_parts=prober.job.evaluation_divisor if prober.job.evaluation_divisor > 1 else None,
        **outcome,
    )


def _gaps(run: Weighing, diagnosis: Diagnosis, kept: list[Fix]) -> list[str]:
    grows = any(each.rule == "memory-growth" for each in diagnosis.findings)
    gaps = {
        "Time ran out before the end of the script, so a later part may need more.": run.ended != "completed",
        "Batches vary in size, and not all could be looked at, so a larger one may come.": run.batches == "vary",
        "Memory grows from step to step, and most steps were skipped, so the real job may need more.": grows
        and not any(fix.frees_memory for fix in kept),
    }
    return [gap for gap, holds in gaps.items() if holds]
