"""Predicts what a job needs at a batch size that was not run, from weighings at smaller ones."""

from collections.abc import Callable, Sequence
from math import prod

from advisor.model.memory import HOST, Forecast
from advisor.model.weighing import Load, Weighing

QUANTILE = 0.97
MARGIN = 1.06
"""For what an allocator wastes, which a larger batch need not repeat."""
MOST_SLACK, SLACK_IN_THE_HEAP, MOST_SLACK_ON_A_CARD = 0.02, 0.36, 0.6
"""Of the tensors. It is small for those that are large enough to be mapped one by one."""
MAPPED_BYTES = 32 << 20
MOST_UNWRITTEN = 0.15
"""Of the tensors. A smaller batch may have had more slack, and that trend must not be followed for ever."""
MEGABYTE = 1e6

Need = Callable[[float], float]
"""Bytes, for a batch size."""


def forecast(weighings: Sequence[Weighing], limit_bytes: int | None) -> Forecast | None:
    runs = {each.batch_sizes[1]: each for each in weighings if each.batch_sizes and each.use and each.loads}
    largest = runs[max(runs)] if runs else None
    if not (largest and largest.batch_sizes and largest.use):
        return None
    rests = {size: run.peak_bytes - _most_in_tensors(run) for size, run in runs.items()}
    beside, least = _beside_tensors(rests), min(rests.values())
    moments = {load.moment for load in largest.loads}
    needs = [_need(moment, runs, largest) for moment in moments]
    unchanging = max((peak.tensor_bytes for peak in largest.use.peaks if peak.moment not in moments), default=0)

    def needed(batch_size: int) -> int:
        tensors = max(unchanging, *(need(batch_size) for need in needs))
        share = _share_in_the_heap(largest, batch_size / max(runs))
        low, high = -MOST_UNWRITTEN, MOST_SLACK + MOST_SLACK_ON_A_CARD * share
        if largest.device == HOST:  # its heap's slack varies so much from run to run that the trend tells nothing
            low, high = SLACK_IN_THE_HEAP * share - MOST_UNWRITTEN * (1 - share), MOST_SLACK + SLACK_IN_THE_HEAP * share
        rest = max(least + low * tensors, min(beside(batch_size), least + high * tensors))
        return round(MARGIN * (tensors + rest))

    full = largest.batch_sizes[0]
    fitting = next((size for size in range(full, 0, -1) if limit_bytes and needed(size) <= limit_bytes), None)
    return Forecast(needed_bytes=needed(full), batch_size=full, measured_at=sorted(runs), fitting_batch_size=fitting)


def _most_in_tensors(run: Weighing) -> int:
    return max(peak.tensor_bytes for peak in run.use.peaks) if run.use else 0


def _share_in_the_heap(run: Weighing, scale: float) -> float:
    """Of the largest tensors that grow with the batch. A card's allocator keeps every size in a heap."""
    holders = run.use.peaks[0].holders if run.use else []
    growing = [each for each in holders if each.kind in ("activations", "temporaries")]
    small = (each for each in growing if run.device != HOST or scale * each.bytes / each.count < MAPPED_BYTES)
    return sum(each.bytes for each in small) / (sum(each.bytes for each in growing) or 1)


def _beside_tensors(rests: dict[int, int]) -> Need:
    """It changes with the batch too: kernels have buffers of their own, and some tensors are never written in full."""
    if len(rests) == 1:
        return lambda _: max(rests.values())
    predict = _upper_bound([[size / max(rests)] for size in rests], list(rests.values()))
    return lambda batch_size: predict([batch_size / max(rests)])


def _need(moment: str, runs: dict[int, Weighing], largest: Weighing) -> Need:
    by_size = {size: loads for size, run in runs.items() if (loads := [e for e in run.loads if e.moment == moment])}
    top = max(by_size)
    widest = {size: max(loads, key=lambda load: prod(load.shape)) for size, loads in by_size.items()}
    most = max(load.tensor_bytes for load in by_size[top])
    if len(by_size) == 1:  # all that can be done is to scale the part that grows
        working = (
            max((p.working_bytes for p in largest.use.peaks if p.moment == moment), default=0) if largest.use else 0
        )
        return lambda batch_size: most + working * (batch_size / top - 1)
    axis = _batch_axis(widest[top].shape, widest[min(by_size)].shape)
    if axis is None:
        return lambda _: most
    loads = [load for each in by_size.values() for load in each]
    lengths = [_length(load, axis) for load in loads]
    predict = _regression(loads, axis, has_squares=max(lengths) > 1.2 * min(lengths) and widest[top].are_tokens)
    return lambda batch_size: predict(widest[top].shape[axis] * batch_size / top, max(lengths))


def _batch_axis(large: list[int], small: list[int]) -> int | None:
    return next((axis for axis, (a, b) in enumerate(zip(large[:2], small, strict=False)) if a >= 1.4 * b), None)


def _length(load: Load, axis: int) -> float:
    return prod(load.shape) / max(1, load.shape[min(axis, len(load.shape) - 1)]) if load.shape else 1


def _regression(loads: list[Load], axis: int, has_squares: bool) -> Callable[[float, float], float]:
    largest, longest = max(prod(load.shape) for load in loads), max(_length(load, axis) for load in loads)

    def features(rows: float, length: float) -> list[float]:
        size = rows * length / largest
        return [size, *[size * length / longest] * has_squares]  # attention grows with the square of the length

    seen = [features(prod(load.shape) / _length(load, axis), _length(load, axis)) for load in loads]
    predict = _upper_bound(seen, [load.tensor_bytes for load in loads])
    return lambda rows, length: predict(features(rows, length))


def _upper_bound(features: list[list[float]], sizes: list[int]) -> Callable[[list[float]], float]:
    """A high quantile follows the fullest steps, and passes over the first ones, which have no optimizer state yet."""
    from sklearn.linear_model import QuantileRegressor

    model = QuantileRegressor(quantile=QUANTILE, alpha=0).fit(features, [size / MEGABYTE for size in sizes])
    slopes, start = [float(each) for each in model.coef_], float(model.intercept_)
    return lambda values: MEGABYTE * (start + sum(slope * value for slope, value in zip(slopes, values, strict=True)))
