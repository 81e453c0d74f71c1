"""From the slices of pairs of runs to a speed-up and a verdict. Each pair gives one number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from advisor.model.report import Speedup, Verdict

FLOOR = 1.02
"""A change counts only if the whole interval clears this."""
SAME_WITHIN = 1.05
CONFIDENCE = 0.95
INTERIM_CONFIDENCE = 0.995
"""Looking after each pair gives chance many tries, so stopping early takes more."""
SLICE_LEEWAY = math.log(1.08)
TYPICAL_SPREAD = 0.035
CLAIM_PAIRS, CLAIM_PAIRS_OF_A_SLOW_START = 4, 2


@dataclass(frozen=True)
class Slices:
    """One pair's slices, in seconds per epoch or step, so that each side adds up to one such unit."""

    before: Sequence[float]
    after: Sequence[float]


def log_ratios(pairs: Sequence[Slices]) -> list[float]:
    """The log of the speed-up in each pair.

    A neighbour's burst hits a slice of one pair, while a periodic cost hits the same slice of every pair. So each
    slice's ratio is held near what its pair and its position lead us to expect, and then the slices are added up.
    """
    if len({len(side) for pair in pairs for side in (pair.before, pair.after)}) > 1 or len(pairs) < 2:
        return [math.log(sum(pair.before) / sum(pair.after)) for pair in pairs]
    ratios = [[math.log(a / b) for a, b in zip(pair.before, pair.after, strict=True)] for pair in pairs]
    weights = [_low_median(column) for column in zip(*(pair.before for pair in pairs), strict=True)]
    centres = [_weighted_median(row, weights) for row in ratios]
    residuals = [[ratio - centre for ratio in row] for row, centre in zip(ratios, centres, strict=True)]
    by_position = [_recurring(column) for column in zip(*residuals, strict=True)]
    results = []
    for row, centre in zip(residuals, centres, strict=True):
        held = (
            min(max(r, usual - SLICE_LEEWAY), usual + SLICE_LEEWAY) for r, usual in zip(row, by_position, strict=True)
        )
        after = sum(weight / math.exp(centre + residual) for weight, residual in zip(weights, held, strict=True))
        results.append(math.log(sum(weights) / after))
    return results


def speedup(logs: Sequence[float], confidence: float = CONFIDENCE) -> Speedup | None:
    from scipy.special import stdtrit

    if len(logs) < 2:
        return None
    margin = float(stdtrit(len(logs) - 1, (1 + confidence) / 2)) * stdev(logs) / math.sqrt(len(logs))
    centre, margin = fmean(logs), min(margin, 20)
    return Speedup(estimate=math.exp(centre), low=math.exp(centre - margin), high=math.exp(centre + margin))


def verdict(logs: Sequence[float], confidence: float = CONFIDENCE) -> Verdict:
    return verdict_of(speedup(logs, confidence))


def verdict_of(interval: Speedup | None) -> Verdict:
    if not interval:
        return "inconclusive"
    if interval.low > FLOOR:
        return "faster"
    if interval.high < 1 / FLOOR:
        return "slower"
    return "same" if interval.low > 1 / SAME_WITHIN and interval.high < SAME_WITHIN else "inconclusive"


def is_settled(logs: Sequence[float], fewest: int = CLAIM_PAIRS) -> bool:
    """Whether a claim can stop taking pairs: its verdict is safe, and its interval narrow enough to be of use.

    Where starts are dear, any verdict will do at the first look, after the `fewest` pairs.
    """
    if len(logs) == fewest < CLAIM_PAIRS:
        return verdict(logs) != "inconclusive"
    interval = speedup(logs)
    if len(logs) < CLAIM_PAIRS or not interval or verdict(logs, INTERIM_CONFIDENCE) == "inconclusive":
        return False
    return len(logs) >= 6 or interval.high / interval.low < 1.2


def is_hopeless(logs: Sequence[float]) -> bool:
    """Whether more pairs are unlikely to show a gain."""
    return len(logs) >= 6 and fmean(logs) < math.log(FLOOR)


def standing(logs: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error, for choosing what to try next and never for a claim.

    A typical spread counts as two more pairs, so that a choice can be made from very few.
    """
    centre = fmean(logs)
    variance = (2 * TYPICAL_SPREAD**2 + sum((log - centre) ** 2 for log in logs)) / (len(logs) + 1)
    return centre, math.sqrt(variance / len(logs))


def _recurring(residuals: Sequence[float]) -> float:
    """What a slice differs by in nearly every pair. Less than that is chance, and would bias all pairs alike."""
    ordered, spared = sorted(residuals), len(residuals) // 6
    return median(ordered) if max(ordered[spared], -ordered[-1 - spared]) > SLICE_LEEWAY / 2 else 0.0


def _low_median(values: Sequence[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]


def _weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    remaining = sum(weights) / 2
    for value, weight in sorted(zip(values, weights, strict=True)):
        remaining -= weight
        if remaining <= 0:
            return value
    return values[-1]
