"""Spends the budget: selects fixes, confirms them together on new runs, then tries the opt-in fixes."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean

from advisor.engine.outcomes import Candidate
from advisor.features.profile import phases_after
from advisor.launch.run import OutOfTime
from advisor.model.report import Measurement, OptionalFix, Recommendation, Trial
from advisor.model.scouting import Plan
from advisor.trials.search import costs, race, sizing
from advisor.trials.search.attempts import Attempt, Budget
from advisor.trials.search.bench import Bench
from advisor.trials.search.recommending import recommendation, trials_and_opt_ins
from advisor.trials.search.saving import Confirmed, SavedSearch
from advisor.trials.search.selection import Selection
from advisor.trials.timing import statistics
from advisor.trials.timing.pairs import SideFailed, TimedPairs

BRIEF_SECONDS = 4
PREVIEW = "Measuring it takes a GPU, and this machine has none."


class Search:
    def __init__(self, bench: Bench, seconds: float | None, progress: Callable[[str], None], spent: float = 0) -> None:
        """Without `seconds` it sizes its own budget, and `spent` is what the check has taken so far."""
        self.bench, self.budget, self.progress = bench, Budget(seconds or 0), progress
        self.sizes_itself, self.spent = seconds is None, spent
        self.selection = Selection(bench, self.budget, progress)
        self.attempts: list[Attempt] = []
        self.confirmation: TimedPairs | None = None
        self.unconfirmed: list[Attempt] = []
        """Those that were kept, until time ran out before new runs could settle their gain."""
        self.earlier: Confirmed | None = None
        self.busy_cores = 0.0
        """What other programs took from the job while the patch was confirmed."""

    def run(self, candidates: Sequence[Candidate], saved: SavedSearch | None = None) -> None:
        ordered = sorted(candidates, key=lambda each: -each.expected_gain)
        self.attempts = [Attempt(candidate, candidate.alternatives[0]) for candidate in ordered]
        for attempt in self.attempts:
            if reason := attempt.fix.unmeasurable or (self.bench.probed.job.preview and PREVIEW):
                attempt.ends("not measured", reason)
            elif attempt.fix.effect == "training":
                attempt.opt_in_because = "It changes what is learned."
        if saved:
            self._go_on_from(saved)
        waiting = sizing.in_order(self.bench, [attempt for attempt in self.attempts if attempt.is_waiting])
        self._plan(waiting, is_resumed=bool(saved))
        if self.bench.probed.survey.error:
            for attempt in waiting:
                with self.budget.spent_on(attempt):
                    self._try_repair(attempt)
            return
        weighty = sum(bool(a.opt_in_because) and a.candidate.expected_gain > 0.25 for a in waiting)
        needed = weighty * (self.bench.claim_pairs + 1) * self.bench.pair_seconds([], [])
        self.selection.reserved = min(0.4 * self.budget.seconds, needed)
        self.selection.try_in_turn([attempt for attempt in waiting if not attempt.opt_in_because])
        self._confirm()
        for attempt in self._opt_ins_to_try():
            with self.budget.spent_on(attempt):
                self._try_opt_in(attempt)
            attempt.offered_with = None if attempt.is_waiting else [fix.title for fix in self.selection.kept]
        self.budget.on_progress()

    def _plan(self, waiting: list[Attempt], is_resumed: bool) -> None:
        """Whoever resumes a check wants its small gains too."""
        if self.sizes_itself:
            worthwhile = [each for each in waiting if is_resumed or sizing.is_worth_trying(self.bench, each)]
            unconfirmed = self.selection.chosen[self.earlier.fixes if self.earlier else 0 :]
            self.budget.seconds = sizing.sized_budget(self.bench, [*unconfirmed[:1], *worthwhile], self.spent)
            self.budget.for_small_gains = math.inf if is_resumed else sizing.SMALL_SCRIPT_SECONDS
        self.bench.launcher.deadline = self.budget.deadline
        if waiting and self.budget.seconds:
            self.progress(sizing.announcement(self.bench, waiting, self.budget.seconds))

    def _go_on_from(self, saved: SavedSearch) -> None:
        self.selection.chosen, self.earlier = saved.restore(self.attempts), saved.confirmed
        for attempt in self.selection.chosen:
            measured = attempt.measurement
            self.bench.keep(attempt.fix, measured.before_ms / measured.after_ms if measured else 1)

    def saved(self) -> SavedSearch:
        chosen, measured = self.selection.chosen, self._confirmed()
        holds = measured and not self._objection()
        confirmed = Confirmed(fixes=len(chosen), measurement=measured) if measured and holds else self.earlier
        return SavedSearch.of(self.attempts, [*chosen, *self.unconfirmed], confirmed)

    @property
    def is_finished(self) -> bool:
        return not self.unconfirmed and not any(attempt.is_waiting for attempt in self.attempts)

    def _opt_ins_to_try(self) -> list[Attempt]:
        """What an opt-in fix was measured with has to be what is recommended."""
        titles = [fix.title for fix in self.selection.kept]
        stale = [each for each in self.attempts if each.opt_in_because and each.offered_with != titles]
        attempts = [each for each in stale if each.state not in ("rejected", "not measured")]
        for attempt in (each for each in attempts if not each.is_waiting):
            attempt.ends("out of budget", "The check ended before it was tried.")
        return attempts

    @property
    def has_time_to_look_again(self) -> bool:
        """Whether there is a patch, and a few of its steps can be afforded after the trials."""
        seconds = self.bench.to_look_at(self.selection.kept)[1] + 5 * self.bench.probed.plan.step_seconds
        return bool(self.selection.chosen) and seconds < max(BRIEF_SECONDS, self.budget.left)

    def results(self, patched: Plan | None = None) -> tuple[list[Trial], Recommendation | None, list[OptionalFix]]:
        """What has been shown so far. It may be asked for after an interruption."""
        self._drop_unless_confirmed()
        if not self.bench.probed.survey.error:
            self._opt_ins_to_try()
        ordered = [*self.selection.chosen, *(attempt for attempt in self.attempts if attempt.state != "kept")]
        probed, measured = self.bench.probed, self._confirmed()
        trials, optional = trials_and_opt_ins(ordered, probed.project)
        patch = recommendation(self.bench, self.selection.chosen, measured)
        if patch and patched:
            phases = phases_after(probed.plan, patched, probed.survey, patch.measurement)
            patch = patch.model_copy(update={"phases_after": phases})
        return trials, patch, optional

    def _confirm(self) -> None:
        """If the gain does not hold up, the fixes that free memory get a confirmation of their own."""
        chosen = self.selection.chosen
        if self.sizes_itself and any(attempt.won_on_speed for attempt in chosen) and not self._confirmed():
            self._grant_overtime()
        freeing = [attempt for attempt in chosen if attempt.fix.frees_memory and not self.earlier]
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
                        self.unconfirmed = []
            self._time_the_patch(self.budget.end - self.selection.reserved)
            self._drop_unless_confirmed()
        self.budget.on_progress()

    def _grant_overtime(self) -> None:
        """Otherwise a check could spend two minutes on a fix, and end one pair short of a verdict."""
        left, planned_end = self.budget.left - self.selection.reserved, self.spent + self.budget.seconds
        if seconds := math.floor(sizing.overtime(self.bench, self.selection.kept, left, planned_end)):
            self.progress(f"Allowing up to {seconds} s more, to confirm the patch")
            self.budget.seconds += seconds
            self.bench.launcher.deadline = self.budget.deadline

    def _time_the_patch(self, until: float) -> None:
        if not self.selection.chosen or self._confirmed():
            return
        self.progress("Confirming the patch on new runs")
        self.confirmation = self.bench.comparison([], self.selection.kept)
        if not any(attempt.won_on_speed for attempt in self.selection.chosen):
            until = min(
                until, time.monotonic() + self.bench.claim_pairs * self.bench.pair_seconds([], self.selection.kept)
            )
        try:
            busy = self.bench.busy_cores()
            self.confirmation.run_until_settled(until, only_a_gain=True)
            self.busy_cores = min(busy, self.bench.busy_cores())
        except SideFailed as failure:
            self._drop(f"The patch could not be confirmed. {failure}")

    def _confirmed(self) -> Measurement | None:
        if self.earlier and self.earlier.fixes == len(self.selection.chosen):
            return self.earlier.measurement
        return self.confirmation.measurement() if self.confirmation and len(self.confirmation.pairs) > 1 else None

    def _drop_unless_confirmed(self) -> bool:
        measured, logs = self._confirmed(), self.confirmation.logs if self.confirmation else []
        if reason := self._objection():
            is_open = not measured or (measured.verdict == "inconclusive" and not statistics.is_hopeless(logs))
            self.unconfirmed += self._drop(reason) * is_open
        return bool(reason)

    def _objection(self) -> str | None:
        measured = self._confirmed()
        only_frees = all(fix.frees_memory for fix in self.selection.kept)
        if not measured:
            return "It looked good, but the check ended before new runs could confirm that."
        if measured.verdict == "slower" or (measured.verdict != "faster" and not only_frees):
            ratio = measured.before_ms / measured.after_ms
            return f"New runs did not confirm a gain for the patch: {ratio:.2f}x in {measured.pairs} pairs."
        unpaid = costs.unpaid_start(self.bench.probed.plan, measured, self.bench.start_seconds)
        return unpaid or costs.too_much_memory(measured.before_memory_bytes, measured)

    def withdraw(self, reason: str) -> None:
        """Recommend nothing."""
        self.earlier = None
        self._drop(reason)

    def _drop(self, reason: str) -> list[Attempt]:
        """What an earlier part of the check has confirmed stays."""
        chosen, staying = self.selection.chosen, self.earlier.fixes if self.earlier else 0
        for attempt in chosen[staying:]:
            attempt.ends("inconclusive", reason)
        self.selection.chosen, self.confirmation = chosen[:staying], None
        return chosen[staying:]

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
