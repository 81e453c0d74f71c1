"""One pass of a loop, as the fast-forward sees it. A step is the iterations up to one that does the loop's work."""

import itertools
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from ..hooks.loops import Pass
from ..hooks.work import tensors_in
from .carried import Snapshot
from .forecast import Trends

MOST_SEEDS = 16


class Totals(NamedTuple):
    """The work done so far."""

    updates: int = 0
    backwards: int = 0
    evaluations: int = 0
    training_calls: int = 0


@dataclass
class Course:
    loop: Pass
    at_step: Totals
    trends: Trends
    kind: str | None = None
    """`training` or `evaluation`, once it has made a step of either."""
    holds_loops: bool = False
    steps: int = 0
    """Skipped ones included."""
    ran: int = 0
    cycle: int = 1
    """Iterations in the last step."""
    step_began_at: int = 0
    entered: float = field(default_factory=perf_counter)
    step_began: float = field(default_factory=perf_counter)
    seconds: list[float] = field(default_factory=list)
    snapshot: Snapshot | None = None
    has_leapt: bool = False

    def work_since_step(self, now: Totals) -> str | None:
        if now.updates > self.at_step.updates and now.backwards > self.at_step.backwards:
            return "training"
        only_evaluates = now.backwards == self.at_step.backwards and now.training_calls == self.at_step.training_calls
        if only_evaluates and now.evaluations > self.at_step.evaluations and self.kind != "training":
            return "evaluation"
        return None

    @property
    def step_seconds(self) -> float:
        """The first step is slow, and any other may be."""
        return min(self.seconds[-3:], default=0.0)

    @property
    def iterations_left(self) -> int | None:
        length = self.loop.length()
        return None if length is None else max(0, length - self.loop.done)

    @property
    def is_endless(self) -> bool:
        """Only the code inside can end it."""
        return isinstance(self.loop.sources[0], itertools.repeat | itertools.count | itertools.cycle)

    @property
    def is_over_batches(self) -> bool:
        return not (self.is_endless or isinstance(self.loop.sources[0], range))

    @property
    def has_unlike_items(self) -> bool:
        """Such as stages, models or configurations, of which one does not stand for another."""
        items = self.loop.sources[0]
        is_listed = isinstance(items, list | tuple | dict) or type(items).__name__.startswith(("dict_", "Module"))
        first = next(iter(items), 0) if is_listed else 0
        if isinstance(first, int):
            return is_listed and len(items) <= MOST_SEEDS
        return not hasattr(first, "shape") and not any(True for _ in tensors_in(first))
