"""Spends the budget: climbs a ladder of fixes, confirms the result on new runs, then tries the opt-in fixes."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import psutil

from advisor.engine.outcomes import Candidate
from advisor.engine.rule import Fix
from advisor.launch.run import OutOfTime, RunFailed
from advisor.model.report import GateResult, Measurement, OptionalFix, Recommendation, Trial, TrialState
from advisor.patching.source import Declined
from advisor.trials import statistics
from advisor.trials.bench import GRACE, Bench, edits_of
from advisor.trials.gate import bundled, weakest
from advisor.trials.timing import Comparison, SideFailed

CONFIRMATION_PAIRS = 4
MOST_RUNG_PAIRS = 6
LONG_START_SECONDS = 10
MOST_CHALLENGE_PAIRS = 3
PREVIEW = "Measuring it takes a GPU, and this machine has none."
WORTHWHILE = math.log(statistics.FLOOR)


@dataclass(eq=False)
class Attempt:
    """One candidate's way through the search."""

    candidate: Candidate
    fix: Fix
    state: TrialState = "out of budget"
    reason: str = "The check ended before it was tried."
    measurement: Measurement | None = None
    gate: GateResult | None = None
    seconds: float = 0
    budget_needed: float | None = None

    def ends(self, state: TrialState, reason: str) -> None:
        self.state, self.reason = state, reason


