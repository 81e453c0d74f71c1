"""Which fixes to try next: the cheapest set that is expected to fit, and that is stronger than all that failed."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from advisor.analysis.evidence import Evidence
from advisor.analysis.memory import NOTABLE_SHARE, Overweight, Relief
from advisor.engine.definition import Fix
from advisor.engine.outcomes import Candidate

AIM = 0.92
"""Of the limit."""
LEAST_STEP = 0.04
"""Of the limit: by how much a set has to promise more than one that failed."""
PRICE_OF_A_FIX, PRICE_OF_OTHER_DRAWS = 0.004, 1
MOST_SETS = 50_000

Choice = tuple[tuple[Candidate, Fix], ...]


def with_reliefs(candidate: Candidate, evidence: Evidence) -> Candidate | None:
    """A fix for speed may free memory too. It is expected to free most of what the lines that it edits hold."""
    fixes = [
        replace(fix, relief=fix.relief or _relief_of(fix, candidate, evidence))
        for fix in candidate.alternatives
        if fix.effect in ("exact", "rounding", "random-stream") and not fix.unmeasurable
    ]
    useful = [fix for fix in fixes if fix.relief]
    return replace(candidate, alternatives=useful) if useful else None


def _relief_of(fix: Fix, candidate: Candidate, evidence: Evidence) -> Relief | None:
    peaks = [peak for peak in evidence.overweight.peaks if peak.working_bytes]
    if fix.frees_memory:
        return Relief([peak.moment for peak in peaks], share=0.5, slows=-candidate.expected_gain)
    lines = set[tuple[str, int]]()
    for edit in fix.edits:
        first, last = (evidence.project.text(edit.file).count("\n", 0, at) + 1 for at in (edit.start, edit.end))
        lines |= {(edit.file, line) for line in range(first, last + 1) if edit.end > edit.start}
    shares = {
        peak.moment: sum(each.bytes for each in peak.holders if each.site and (each.site.file, each.site.line) in lines)
        / peak.working_bytes
        for peak in peaks
    }
    freed = {moment: min(1, share) for moment, share in shares.items() if share > NOTABLE_SHARE}
    return Relief(list(freed), 0.8 * min(freed.values()), slows=-candidate.expected_gain) if freed else None


@dataclass
class Chooser:
    overweight: Overweight
    candidates: list[Candidate]
    ceiling: float = math.inf
    """Only sets that are expected to need less are left."""
    _failed: list[Choice] = field(default_factory=list)

    def expected_bytes(self, choice: Choice) -> float:
        return self.overweight.expected_bytes([fix.relief for _, fix in choice if fix.relief])

    def cheapest(self) -> Choice | None:
        """Where no set is expected to fit, the strongest is still worth a run."""
        left = [each for each in self._sets() if self.expected_bytes(each) < self.ceiling and each not in self._failed]
        fitting = [each for each in left if self.expected_bytes(each) <= AIM * self.overweight.limit_bytes]
        return min(fitting, key=_price) if fitting else self._strongest_of(left)

    def strongest(self) -> Choice | None:
        return self._strongest_of(self._sets())

    def _strongest_of(self, sets: Sequence[Choice]) -> Choice | None:
        least = min(map(self.expected_bytes, sets), default=0)
        near = least + LEAST_STEP / 2 * self.overweight.limit_bytes
        return min((each for each in sets if self.expected_bytes(each) <= near), key=_price, default=None)

    def did_not_fit(self, choice: Choice) -> None:
        self._failed.append(choice)
        self.ceiling = self.expected_bytes(choice) - LEAST_STEP * self.overweight.limit_bytes

    def rule_out(self, candidate: Candidate) -> None:
        self.candidates.remove(candidate)

    def _sets(self) -> list[Choice]:
        options = [[None, *((each, fix) for fix in each.alternatives)] for each in self.candidates]
        sets = (tuple(filter(None, picked)) for picked in itertools.islice(itertools.product(*options), MOST_SETS))
        return [each for each in sets if each and _go_together(each)]


def _price(choice: Choice) -> float:
    return sum(
        PRICE_OF_A_FIX
        + (fix.relief.slows if fix.relief else 0)
        + PRICE_OF_OTHER_DRAWS * (fix.effect == "random-stream")
        for _, fix in choice
    )


def _go_together(choice: Choice) -> bool:
    for (_, fix), (other, theirs) in itertools.permutations(choice, 2):
        overlap = (
            a.file == b.file and a.start < b.end and b.start < a.end and a != b for a in fix.edits for b in theirs.edits
        )
        if other.rule in fix.replaces or any(overlap):
            return False
    return True
