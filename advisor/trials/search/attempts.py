"""One candidate's way through the search, and the time that the search has."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from advisor.engine.definition import Fix
from advisor.engine.outcomes import Candidate, RuleFailed
from advisor.launch.run import OutOfTime, RunFailed
from advisor.model.report import GateResult, Measurement, Trial, TrialState
from advisor.patching.project import Project
from advisor.patching.source import Declined
from advisor.trials.timing.pairs import SideFailed

GRACE = 1.08
"""A run under way may finish within this much of the budget."""


@dataclass(eq=False)
class Attempt:
    candidate: Candidate
    fix: Fix
    state: TrialState = "out of budget"
    reason: str = "The check ended before it was tried."
    opt_in_because: str | None = None
    won_on_speed: bool = False
    offered_with: list[str] | None = None
    """For an opt-in fix that was tried: the titles of the kept fixes that it was measured with."""
    measurement: Measurement | None = None
    gate: GateResult | None = None
    seconds: float = 0
    budget_needed: float | None = None
    error: str | None = None
    """In its rule's own code."""

    @property
    def rule(self) -> str:
        return self.candidate.rule

    @property
    def is_waiting(self) -> bool:
        return self.state == "out of budget"

    def ends(self, state: TrialState, reason: str) -> None:
        self.state, self.reason, self.budget_needed = state, reason, None

    def fails(self, failure: RuleFailed) -> None:
        self.error = str(failure)
        self.ends("rejected", f"Its rule has an error. {failure}")

    def clash_with(self, others: list["Attempt"]) -> str | None:
        return next((o.rule for o in others if self.rule in o.fix.replaces or o.rule in self.fix.replaces), None)

    def as_trial(self, project: Project) -> Trial:
        return Trial(
            rule=self.rule,
            finding=self.candidate.finding,
            title=self.fix.title,
            effect=self.gate.effect if self.gate else self.fix.effect,
            state=self.state,
            reason=self.reason,
            caveat=self.fix.caveat,
            diff=project.diff(self.fix.edits),
            edits=self.fix.edits,
            options=self.fix.options,
            measurement=self.measurement,
            gate=self.gate,
            seconds=self.seconds,
            budget_needed=self.budget_needed,
        )


@dataclass
class Budget:
    seconds: float
    started: float = field(default_factory=time.monotonic)
    for_small_gains: float = math.inf
    """After these seconds, only fixes that are worth their proof are tried."""
    on_progress: Callable[[], None] = lambda: None
    """Called when a candidate's fate may have changed."""
    _shortfall: float = 0

    @property
    def end(self) -> float:
        return self.started + self.seconds

    @property
    def deadline(self) -> float:
        return self.started + GRACE * self.seconds

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    @property
    def is_choosy(self) -> bool:
        return time.monotonic() - self.started > self.for_small_gains

    def turn_away(self, attempt: Attempt, needed: float) -> None:
        self._shortfall += needed
        attempt.ends("out of budget", f"Trying it takes about {needed:.0f} s, which the budget did not leave.")
        attempt.budget_needed = 10 * math.ceil((self.seconds + self._shortfall) / 10)

    @contextlib.contextmanager
    def spent_on(self, attempt: Attempt) -> Iterator[None]:
        """Whatever happens to a candidate becomes its reason, and the search goes on."""
        started = time.monotonic()
        try:
            yield
        except Declined as reason:
            attempt.ends("rejected", f"It cannot be combined with the fixes kept: {reason}.")
        except RuleFailed as failure:
            attempt.fails(failure)
        except SideFailed as failure:
            blamed = "" if failure.side else "The script without it could not be timed. "
            attempt.ends("rejected" if failure.side else "inconclusive", f"{blamed}{failure}")
        except RunFailed as failure:
            attempt.ends("inconclusive", f"The script without it could not be checked. {str(failure).splitlines()[0]}")
        except OutOfTime:
            self.turn_away(attempt, 3 * (time.monotonic() - started))
        finally:
            attempt.seconds += time.monotonic() - started
            self.on_progress()