@dataclass
class Search:
    bench: Bench
    budget: float
    progress: Callable[[str], None]
    attempts: list[Attempt] = field(default_factory=list)
    ladder: list[Attempt] = field(default_factory=list)
    confirmation: Comparison | None = None
    _end: float = 0
    _shortfall: float = 0

    @property
    def kept(self) -> list[Fix]:
        return [attempt.fix for attempt in self.ladder]

    def run(self, candidates: Sequence[Candidate]) -> None:
        ordered = sorted(candidates, key=lambda each: (not each.alternatives[0].steadies_timing, -each.expected_gain))
        self.attempts = [Attempt(candidate, candidate.alternatives[0]) for candidate in ordered]
        self._end = time.monotonic() + self.budget
        self.bench.launcher.deadline = time.monotonic() + GRACE * self.budget
        for attempt in self.attempts:
            if reason := attempt.fix.unmeasurable or (self.bench.probed.job.preview and PREVIEW):
                attempt.ends("not measured", reason)
        triable = [attempt for attempt in self.attempts if attempt.state != "not measured"]
        if self.bench.probed.survey.error:
            for attempt in triable:
                self._guarded(attempt, self._try_repair)
            return
        rungs = [attempt for attempt in triable if attempt.fix.effect != "training"]
        if together := self._worth_bundling(rungs):
            self._guarded(together[0], lambda _: self._try_bundle(together))
            for attempt in together[1:] if together[0].state != "kept" else []:
                attempt.ends(together[0].state, together[0].reason)
                attempt.budget_needed = together[0].budget_needed
            rungs = [attempt for attempt in rungs if attempt not in together]
        for index, attempt in enumerate(rungs):
            self._guarded(attempt, partial(self._try_rung, candidates_left=len(rungs) - index))
        self._try_small_gains_together()
        self._confirm()
        for attempt in triable:
            if attempt.fix.effect == "training" or attempt.state == "optional":
                self._guarded(attempt, self._try_opt_in)

    def _guarded(self, attempt: Attempt, action: Callable[[Attempt], None]) -> None:
        """Whatever happens to a candidate becomes its reason, and the search goes on."""
        started = time.monotonic()
        self.progress(f"Trying {attempt.candidate.rule} ({max(0, self._end - started):.0f} s of the budget left)")
        try:
            action(attempt)
        except Declined as reason:
            attempt.ends("rejected", f"It cannot be combined with the fixes kept: {reason}.")
        except SideFailed as failure:
            blamed = "" if failure.side else "The script without it could not be timed. "
            attempt.ends("rejected" if failure.side else "inconclusive", f"{blamed}{failure}")
        except RunFailed as failure:
            attempt.ends("inconclusive", f"The script without it could not be checked. {str(failure).splitlines()[0]}")
        except OutOfTime:
            self._did_not_fit(attempt, 3 * (time.monotonic() - started))
        finally:
            attempt.seconds += time.monotonic() - started

    def _did_not_fit(self, attempt: Attempt, seconds: float) -> None:
        self._shortfall += seconds
        attempt.budget_needed = 10 * math.ceil((self.budget + self._shortfall) / 10)
        attempt.ends("out of budget", f"Trying it takes about {seconds:.0f} s, which the budget did not leave.")

    def _spare_seconds(self, extra: Sequence[Fix] = ()) -> float:
        """What is left once confirming the ladder and trying the weighty opt-in fixes are paid for."""
        pair = self.bench.pair_seconds([], [*self.kept, *extra])
        pairs = CONFIRMATION_PAIRS if CONFIRMATION_PAIRS * pair < 0.35 * self.budget else CONFIRMATION_PAIRS - 1
        return self._end - time.monotonic() - pairs * pair - self._kept_for_opt_ins()

    def _kept_for_opt_ins(self) -> float:
        weighty = [a for a in self.attempts if a.fix.effect == "training" and a.candidate.expected_gain > 0.25]
        pair = self.bench.pair_seconds([], self.kept)
        return min(0.4 * self.budget, len(weighty) * (CONFIRMATION_PAIRS + 1) * pair)

    def _worth_bundling(self, rungs: list[Attempt]) -> list[Attempt]:
        """With slow steps, the budget may not reach to try the likely fixes one by one."""
        likely: list[Attempt] = []
        for attempt in sorted(rungs, key=lambda each: -each.candidate.expected_gain):
            is_knob = len(attempt.candidate.alternatives) > 1 and attempt.candidate.expected_gain < 0.3
            if (
                attempt.candidate.expected_gain >= 0.02
                and not is_knob
                and attempt.fix.start_seconds < 0.05 * self.budget
            ):
                with contextlib.suppress(Declined):
                    self.bench.job([each.fix for each in (*likely, attempt)])
                    likely += [attempt] * (not _clash(attempt, likely))
        if len(likely) < 2:
            return []
        fix = likely[0].fix
        each = 2 * self.bench.pair_seconds([], [fix], for_claim=False) + self.bench.gate_seconds([], fix) / 2
        return likely if min(len(likely), 3) * each > self._spare_seconds([fix]) else []

    def _try_bundle(self, attempts: list[Attempt]) -> None:
        """Nothing is chosen by timing here, so the confirmation is the only timing needed."""
        whole = Attempt(attempts[0].candidate, bundled([attempt.fix for attempt in attempts]))
        needed = self.bench.gate_seconds([], whole.fix) + 2 * self.bench.pair_seconds([], [whole.fix])
        if time.monotonic() + needed > self._end:
            self._did_not_fit(attempts[0], 2 * needed - self.budget)
        elif not self._passes_gate(whole):
            attempts[0].ends("inconclusive", f"It was tried only together with other fixes. {whole.reason}")
        else:
            for attempt in attempts:
                attempt.gate = whole.gate
                attempt.ends("kept", "Steps are slow, so it was measured only together with the other fixes.")
            self.ladder += attempts

    def _try_rung(self, attempt: Attempt, candidates_left: int) -> None:
        kept = self.kept
        if earlier := _clash(attempt, self.ladder):
            attempt.ends("rejected", f"It does not go with the `{earlier}` fix, which was kept.")
            return
        if self.bench.already_does(kept, attempt.fix):
            attempt.ends("rejected", "A fix that was kept already frees this memory.")
            return
        pair, gate = (
            self.bench.pair_seconds(kept, [*kept, attempt.fix], for_claim=False),
            self.bench.gate_seconds(kept, attempt.fix),
        )
        spare = self._spare_seconds([attempt.fix])
        if spare < pair + gate and (kept or self._end - time.monotonic() < 3 * pair + gate):
            self._did_not_fit(attempt, 2 * pair + gate + max(0, -spare) * (not self._shortfall))
            return
        share = max(spare / candidates_left, spare * min(0.6, attempt.candidate.expected_gain))
        until = time.monotonic() + share - gate
        attempt.fix = self._best_alternative(attempt.candidate.alternatives, until - 1.5 * pair)
        self._judge(attempt, self._race(kept, [*kept, attempt.fix], until, MOST_RUNG_PAIRS, attempt.fix.frees_memory))

    def _race(
        self, before: Sequence[Fix], after: Sequence[Fix], until: float, most: int, may_tie: bool = False
    ) -> Comparison:
        """Take pairs until one side has clearly won."""
        comparison = self.bench.comparison(before, after, for_claim=False)
        self.bench.add_pair(comparison)
        while len(comparison.pairs) < most and not _is_clear(comparison.logs, may_tie):
            if time.monotonic() + fmean(comparison.seconds) > until:
                break
            self.bench.add_pair(comparison)
        return comparison

    def _best_alternative(self, alternatives: Sequence[Fix], until: float) -> Fix:
        """They meet head to head, which is quicker than racing each against a slow original."""
        best, *challengers = alternatives
        for challenger in challengers:
            sides = [*self.kept, best], [*self.kept, challenger]
            if time.monotonic() + self.bench.pair_seconds(*sides, for_claim=False) > until:
                break
            try:
                gain, error = statistics.standing(self._race(*sides, until, MOST_CHALLENGE_PAIRS).logs)
                best = challenger if gain > max(WORTHWHILE, error) else best
            except SideFailed as failure:
                best = best if failure.side else challenger
        return best

    def _judge(self, attempt: Attempt, comparison: Comparison) -> None:
        measured = attempt.measurement = comparison.measurement()
        gain, error = statistics.standing(comparison.logs)
        faster = gain > WORTHWHILE and gain > (1.6 if measured.pairs >= MOST_RUNG_PAIRS else 1.2) * error
        if not faster and not (attempt.fix.frees_memory and gain + 2 * error > 0 and gain > -3 * WORTHWHILE):
            lost = gain + error < WORTHWHILE
            attempt.ends("rejected" if lost else "inconclusive", _no_gain(gain, measured.pairs))
        elif unpaid := self._unpaid_start(measured):
            attempt.ends("rejected", unpaid)
        elif self._passes_gate(attempt):
            if doubt := self._too_much_memory(measured) or self._uncertain_start(measured):
                attempt.ends("optional", doubt)
            else:
                attempt.ends("kept", "It is faster." if faster else "It frees memory, and is no slower.")
                self.ladder.append(attempt)
                self.bench.keep(attempt.fix, math.exp(gain))

    def _passes_gate(self, attempt: Attempt) -> bool:
        attempt.gate = self.bench.check(self.kept, attempt.fix)
        if failed := [check for check in attempt.gate.checks if not check.passed]:
            attempt.ends("rejected", f"The gate refused it. {failed[0].detail}")
        return attempt.gate.passed

    def _unpaid_start(self, measured: Measurement) -> str | None:
        plan = self.bench.probed.plan
        units = plan.epochs if measured.unit == "epoch" else plan.job_steps
        saved = (measured.before_ms - measured.after_ms) / 1000
        if not units or measured.one_off_seconds < max(0.5, 0.2 * self.bench.start_seconds, saved * units):
            return None
        return f"It adds {measured.one_off_seconds:.1f} s at the start, and saves {saved * units:.1f} s over the job."

    def _uncertain_start(self, measured: Measurement) -> str | None:
        plan, saved = self.bench.probed.plan, (measured.before_ms - measured.after_ms) / 1000
        if (
            plan.epochs if measured.unit == "epoch" else plan.job_steps
        ) or measured.one_off_seconds < LONG_START_SECONDS:
            return None
        units = f"{measured.one_off_seconds / max(saved, 1e-9):,.0f} {measured.unit}s"
        return f"It adds {measured.one_off_seconds:.0f} s at the start and pays after {units}. The job's length is unknown."

    def _too_much_memory(self, measured: Measurement, first: Measurement | None = None) -> str | None:
        first = first or next((attempt.measurement for attempt in self.ladder if attempt.measurement), measured)
        added = measured.after_memory_bytes - first.before_memory_bytes
        if added <= max(10**9, 0.05 * psutil.virtual_memory().total):
            return None
        return f"It needs {added / 10**9:.1f} GB more memory."

    def _try_small_gains_together(self) -> None:
        """Gains too small to show alone may show as one rung."""
        leaning = [a for a in self.attempts if a.state == "inconclusive" and a.measurement and not a.fix.replaces]
        leaning = [a for a in leaning if a.measurement and a.measurement.after_ms < a.measurement.before_ms]
        kept, fixes = self.kept, [attempt.fix for attempt in leaning]
        if not leaning or any(a.candidate.rule in fix.replaces for a in leaning for fix in kept):
            return
        with contextlib.suppress(Declined, SideFailed, OutOfTime):
            gates = sum(self.bench.gate_seconds(kept, fix) for fix in fixes)
            pairs = int(
                (self._spare_seconds(fixes) - gates) / self.bench.pair_seconds(kept, [*kept, *fixes], for_claim=False)
            )
            if pairs < 2:
                return
            self.progress(f"Trying {', '.join(attempt.candidate.rule for attempt in leaning)} once more")
            comparison = self._race(kept, [*kept, *fixes], self._end, min(pairs, MOST_RUNG_PAIRS))
            gain, error = statistics.standing(comparison.logs)
            measured = comparison.measurement()
            if gain < max(WORTHWHILE, 1.6 * error) or self._unpaid_start(measured) or self._too_much_memory(measured):
                return
            for attempt in leaning:
                if self._passes_gate(attempt):
                    attempt.ends("kept", f"Its gain showed in further runs, with {len(leaning) - 1} other small fixes.")
                    self.ladder.append(attempt)

    def _confirm(self) -> None:
        if not self.ladder:
            return
        self.progress("Confirming the patch on new runs")
        self.confirmation = self.bench.comparison([], self.kept)
        until = self._end - self._kept_for_opt_ins()
        with contextlib.suppress(SideFailed):
            if all(attempt.fix.frees_memory and attempt.reason != "It is faster." for attempt in self.ladder):
                until = min(until, time.monotonic() + CONFIRMATION_PAIRS * self.bench.pair_seconds([], self.kept))
            self.confirmation.run_until_settled(until)

    def _try_opt_in(self, attempt: Attempt) -> None:
        """Measured together with the recommended patch, against the original."""
        if not self.recommendation():
            self._abandon_ladder()
        reason = attempt.reason if attempt.state == "optional" else "It changes what is learned."
        fixes = [*self.kept, attempt.fix]
        needed = 2 * self.bench.pair_seconds([], fixes) + self.bench.gate_seconds(self.kept, attempt.fix)
        if time.monotonic() + needed > self._end:
            self._did_not_fit(attempt, needed)
            return
        if not self._passes_gate(attempt):
            return
        comparison = self.bench.comparison([], fixes)
        comparison.run_until_settled(self._end)
        if not comparison.pairs:
            raise OutOfTime
        attempt.measurement = comparison.measurement()
        recommended = self.recommendation()
        gain = fmean(comparison.logs) - math.log(recommended.speedup.estimate if recommended else 1)
        frees = attempt.fix.frees_memory and attempt.measurement.verdict != "slower"
        if frees or (attempt.measurement.verdict == "faster" and gain > WORTHWHILE):
            attempt.ends("optional", reason)
        else:
            attempt.ends("inconclusive", _no_gain(gain, len(comparison.pairs)))

    def _try_repair(self, attempt: Attempt) -> None:
        """The original crashes, so there is nothing to time: a fix has only to run."""
        if attempt.fix.effect != "training":
            attempt.ends("inconclusive", "It cannot be measured while the script crashes.")
        elif self._passes_gate(attempt):
            attempt.ends("optional", "The script runs with it. It decides how far back gradients flow.")

    def _abandon_ladder(self) -> None:
        pairs = len(self.confirmation.pairs) if self.confirmation else 0
        for attempt in self.ladder:
            attempt.ends("inconclusive", f"It looked faster, but {pairs} new pairs of runs did not confirm a gain.")
        self.ladder, self.confirmation = [], None

    def recommendation(self) -> Recommendation | None:
        if not self.confirmation or len(self.confirmation.pairs) < 2:
            return None
        measured, plan = self.confirmation.measurement(), self.bench.probed.plan
        frees = any(fix.frees_memory for fix in self.kept) and measured.verdict != "slower"
        if self._unpaid_start(measured) or self._too_much_memory(measured, measured):
            return None
        if not measured.speedup or not (measured.verdict == "faster" or frees):
            return None
        job, units = self.bench.job(self.kept), plan.epochs if measured.unit == "epoch" else plan.job_steps
        return Recommendation(
            rules=list(dict.fromkeys(attempt.candidate.rule for attempt in self.ladder)),
            gain="speed" if measured.verdict == "faster" else "memory",
            effect=weakest([attempt.gate.effect for attempt in self.ladder if attempt.gate]),
            speedup=measured.speedup,
            measurement=measured,
            diff=self.bench.probed.project.diff(edits_of(self.kept)),
            command=job.command if job.arguments != self.bench.probed.job.arguments else None,
            job_seconds_before=units * measured.before_ms / 1000 if units else None,
            job_seconds_after=units * measured.after_ms / 1000 + max(0, measured.one_off_seconds) if units else None,
        )

    def results(self) -> tuple[list[Trial], Recommendation | None, list[OptionalFix]]:
        """What has been shown so far. It may be asked for after an interruption."""
        recommended = self.recommendation()
        if not recommended:
            self._abandon_ladder()
        ordered = [*self.ladder, *(attempt for attempt in self.attempts if attempt.state != "kept")]
        optional = [
            OptionalFix(
                rule=attempt.candidate.rule,
                trial=index,
                reason=attempt.reason,
                speedup=attempt.measurement.speedup if attempt.measurement else None,
                measurement=attempt.measurement,
            )
            for index, attempt in enumerate(ordered)
            if attempt.state == "optional"
        ]
        return [self._trial(attempt) for attempt in ordered], recommended, optional

    def _trial(self, attempt: Attempt) -> Trial:
        return Trial(
            rule=attempt.candidate.rule,
            finding=attempt.candidate.finding,
            title=attempt.fix.title,
            effect=attempt.gate.effect if attempt.gate else attempt.fix.effect,
            state=attempt.state,
            reason=attempt.reason,
            caveat=attempt.fix.caveat,
            diff=self.bench.probed.project.diff(attempt.fix.edits),
            edits=attempt.fix.edits,
            options=attempt.fix.options,
            measurement=attempt.measurement,
            gate=attempt.gate,
            seconds=attempt.seconds,
            budget_needed=attempt.budget_needed,
        )


def _clash(attempt: Attempt, others: list[Attempt]) -> str | None:
    rule, replaces = attempt.candidate.rule, attempt.fix.replaces
    return next((o.candidate.rule for o in others if rule in o.fix.replaces or o.candidate.rule in replaces), None)


def _is_clear(logs: Sequence[float], may_tie: bool) -> bool:
    gain, error = statistics.standing(logs)
    if gain + 3 * error < 0 or gain > 8 * error:
        return True
    harmless = may_tie and gain > -WORTHWHILE
    return len(logs) >= 2 and (harmless or gain > WORTHWHILE + 2.5 * error or gain + error < WORTHWHILE)


def _no_gain(gain: float, pairs: int) -> str:
    return f"No gain was shown: {math.exp(gain):.2f}x in {pairs} {'pair' if pairs == 1 else 'pairs'} of runs."
