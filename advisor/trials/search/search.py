"""Spends the budget: selects fixes, confirms them together on new runs, then tries the opt-in fixes."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean

from advisor.engine.outcomes import Candidate
from advisor.features.profile import phases_after
from advisor.launch.run import OutOfTime
from advisor.model.base import weakest
from advisor.model.report import Measurement, OptionalFix, Recommendation, Trial
from advisor.model.scouting import Plan
from advisor.trials.search import costs, race
from advisor.trials.search.attempts import Attempt, Budget
from advisor.trials.search.bench import Bench, edits_of
from advisor.trials.search.selection import Selection
from advisor.trials.timing.pairs import SideFailed, TimedPairs

BRIEF_SECONDS = 4
PREVIEW = "Measuring it takes a GPU, and this machine has none."


class Search:
    def __init__(self, bench: Bench, seconds: float, progress: Callable[[str], None]) -> None:
        self.bench, self.budget, self.progress = bench, Budget(seconds), progress
        self.selection = Selection(bench, self.budget, progress)
        self.attempts: list[Attempt] = []
        self.confirmation: TimedPairs | None = None

    def run(self, candidates: Sequence[Candidate]) -> None:
        ordered = sorted(candidates, key=lambda each: (not each.alternatives[0].steadies_timing, -each.expected_gain))
        self.attempts = [Attempt(candidate, candidate.alternatives[0]) for candidate in ordered]
        self.bench.launcher.deadline = self.budget.deadline
        for attempt in self.attempts:
            if reason := attempt.fix.unmeasurable or (self.bench.probed.job.preview and PREVIEW):
                attempt.ends("not measured", reason)
            elif attempt.fix.effect == "training":
                attempt.opt_in_because = "It changes what is learned."
        triable = [attempt for attempt in self.attempts if attempt.state != "not measured"]
        if self.bench.probed.survey.error:
            for attempt in triable:
                with self.budget.spent_on(attempt):
                    self._try_repair(attempt)
            return
        weighty = sum(bool(a.opt_in_because) and a.candidate.expected_gain > 0.25 for a in triable)
        needed = weighty * (self.bench.claim_pairs + 1) * self.bench.pair_seconds([], [])
        self.selection.reserved = min(0.4 * self.budget.seconds, needed)
        self.selection.try_in_turn([attempt for attempt in triable if not attempt.opt_in_because])
        self._confirm()
        for attempt in (attempt for attempt in triable if attempt.opt_in_because):
            with self.budget.spent_on(attempt):
                self._try_opt_in(attempt)

    @property
    def has_time_to_look_again(self) -> bool:
        """Whether there is a patch, and a few of its steps can be afforded after the trials."""
        seconds = self.bench.to_look_at(self.selection.kept)[1] + 5 * self.bench.probed.plan.step_seconds
        return bool(self.selection.chosen) and seconds < max(BRIEF_SECONDS, self.budget.left)

    def results(self, patched: Plan | None = None) -> tuple[list[Trial], Recommendation | None, list[OptionalFix]]:
        """What has been shown so far. It may be asked for after an interruption."""
        self._drop_unless_confirmed()
        ordered = [*self.selection.chosen, *(attempt for attempt in self.attempts if attempt.state != "kept")]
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
        trials = [attempt.as_trial(self.bench.probed.project) for attempt in ordered]
        return trials, self._recommendation(patched), optional

    def _confirm(self) -> None:
        """If the gain does not hold up, the fixes that free memory get a confirmation of their own."""
        chosen = self.selection.chosen
        freeing = [attempt for attempt in chosen if attempt.fix.frees_memory]
        second_round = max(2, self.bench.claim_pairs - 1) * self.bench.pair_seconds([], self.selection.kept)
        has_fallback = (
            0 < len(freeing) < len(chosen) and 2.5 * second_round < self.budget.left - self.selection.reserved
        )
        self._time_the_patch(self.budget.end - self.selection.reserved - second_round * has_fallback)
        if self._drop_unless_confirmed() and has_fallback:
            for attempt in freeing:
                with self.budget.spent_on(attempt):
                    if self.selection.passes_gate(attempt):
                        attempt.won_on_speed = False
                        attempt.ends("kept", "It frees memory, and is no slower.")
                        self.selection.chosen.append(attempt)
            self._time_the_patch(self.budget.end - self.selection.reserved)
            self._drop_unless_confirmed()

    def _time_the_patch(self, until: float) -> None:
        if not self.selection.chosen:
            return
        self.progress("Confirming the patch on new runs")
        self.confirmation = self.bench.comparison([], self.selection.kept)
        if not any(attempt.won_on_speed for attempt in self.selection.chosen):
            until = min(
                until, time.monotonic() + self.bench.claim_pairs * self.bench.pair_seconds([], self.selection.kept)
            )
        try:
            self.confirmation.run_until_settled(until, only_a_gain=True)
        except SideFailed as failure:
            self._drop(f"The patch could not be confirmed. {failure}")

    def _confirmed(self) -> Measurement | None:
        return self.confirmation.measurement() if self.confirmation and len(self.confirmation.pairs) > 1 else None

    def _drop_unless_confirmed(self) -> bool:
        measured, reason = self._confirmed(), None
        only_frees = all(fix.frees_memory for fix in self.selection.kept)
        if not measured:
            reason = "It looked good, but the check ended before new runs could confirm that."
        elif measured.verdict == "slower" or (measured.verdict != "faster" and not only_frees):
            ratio = measured.before_ms / measured.after_ms
            reason = f"New runs did not confirm a gain for the patch: {ratio:.2f}x in {measured.pairs} pairs."
        else:
            unpaid = costs.unpaid_start(self.bench.probed.plan, measured, self.bench.start_seconds)
            reason = unpaid or costs.too_much_memory(measured.before_memory_bytes, measured)
        if reason:
            self._drop(reason)
        return bool(reason)

    def _drop(self, reason: str) -> None:
        for attempt in self.selection.chosen:
            attempt.ends("inconclusive", reason)
        self.selection.chosen, self.confirmation = [], None

    def _try_opt_in(self, attempt: Attempt) -> None:
        """Measured together with the recommended patch, against the original."""
        if not self.selection.fits_on_top(attempt):
            return
        fixes = [*self.selection.kept, attempt.fix]
        needed = 2 * self.bench.pair_seconds([], fixes) + self.bench.gate_seconds(self.selection.kept, attempt.fix)
        if needed > self.budget.deadline - time.monotonic():
            self.budget.turn_away(attempt, needed)
            return
        self.progress(f"Trying {attempt.rule}, an opt-in fix ({self.budget.left:.0f} s of the budget left)")
        if not self.selection.passes_gate(attempt):
            return
        comparison, confirmed = self.bench.comparison([], fixes), self._confirmed()
        comparison.run_until_settled(self.budget.end, only_a_gain=True)
        if len(comparison.pairs) < 2:
            raise OutOfTime
        measured = attempt.measurement = comparison.measurement()
        gain = fmean(comparison.logs) - (math.log(confirmed.before_ms / confirmed.after_ms) if confirmed else 0)
        frees = attempt.fix.frees_memory and measured.verdict != "slower"
        if frees or (measured.verdict == "faster" and gain > race.WORTHWHILE):
            attempt.ends("optional", attempt.opt_in_because or "")
        else:
            attempt.ends("inconclusive", race.no_gain(gain, measured.pairs))

    def _try_repair(self, attempt: Attempt) -> None:
        """The original crashes, so there is nothing to time: a fix has only to run."""
        if attempt.fix.effect != "training":
            attempt.ends("inconclusive", "It cannot be measured while the script crashes.")
        elif self.selection.passes_gate(attempt):
            attempt.ends("optional", "The script runs with it. It decides how far back gradients flow.")

    def _recommendation(self, patched: Plan | None) -> Recommendation | None:
        measured, chosen, probed = self._confirmed(), self.selection.chosen, self.bench.probed
        if not measured or not measured.speedup:
            return None
        job, units = self.bench.job(self.selection.kept), costs.job_length(probed.plan, measured)
        return Recommendation(
            rules=list(dict.fromkeys(attempt.rule for attempt in chosen)),
            gain="speed" if measured.verdict == "faster" else "memory",
            effect=weakest([attempt.gate.effect for attempt in chosen if attempt.gate]),
            speedup=measured.speedup,
            measurement=measured,
            diff=probed.project.diff(edits_of(self.selection.kept)),
            command=job.command if job.arguments != probed.job.arguments else None,
            phases_after=phases_after(probed.plan, patched, probed.survey, measured) if patched else None,
            job_seconds_before=units * measured.before_ms / 1000 if units else None,
            job_seconds_after=units * measured.after_ms / 1000 + max(0, measured.one_off_seconds) if units else None,
        )
