"""What a search has found out so far, in the form in which it is kept for `--resume`."""

from collections.abc import Sequence
from typing import Self

from advisor.model.base import AdvisorError, Edit
from advisor.model.record import Record
from advisor.model.report import GateResult, Measurement, TrialState
from advisor.trials.search.attempts import Attempt


class Fate(Record):
    """These fields of an `Attempt`."""

    state: TrialState
    reason: str
    opt_in_because: str | None
    won_on_speed: bool
    offered_with: list[str] | None
    measurement: Measurement | None
    gate: GateResult | None
    seconds: float
    error: str | None


class SavedAttempt(Record):
    rule: str
    edits: list[Edit]
    options: dict[str, str]
    fate: Fate

    def restore(self, attempts: Sequence[Attempt]) -> Attempt | None:
        """A fate holds only for the very same change."""
        for attempt in attempts:
            for fix in attempt.candidate.alternatives:
                if (attempt.rule, list(fix.edits), dict(fix.options)) == (self.rule, self.edits, self.options):
                    vars(attempt).update(dict(self.fate), fix=fix)
                    return attempt
        return None


class Confirmed(Record):
    fixes: int
    """How many of the kept fixes, from the first, were measured as one patch."""
    measurement: Measurement


class SavedSearch(Record):
    kept: list[SavedAttempt]
    """In order: each was gated on top of those before it."""
    others: list[SavedAttempt]
    confirmed: Confirmed | None

    @classmethod
    def of(cls, attempts: Sequence[Attempt], kept: Sequence[Attempt], confirmed: Confirmed | None) -> Self:
        others = [each for each in attempts if each not in kept]
        return cls(kept=list(map(_saved, kept)), others=list(map(_saved, others)), confirmed=confirmed)

    def restore(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Gives the attempts their fates, and returns the kept ones."""
        kept = [attempt for each in self.kept if (attempt := each.restore(attempts))]
        if len(kept) < len(self.kept):
            raise AdvisorError("The rules no longer write the fixes that this check kept. Run `advisor check` again.")
        for attempt in (each for each in kept if each.state != "kept"):
            attempt.ends("kept", "It passed the gate, and was confirmed when the check was resumed.")
        for each in self.others:
            each.restore([attempt for attempt in attempts if attempt not in kept])
        return kept


def _saved(attempt: Attempt) -> SavedAttempt:
    fate = Fate(**{name: getattr(attempt, name) for name in Fate.model_fields})
    return SavedAttempt(rule=attempt.rule, edits=attempt.fix.edits, options=attempt.fix.options, fate=fate)
