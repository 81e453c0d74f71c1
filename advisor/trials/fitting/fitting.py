"""Runs sets of fixes under the limit until one fits, gates each of its fixes, and times the patch."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from advisor.analysis.evidence import Evidence
from advisor.analysis.memory import in_words
from advisor.engine.definition import Fix
from advisor.engine.outcomes import Candidate
from advisor.gather.weighing import under_limit, weigh
from advisor.launch.run import OutOfMemory, OutOfTime, RunFailed
from advisor.model.report import Measurement, OptionalFix, Recommendation, Trial
from advisor.model.weighing import Weighing
from advisor.trials.fitting.choosing import Choice, Chooser, with_reliefs
from advisor.trials.search.attempts import Attempt, Budget
from advisor.trials.search.bench import Bench
from advisor.trials.search.recommending import recommendation, trials_and_opt_ins
from advisor.trials.search.selection import Selection
from advisor.trials.timing.pairs import SideFailed

MOST_TRIES = 8
TIMING_SECONDS = 15
FOR_SPEED = "Fitting into memory came first. Apply the patch and check again, and fixes for speed are tried."


@dataclass
class Fitting:
    bench: Bench
    evidence: Evidence
    budget: Budget
    attempts: list[Attempt] = field(default_factory=list)
    chosen: list[Attempt] = field(default_factory=list)
    proof: Weighing | None = None
    """The run of the chosen fixes under the limit."""
    nearest: tuple[list[str], int] | None = None
    measurement: Measurement | None = None

    @property
    def kept(self) -> list[Fix]:
        return [attempt.fix for attempt in self.chosen]

    def run(self, candidates: Sequence[Candidate]) -> None:
        self.bench.launcher.deadline = self.budget.deadline
        useful = {each.finding: found for each in candidates if (found := with_reliefs(each, self.evidence))}
        for each in candidates:
            candidate = useful.get(each.finding, each)
            self.attempts.append(Attempt(candidate, candidate.alternatives[0]))
            if each.finding not in useful and not each.alternatives[0].relief:
                self.attempts[-1].ends("inconclusive", FOR_SPEED)
        chooser = Chooser(self.evidence.overweight, list(useful.values()))
        with contextlib.suppress(OutOfTime):
            self._search(chooser)
            if not self.chosen:
                self._see_how_near(chooser.strongest())
                self._try_opt_ins()
        if self.chosen:
            for attempt in (each for each in self.attempts if each.is_waiting):
                attempt.ends("inconclusive", "It was not needed: the job fits without it.")
            self._time_the_patch()

    def _attempts_for(self, choice: Choice) -> list[Attempt]:
        attempts = [next(each for each in self.attempts if each.candidate is candidate) for candidate, _ in choice]
        for attempt, (_, fix) in zip(attempts, choice, strict=True):
            attempt.fix, attempt.gate = fix, None
        return attempts

    def _search(self, chooser: Chooser) -> None:
        for _ in range(MOST_TRIES):
            if not (choice := chooser.cheapest()):
                return
            attempts = self._attempts_for(choice)
            try:
                proof = self._under_limit(attempts)
            except OutOfMemory:
                chooser.did_not_fit(choice)
                for attempt in attempts:
                    attempt.ends("rejected", "With it the job still went over the limit.")
                continue
            if refused := self._first_refused(attempts):
                chooser.rule_out(refused.candidate)
            elif proof and not proof.error:
                self.chosen, self.proof = attempts, proof
                for attempt in attempts:
                    attempt.ends("kept", "It is part of the cheapest set of fixes that was found to fit.")
                return
            else:
                chooser.did_not_fit(choice)
                error = (proof.error or "").strip().splitlines()[-1][:300] if proof else "it hung or was killed"
                for attempt in attempts:
                    attempt.ends("rejected", f"At its full size the patched job failed: {error}")

    def _under_limit(self, attempts: list[Attempt]) -> Weighing | None:
        overweight, launcher = self.evidence.overweight, self.bench.launcher
        launcher.progress(f"Running it under {in_words(overweight.limit_bytes)}: {_titles(attempts)}")
        job = self.bench.job([attempt.fix for attempt in attempts])
        try:
            return under_limit(launcher, job, self.evidence.plan, overweight.weighing.device, overweight.limit_bytes)
        except OutOfMemory:
            raise
        except RunFailed:
            return None

    def _first_refused(self, attempts: list[Attempt]) -> Attempt | None:
        selection = Selection(self.bench, self.budget, self.bench.launcher.progress)
        for attempt in attempts:
            selection.progress(f"Checking that {attempt.rule} keeps the result")
            with self.budget.spent_on(attempt):
                if selection.passes_gate(attempt):
                    selection.chosen.append(attempt)
                    attempt.ends("inconclusive", "It keeps the result, but the fixes that it needs beside it do not.")
            if attempt not in selection.chosen:
                return attempt
        return None

    def _see_how_near(self, choice: Choice | None) -> None:
        if choice:
            attempts = self._attempts_for(choice)
            self.bench.launcher.progress(f"Measuring how near it gets: {_titles(attempts)}")
            job = self.bench.job([attempt.fix for attempt in attempts]).at_full_size()
            with contextlib.suppress(RunFailed):
                weighing = weigh(self.bench.launcher, job, self.evidence.plan, is_bare=True)
                if not (weighing.error or self._first_refused(attempts)):
                    self.nearest = [attempt.rule for attempt in attempts], weighing.peak_bytes
                    for attempt in attempts:
                        attempt.ends("inconclusive", "It keeps the result, but the job still goes over the limit.")
        for attempt in (each for each in self.attempts if each.is_waiting and each.fix.effect != "training"):
            attempt.ends("inconclusive", "No set of fixes with it is expected to fit.")

    def _try_opt_ins(self) -> None:
        """They change what is learned, so they only have to run under the limit."""
        for attempt in (each for each in self.attempts if each.is_waiting and each.fix.effect == "training"):
            attempt.ends("rejected", "With it the job still went over the limit.")
            for fix in attempt.candidate.alternatives[:3]:
                attempt.fix = fix
                with contextlib.suppress(OutOfMemory):
                    if (proof := self._under_limit([attempt])) and not proof.error:
                        attempt.ends("optional", f"It takes {in_words(proof.peak_bytes)}, and changes what is learned.")
                    break

    def _time_the_patch(self) -> None:
        """A patch that fits is worth having at any speed, so this is done even when the budget is spent."""
        self.bench.launcher.deadline = None
        self.bench.launcher.progress("Timing the patch")
        comparison = self.bench.comparison([], self.kept)
        try:
            comparison.run_until_settled(min(self.budget.end, time.monotonic() + TIMING_SECONDS))
            self.measurement = comparison.measurement()
        except SideFailed as failure:
            for attempt in self.chosen:
                attempt.ends("inconclusive", f"It fits and keeps the result, but could not be timed. {failure}")

    def results(self) -> tuple[list[Trial], Recommendation | None, list[OptionalFix]]:
        """It may be asked for after an interruption."""
        for attempt in self.chosen if not self.measurement else ():
            if attempt.state == "kept":
                attempt.ends("inconclusive", "It fits and keeps the result, but the check ended before it was timed.")
        ordered = [*self.chosen, *(each for each in self.attempts if each not in self.chosen)]
        trials, optional = trials_and_opt_ins(ordered, self.evidence.project)
        return trials, recommendation(self.bench, self.chosen, self.measurement, is_for_memory=True), optional


def _titles(attempts: list[Attempt]) -> str:
    return "; ".join(attempt.fix.title for attempt in attempts)
