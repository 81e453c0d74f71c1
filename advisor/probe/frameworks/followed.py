"""A trainer's loop, reported to the observer from the trainer's hooks."""

import itertools
import sys
from collections.abc import Generator, Iterable
from typing import Any

from ..hooks.instrument import HOOK
from ..spec import Spec

EPOCH, STEP = "trainer|epoch", "trainer|step"
VALIDATION, INTERIM, EVALUATION = "trainer|validation", "trainer|interim", "trainer|evaluation"
"""At the end of an epoch, between two of its steps, and outside training."""

COUNTERS: dict[str, list[Any]] = {}
"""For each loop, the trainer's records of its progress, which have to move on when steps are skipped."""


def must_reach_everything(spec: Spec) -> bool:
    """Whether validation and saving run although they are not due. Timed runs keep the script's own schedule."""
    return spec.mode in ("survey", "gate", "weigh")


def watched(spec: Spec, iterable: Iterable[Any], key: str) -> Iterable[Any]:
    planned = spec.orders.followed_loops
    return getattr(sys, HOOK)(iterable, key) if planned is None or key in planned else iterable


def evaluation_key(epochs: "Followed | None", steps: "Followed | None") -> str:
    return INTERIM if steps and steps.is_open else VALIDATION if epochs and epochs.is_open else EVALUATION


class Followed:
    def __init__(self, spec: Spec, key: str, length: float | None) -> None:
        self.length = None if length is None or length >= sys.maxsize else int(length)
        self.done = self._made = 0
        self.is_open, self.was_cut = True, False
        self._items = iter(watched(spec, itertools.count() if self.length is None else range(self.length), key))

    def advance(self) -> bool:
        """Begin the next iteration. False if there is none, or the observer has seen enough."""
        item = next(self._items, None) if self.is_open else None
        if item is not None:
            self.done, self._made = item + 1, self._made + 1
        elif self.is_open:
            self.is_open, self.was_cut = False, self._made != self.length
        return self.is_open

    def close(self) -> None:
        """The trainer has left the loop: at its end, or as by `break`."""
        if self.done == self.length:
            self.advance()
        if isinstance(self._items, Generator):
            self._items.close()
        self.is_open = False
