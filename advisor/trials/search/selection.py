"""Tries each fix on top of those that were kept."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from advisor.engine.definition import Fix
from advisor.engine.outcomes import RuleFailed
from advisor.launch.run import OutOfTime, RunFailed
from advisor.model.report import Measurement
from advisor.patching.source import Declined
from advisor.trials.gate import WHOLE_JOB
from advisor.trials.search import bundles, costs, race, sizing
from advisor.trials.search.attempts import Attempt, Budget
from advisor.trials.search.bench import Bench
from advisor.trials.timing.pairs import SideFailed, TimedPairs

PROMISING_GAIN = 0.3


@dataclass
class Selection:
    bench: Bench
    budget: Budget
    progress: Callable[[str], None]
    reserved: float = 0
    """Seconds that are kept for the opt-in fixes."""
    chosen: list[Attempt] = field(default_factory=list)

    @property
    def kept(self) -> list[Fix]:
        return [attempt.fix for attempt in self.chosen]

    def try_in_turn(self, attempts: list[Attempt]) -> None:
        if together := self._worth_bundling(attempts):
            self.progress(f"Trying {', '.join(attempt.rule for attempt in together)} together")
            with contextlib.suppress(OutOfTime, RunFailed, RuleFailed):
                self._try_bundle(together)
        waiting = [attempt for attempt in attempts if attempt not in self.chosen]
        for index, attempt in enumerate(waiting):
            with self.budget.spent_on(attempt):
                if self.fits_on_top(attempt):
                    with self._sparing_the_confirmation(attempt):
                        self._try_on_top(attempt, candidates_left=len(waiting) - index)
        with contextlib.suppress(Declined, SideFailed, OutOfTime, RunFailed):
            self._try_small_gains_together(attempts)

    def passes_gate(self, attempt: Attempt) -> bool:
        """A fix that agrees in a job whose end the gate cannot reach becomes opt-in, and passes as such."""
        try:
            attempt.gate = self.bench.check(self.kept, attempt.fix)
        except RuleFailed as failure:
            attempt.fails(failure)
            return False
        failed = [check for check in attempt.gate.checks if not check.passed]
        if [check.name for check in failed] == [WHOLE_JOB] and attempt.fix.effect != "training":
            is_opted_for, attempt.opt_in_because = (
                bool(attempt.opt_in_because),
                f"It agrees as far as the gate could go. {failed[0].detail}",
            )
            attempt.ends("inconclusive", attempt.opt_in_because)
            return is_opted_for
        if failed and attempt.gate.verdict == "unproved":
            attempt.ends("inconclusive", f"The gate could not prove it. {failed[0].detail}")
        elif failed:
            attempt.ends("rejected", f"The gate refused it. {failed[0].detail}")
        return attempt.gate.passed

    def fits_on_top(self, attempt: Attempt) -> bool:
        if earlier := attempt.clash_with(self.chosen):
            attempt.ends("rejected", f"It does not go with the `{earlier}` fix, which was kept.")
        elif self.bench.job([*self.kept, attempt.fix]) == self.bench.job(self.kept):
            attempt.ends("rejected", "The fixes that were kept already make this change.")
        elif attempt.fix.effect != "training" and self.bench.already_does(self.kept, attempt.fix):
            attempt.ends("rejected", "A fix that was kept already frees this memory.")
        else:
            return True
        return False

    def _spare_seconds(self, extra: list[Fix]) -> float:
        """What is left once the confirmation and the opt-in fixes are paid for."""
        pair = self.bench.pair_seconds([], [*self.kept, *extra])
        unraced = any(not attempt.measurement for attempt in self.chosen)
        fewest = self.bench.claim_pairs
        pairs = max(2, fewest + fewest // 2 * unraced - (fewest * pair > 0.5 * self.budget.seconds))
        return self.budget.left - pairs * pair - self.reserved

    @contextlib.contextmanager
    def _sparing_the_confirmation(self, attempt: Attempt) -> Iterator[None]:
        """A trial that takes far longer than planned is given up, or the fixes kept so far would go unconfirmed."""
        if self.chosen:
            pair = self.bench.pair_seconds([], [*self.kept, attempt.fix])
            self.bench.launcher.deadline = self.budget.deadline - max(2, self.bench.claim_pairs - 1) * pair
        try:
            yield
        finally:
            self.bench.launcher.deadline = self.budget.deadline

    def _try_on_top(self, attempt: Attempt, candidates_left: int) -> None:
        kept, spare = self.kept, self._spare_seconds([attempt.fix])
        pair = self.bench.pair_seconds(kept, [*kept, attempt.fix], for_claim=False)
        gate = self.bench.gate_seconds(kept, attempt.fix)
        once = gate + attempt.fix.compile_seconds
        if self.budget.is_choosy and not sizing.is_worth_trying(self.bench, attempt):
            attempt.ends("out of budget", "It is expected to save the job less time than its proof would take.")
            return
        if spare < pair + once and (kept or self.budget.left < 3 * pair + once):
            self.budget.turn_away(attempt, 2 * pair + once + max(0, -spare) * (not kept))
            return
        self.progress(f"Trying {attempt.rule} ({self.budget.left:.0f} s of the budget left)")
        until = time.monotonic() - gate + spare * max(1 / candidates_left, min(0.6, attempt.candidate.expected_gain))
        attempt.fix = race.best_of(self.bench, kept, attempt.candidate.alternatives, until - 1.5 * pair)
        may_tie, is_promising = attempt.fix.frees_memory, sizing.likely_gain(attempt) > PROMISING_GAIN
        fixes = [*kept, attempt.fix]
        self._judge(attempt, race.race(self.bench, kept, fixes, until, may_tie=may_tie, is_promising=is_promising))

    def _judge(self, attempt: Attempt, comparison: TimedPairs) -> None:
        logs, plan = comparison.logs, self.bench.probed.plan
        measured = attempt.measurement = comparison.measurement()
        attempt.won_on_speed = race.has_won(logs)
        if not attempt.won_on_speed and not (attempt.fix.frees_memory and race.is_no_slower(logs)):
            attempt.ends("rejected" if race.has_lost(logs) else "inconclusive", race.no_gain(fmean(logs), len(logs)))
        elif unpaid := costs.unpaid_start(plan, measured, self.bench.start_seconds):
            attempt.ends("rejected", unpaid)
        elif doubt := self._too_much_memory(measured) or costs.uncertain_start(plan, measured):
            attempt.opt_in_because = doubt
        elif self.passes_gate(attempt):
            self._keep(attempt, "It won its trial." if attempt.won_on_speed else "It frees memory, and is no slower.")
            self.bench.keep(attempt.fix, math.exp(fmean(logs)))

    def _keep(self, attempt: Attempt, reason: str) -> None:
        attempt.ends("kept", reason)
        self.chosen.append(attempt)

    def _too_much_memory(self, measured: Measurement) -> str | None:
        limit = self.bench.probed.limit_bytes
        if limit and (measured.after_gpu_memory_bytes or measured.after_memory_bytes) > limit:
            return "It takes the job over its memory limit."
        first = next((attempt.measurement for attempt in self.chosen if attempt.measurement), measured)
        return costs.too_much_memory(first.before_memory_bytes, measured)

    def _try_small_gains_together(self, attempts: list[Attempt]) -> None:
        """Gains too small to show alone may show together."""
        promising: list[Attempt] = []
        for attempt in attempts:
            measured, fits = attempt.measurement, not attempt.clash_with([*self.chosen, *promising])
            if (
                attempt.state == "inconclusive"
                and not attempt.gate
                and measured
                and measured.after_ms < measured.before_ms
                and fits
            ):
                promising.append(attempt)
        kept, fixes = self.kept, [attempt.fix for attempt in promising]
        if not promising:
            return
        spare = self._spare_seconds(fixes) - sum(self.bench.gate_seconds(kept, fix) for fix in fixes)
        if spare < 2 * self.bench.pair_seconds(kept, [*kept, *fixes], for_claim=False):
            return
        self.progress(f"Trying {', '.join(attempt.rule for attempt in promising)} once more")
        comparison = race.race(self.bench, kept, [*kept, *fixes], time.monotonic() + spare)
        measured = comparison.measurement()
        unpaid = costs.unpaid_start(self.bench.probed.plan, measured, self.bench.start_seconds)
        if race.has_won(comparison.logs) and not unpaid and not self._too_much_memory(measured):
            for attempt in promising:
                if self.passes_gate(attempt):
                    attempt.won_on_speed = True
                    self._keep(
                        attempt, "Its gain showed in further runs" + ", with other small fixes" * (len(fixes) > 1) + "."
                    )

    def _worth_bundling(self, attempts: list[Attempt]) -> list[Attempt]:
        """With slow steps or slow starts, the budget may not reach to try the likely fixes one by one."""
        likely = bundles.likely(attempts, self.chosen, self.bench, self.budget)
        if len(likely) < 2:
            return []
        fix = likely[0].fix
        gates, pair = self.bench.gate_seconds([], fix), self.bench.pair_seconds([], [fix], for_claim=False)
        trials = len(likely) if self.bench.on_gpu else min(len(likely), 3)  # on a CPU each fix makes the next cheaper
        too_slow = trials * (2 * pair + gates / 2) > self._spare_seconds([fix])
        return likely if too_slow and gates + 2 * self.bench.pair_seconds([], [fix]) < self.budget.left else []

    def _try_bundle(self, attempts: list[Attempt]) -> None:
        """Nothing is chosen by timing here, so the confirmation is the only timing needed."""
        for group in bundles.gated_together(attempts):
            fix = bundles.as_one_fix([attempt.fix for attempt in group])
            confirming = max(2, self.bench.claim_pairs - 1) * self.bench.pair_seconds([], [*self.kept, fix])
            if self.chosen and 2 * self.bench.gate_seconds(self.kept, fix) + confirming > self.budget.left:
                return  # with its controls it could leave no time to confirm what has passed
            result = self.bench.check(self.kept, fix)
            if len(group) > 1:
                result = result.model_copy(update={"shared_by": [attempt.rule for attempt in group]})
            for attempt in group if result.passed else []:
                attempt.gate, attempt.won_on_speed = result, not attempt.fix.frees_memory
                self._keep(attempt, "The budget was short, so it was measured only together with the other fixes.")
            self.budget.on_progress()
