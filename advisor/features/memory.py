"""Tells a leak from warm-up and from an allocator's plateau."""

from collections.abc import Sequence

from advisor.model.profile import MemoryTrend

FEWEST_STEPS = 12
MOST_SAMPLES = 200
SMALLEST_GROWTH_BYTES = 8 << 20


def trend(device: str, used: Sequence[int], peak: int, capacity: int | None) -> MemoryTrend:
    samples = list(enumerate(used))[:: max(1, len(used) // MOST_SAMPLES)]
    growth = _growth(samples) if len(samples) >= FEWEST_STEPS else None
    left = int(max(0, capacity - used[-1]) / growth) if growth and capacity else None
    return MemoryTrend(
        device=device,
        samples=samples,
        peak_bytes=max(peak, *used),
        capacity_bytes=capacity,
        growth_bytes_per_step=growth,
        steps_until_full=left,
    )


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
    return both if min(middle, last) > 0.4 * both and grown > SMALLEST_GROWTH_BYTES else 0.0
