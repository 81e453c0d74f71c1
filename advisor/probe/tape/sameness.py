"""Tells whether a place gives the same values in every step."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from ..hooks.digests import digest

SAMPLED_VALUES = 2048
COMPARED_CALLS = 4
"""Of a place's calls in one step."""


class Sameness:
    def __init__(self) -> None:
        self._first: dict[tuple[Hashable, int], str] = {}
        self._calls: Counter[Hashable] = Counter()

    def begin_step(self) -> None:
        self._calls.clear()

    def is_first_in_step(self, place: Hashable) -> bool:
        return not self._calls[place]

    def holds(self, place: Hashable, values: list[Any]) -> bool:
        """Whether these tensors or arrays are what the same call gave in the earlier steps."""
        self._calls[place] += 1
        if not values or any(getattr(each, "requires_grad", False) for each in values):
            return False
        if self._calls[place] > COMPARED_CALLS:
            return True
        prints = [_fingerprint(each) for each in values]
        return None not in prints and self._first.setdefault((place, self._calls[place]), str(prints)) == str(prints)


def _fingerprint(value: Any) -> str | None:
    """A sample, and sums along the first and last axes, so that a large tensor is not copied."""
    is_tensor = hasattr(type(value), "grad_fn")
    if is_tensor and (str(value.layout) != "torch.strided" or value.is_nested or value.is_meta or value.is_quantized):
        return None
    if not is_tensor and value.dtype.kind not in "biufc":
        return None
    flat = value.reshape(-1)
    stride = (len(flat) // SAMPLED_VALUES) | 1
    sums = [value.sum(0), value.sum(-1)] if stride > 1 else []
    return digest([str(value.shape), flat[::stride], *sums])
