"""Quick comparisons that decide what to keep. No claim rests on them."""

import math
import time
from collections.abc import Sequence
from statistics import fmean

from advisor.engine.definition import Fix
from advisor.trials.search.bench import Bench
from advisor.trials.timing import statistics
from advisor.trials.timing.pairs import SideFailed, TimedPairs

WORTHWHILE = math.log(statistics.FLOOR)
BEYOND_CHANCE = math.log(0.5)
MOST_PAIRS = 6
MOST_CHALLENGE_PAIRS = 3


def race(
    bench: Bench,
    before: Sequence[Fix],
    after: Sequence[Fix],
    until: float,
    most: int = MOST_PAIRS,
    may_tie: bool = False,
    is_promising: bool = False,
) -> TimedPairs:
    """Take pairs until one side has clearly won. One disturbed pair must not cost the user a promising fix."""
    comparison = bench.comparison(before, after, for_claim=False)
    bench.add_pair(comparison)
    while len(comparison.pairs) < most and not _is_clear(comparison.logs, may_tie, is_promising):
        if time.monotonic() + fmean(comparison.seconds) > until:
            break
        bench.add_pair(comparison)
    return comparison


def best_of(bench: Bench, kept: Sequence[Fix], alternatives: Sequence[Fix], until: float) -> Fix:
    """Alternatives meet head to head, which is quicker than racing each against a slow original."""
    best, *challengers = alternatives
    for challenger in challengers:
        sides = [*kept, best], [*kept, challenger]
        if time.monotonic() + bench.pair_seconds(*sides, for_claim=False) > until:
            break
        try:
            gain, error = statistics.standing(race(bench, *sides, until, MOST_CHALLENGE_PAIRS).logs)
            best = challenger if gain > max(WORTHWHILE, error) else best
        except SideFailed as failure:
            best = best if failure.side else challenger
    return best


def has_won(logs: Sequence[float]) -> bool:
    """A race that had all its pairs must be clearer than one that the budget cut short, and one pair more so."""
    gain, error = statistics.standing(logs)
    return gain > max(WORTHWHILE, {1: 2.0, MOST_PAIRS: 1.6}.get(len(logs), 1.2) * error)


def has_lost(logs: Sequence[float]) -> bool:
    return sum(statistics.standing(logs)) < WORTHWHILE


def is_no_slower(logs: Sequence[float]) -> bool:
    gain, error = statistics.standing(logs)
    return gain + 2 * error > 0 and gain > -3 * WORTHWHILE


def no_gain(gain: float, pairs: int) -> str:
    return f"No gain was shown: {math.exp(gain):.2f}x in {pairs} {'pair' if pairs == 1 else 'pairs'} of runs."


def _is_clear(logs: Sequence[float], may_tie: bool, is_promising: bool) -> bool:
    gain, error = statistics.standing(logs)
    if is_promising and len(logs) == 1 and BEYOND_CHANCE < gain < 0:
        return False
    if gain + 3 * error < 0 or gain > 8 * error:
        return True
    harmless = may_tie and gain > -WORTHWHILE
    return len(logs) >= 2 and (harmless or gain > WORTHWHILE + 2.5 * error or has_lost(logs))
