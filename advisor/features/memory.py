"""Tells a leak from warm-up and from an allocator's plateau."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from advisor.model.profile import MemoryTrend
from advisor.model.scouting import Plan

FEWEST_STEPS = 12
MOST_SAMPLES = 200
SMALLEST_GROWTH_BYTES = 8 << 20
FEWEST_EPOCHS = 3
STEADY = 0.4
"""Of the overall rate: what each part of the run has to show."""


class Epochs(NamedTuple):
    """Of a job that has several."""

    starts: list[int]
    """The steps that began one."""
    steps: int | None
    """In each."""


def trend(
    device: str, used: Sequence[int], peak: int, capacity: int | None, epochs: Epochs | None = None
) -> MemoryTrend:
    samples = list(enumerate(used))[:: max(1, len(used) // MOST_SAMPLES)]
    growth = _growth(samples) if len(samples) >= FEWEST_STEPS else None
    if growth and epochs and not _outlasts_epochs(used, epochs.starts, growth):
        growth = 0.0
    left = int(max(0, capacity - used[-1]) / growth) if growth and capacity else None
    if left and epochs and len(epochs.starts) == 1 and len(used) + left > (epochs.steps or math.inf):
        left = None  # the end of the epoch, which was not seen, may free it all
    return MemoryTrend(
        device=device,
        samples=samples,
        peak_bytes=max(peak, *used),
        capacity_bytes=capacity,
        growth_bytes_per_step=growth,
        steps_until_full=left,
    )


def has_stopped_growing(original: Plan, patched: Plan) -> bool:
    before, after = (_median_rise(plan) for plan in (original, patched))
    return after < STEADY / 2 * before


def _median_rise(plan: Plan) -> float:
    used = [step.host_bytes if step.device_bytes is None else step.device_bytes for step in plan.steady]
    half = len(used) // 2
    return median((used[index + half] - used[index]) / half for index in range(half)) if half else math.inf


def _outlasts_epochs(used: Sequence[int], starts: Sequence[int], growth: float) -> bool:
    """A list that each epoch empties is no leak, and nor is what the first validation leaves behind."""
    epochs = [used[start:end] for start, end in pairwise([*starts, len(used)])]
    rises = [
        (later[place] - earlier[place]) / len(earlier)
        for earlier, later in pairwise(epochs)
        for place in [min(len(earlier), len(later)) - 1]
    ]
    if len(epochs) > FEWEST_EPOCHS:
        return median(rises[1:]) > STEADY * growth
    climbs = [(each[-1] - each[len(each) // 2]) / (len(each) / 2) for each in epochs[1:] if len(each) > 3]
    return all(rate > STEADY * growth for rate in (*rises, *climbs))


def _growth(samples: list[tuple[int, int]]) -> float:
    """The Theil-Sen slope, if memory still climbs in each of the last two thirds of the run."""
    from scipy.stats import theilslopes

    third = len(samples) // 3
    slopes = []
    for part in (samples[third : 2 * third], samples[2 * third :], samples[third:]):
        steps, used = zip(*part, strict=True)
        slope, _, low, _ = theilslopes(used, steps)
        slopes.append(float(slope) if low > 0 or (len(part) < 8 and slope > 0) else 0.0)
    middle, last, both = slopes
    grown = both * (samples[-1][0] - samples[third][0])
    return both if min(middle, last) > STEADY * both and grown > SMALLEST_GROWTH_BYTES else 0.0
