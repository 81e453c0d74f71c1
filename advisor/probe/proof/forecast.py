"""Works out at which iterations of a loop a condition will flip, from how its numbers have moved so far."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...model.gating import Undecided
from .conditions import Condition

OUTCOMES = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
MOST_BOUNDS = 8
"""A condition in a helper, or in a loop over milestones, is followed apart for each bound that it is given."""

Key = tuple[Condition, float | None]


class Reading(NamedTuple):
    iteration: int
    left: float
    right: Any


class Stop(NamedTuple):
    iteration: int
    condition: Condition
    is_needed: bool
    """False for a periodic branch that has run before, though not since something else changed."""


@dataclass
class History:
    """What one condition has done in the whole run."""

    first: tuple[float, Any]
    latest: tuple[float, Any]
    varies: bool = False
    has_flipped: bool = False
    follows_a_skip: bool = False
    stage: int = 0
    """How many other conditions had flipped when it last came round."""
    last_turn: float | None = None
    """For a remainder: the last multiple that the job will come to."""


@dataclass
class Trends:
    """The first reading of each condition in each step of one pass of a loop."""

    loop: str
    in_this_step: dict[Key, Reading] = field(default_factory=dict)
    latest: dict[Key, Reading] = field(default_factory=dict)


class Forecast:
    def __init__(self, is_unexplored: Callable[[Condition], bool]) -> None:
        self.is_unexplored = is_unexplored
        """Whether the branch that a condition guards has lines that have not run."""
        self.histories: dict[Key, History] = {}
        self.left_behind: list[Condition] = []
        """Those whose counter stood still while steps were skipped."""
        self._bounds: Counter[Condition] = Counter()
        self._slopes: dict[tuple[str, Key], tuple[float, int]] = {}
        self._erratic: set[tuple[str, Key]] = set()
        self._stage = 0
        self.has_skipped = False

    def note(self, condition: Condition, left: float, right: Any) -> list[Key]:
        keys: list[Key] = [(condition, None)]
        if type(right) is int and ((condition, right) in self.histories or self._bounds[condition] < MOST_BOUNDS):
            self._bounds[condition] += (condition, right) not in self.histories
            keys.append((condition, right))
        for key in keys:
            history = self.histories.setdefault(key, History((left, right), (left, right)))
            if _flips(condition.operator, history.latest, left, right):
                self._stage += not (condition.recurs or history.has_flipped)
                history.has_flipped, history.stage = True, self._stage
            history.varies |= (left, right) != history.first
            history.latest, history.follows_a_skip = (left, right), self.has_skipped
        return keys

    def end_step(self, trends: Trends, cycle: int) -> None:
        for key, reading in trends.in_this_step.items():
            earlier, place = trends.latest.get(key), (trends.loop, key)
            if earlier and place not in self._erratic:
                moved, apart = _gap(key, reading) - _gap(key, earlier), reading.iteration - earlier.iteration
                slope, seen = self._slopes.get(place, (moved / apart, 0))
                if math.isclose(moved, slope * apart, rel_tol=1e-6, abs_tol=1e-12):
                    self._slopes[place] = slope, seen + 1
                elif seen < 2 and earlier.iteration == 0 and apart > cycle:  # the first step came after idle ones
                    del self._slopes[place]
                else:
                    due = any(stop.is_needed for stop in self._stops(trends, key, cycle))
                    self.left_behind += [key[0]] * bool(due and apart > cycle and moved == slope * cycle)
                    self._erratic.add(place)
            trends.latest[key] = reading
        trends.in_this_step = {}

    def look_to_the_end(self, trends: Trends, done: int, length: int) -> None:
        """In the outermost loop. A periodic branch may hold more that only late steps reach."""
        self._stage += done == length - 1
        for key, reading in trends.latest.items():
            slope, _ = self._slopes.get((trends.loop, key), (0, 0))
            if key[0].operator == "%" and slope > 0 and reading.right > 1 and (trends.loop, key) not in self._erratic:
                final = reading.left + slope * (length - reading.iteration) - 1
                self.histories[key].last_turn = final // reading.right * reading.right

    def stops(self, trends: Trends, start: int, cycle: int) -> list[Stop]:
        found = (stop for key in trends.latest for stop in self._stops(trends, key, cycle) if stop.iteration >= start)
        return sorted(found, key=lambda stop: stop.iteration)

    def _stops(self, trends: Trends, key: Key, cycle: int) -> Iterator[Stop]:
        condition, history, reading = key[0], self.histories[key], trends.latest[key]
        slope, seen = self._slopes.get((trends.loop, key), (0, 0))
        is_integer = type(_gap(key, reading)) is int
        if not slope or (trends.loop, key) in self._erratic:
            return
        target, is_needed = (
            _target(condition.operator, history.latest, slope, is_integer),
            not (history.has_flipped or condition.is_soft),
        )
        if condition.operator == "in":
            is_needed |= len(reading.right) <= MOST_BOUNDS
        elif condition.counts_stages and history.has_flipped:
            is_needed = history.latest[0] // history.latest[1] < MOST_BOUNDS
        elif history.has_flipped and condition.operator == "%":
            is_due = (history.last_turn or 0) > history.latest[0]
            target = target if history.stage < self._stage else history.last_turn if is_due else None
            is_needed = self.is_unexplored(condition)
        elif history.has_flipped:
            return
        ahead = -1 if target is None else (target - _gap(key, reading)) / slope
        if not 0 <= ahead < 1e15:
            return
        if is_integer or seen > 1:
            for iteration in {math.floor(ahead + 1e-9), math.ceil(ahead + (-1e-9 if is_integer else 1e-6))}:
                yield Stop(reading.iteration + iteration, condition, is_needed)
        elif history.first[1] == history.latest[1] or history.first[0] == history.latest[0]:
            # Any two values lie on a line. A third tells a share of the job from a loss.
            yield Stop(reading.iteration + cycle, condition, is_needed)

    def counter_names(self) -> set[str]:
        """The names in conditions on whole numbers."""
        integers = (
            key[0] for key, history in self.histories.items() if type(history.latest[0]) is int and history.varies
        )
        return {name for each in integers for name in re.findall(r"\w+", each.code)}

    def jumped_over(self) -> list[Condition]:
        """Those whose counter, which goes up in ones, has passed the very value that they wait for."""
        counting = {key for (_, key), (slope, _) in self._slopes.items() if 0 < abs(slope) <= 1}
        unmet = (
            (key[0], history) for key, history in self.histories.items() if key in counting and not history.has_flipped
        )
        return [
            each for each, history in unmet if type(history.first[0]) is int and _has_passed(each.operator, history)
        ]

    def undecided(self) -> list[Undecided]:
        """Comparisons that were made after a skip, and always came out the same way."""
        return [
            Undecided(
                file=each.file,
                line=each.line,
                code=each.code,
                test=each.operator,
                varies=history.varies,
                bound=_bound(history),
                is_measured=type(history.latest[0]) is float,
                guarded=list(each.guarded),
                is_unexplored=self.is_unexplored(each),
            )
            for (each, variant), history in self.histories.items()
            if variant is None and history.follows_a_skip and not history.has_flipped and each.operator in OUTCOMES
            if not each.is_soft
        ]


def _bound(history: History) -> float | None:
    """The side that stayed as it was."""
    sides = zip(history.first[::-1], history.latest[::-1], strict=True)
    return next((latest for first, latest in sides if first == latest and math.isfinite(latest)), None)


def _gap(key: Key, reading: Reading) -> float:
    """The quantity that moves towards a flip."""
    gap: float = reading.left if key[0].operator in ("%", "in") else reading.left - reading.right
    return gap


def _flips(symbol: str, earlier: tuple[float, Any], left: float, right: Any) -> bool:
    if symbol == "%":
        return bool(right and left and left % right == 0)
    if symbol == "in":
        return (left in right) != (earlier[0] in earlier[1])
    return bool(OUTCOMES[symbol](left, right) != OUTCOMES[symbol](*earlier))


def _has_passed(symbol: str, history: History) -> bool:
    (first, first_bound), (latest, bound) = history.first, history.latest
    if symbol == "%":
        return bool(bound == first_bound and bound > 1 and latest // bound > first // bound)
    if symbol == "in":
        return any((member - first) * (member - latest) < 0 for member in bound)
    return bool(symbol == "==" and (first - first_bound) * (latest - bound) < 0)


def _target(symbol: str, latest: tuple[float, Any], slope: float, is_integer: bool) -> float | None:
    left, right = latest
    if symbol == "%":
        return (left // right + 1) * right if slope > 0 and right > 1 else None
    if symbol == "in":
        return next((member for member in right[:: 1 if slope > 0 else -1] if (member - left) * slope > 0), None)
    goes_past = symbol in (("<=", ">") if slope > 0 else (">=", "<"))
    return math.copysign(1, slope) if goes_past and is_integer else 0
