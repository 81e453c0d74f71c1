"""Where the leading run goes next. It runs the whole job if that is quick, and otherwise the steps that matter."""

import math
from dataclasses import dataclass
from time import perf_counter

from .course import Course
from .forecast import Stop

MOST_STEPS = 1500
"""That a run records when it runs a job in full."""
NEEDED_STEPS = 30
"""About what the steps that matter come to. Only time beyond these is spent on others."""
SHORTEST_SKIP_SECONDS = 0.25
"""For evaluation, which is best compared in full."""
UNKNOWN_LENGTH = 20
FAR_AHEAD = 1000
MOST_WAYPOINTS = 32
"""Evenly spread, for schedules that no condition gives away."""


@dataclass(frozen=True)
class Move:
    iterations: float
    """To skip. Infinite means to the end, wherever that is."""
    ends_loop: bool = False


GO_ON = Move(0)


class Itinerary:
    def __init__(self, seconds: float, every_step_seconds: float, deadline: float) -> None:
        """Every step is run if that fits in `every_step_seconds`, and every epoch if that fits in `seconds`."""
        self.seconds, self.every_step_seconds, self.deadline = seconds, every_step_seconds, deadline
        self.started: float | None = None
        self._slowest_step = 0.0
        self._waypoints = 0

    def begin(self) -> None:
        """Time counts from the first work, and not from the start of the set-up."""
        self.started = self.started or perf_counter()

    @property
    def spent(self) -> float:
        return perf_counter() - (self.started or perf_counter())

    def move(self, course: Course, around: list[Course], stops: list[Stop], wished: list[int]) -> Move:
        """`around` are the passes that enclose this one, and `wished` are iterations that a follower needs."""
        if course.kind == "training" and not course.holds_loops:
            self._slowest_step = course.step_seconds
        done, left = course.loop.done, course.iterations_left
        if self._goes_on(course, around, stops):
            return GO_ON
        is_roomy = self.spent + 2 * NEEDED_STEPS * self._slowest_step < self.seconds
        ahead = [stop.iteration for stop in stops if stop.is_needed or is_roomy] + wished
        # The iteration before may work out what the next one uses, such as its learning rate.
        ahead += [iteration - course.cycle for iteration in ahead] * is_roomy
        if left is not None:
            length = done + left
            last = length - course.cycle - left % course.cycle
            has_time = perf_counter() + (2.5 + len({*ahead})) * course.step_seconds < self.deadline
            ahead += [last, *[last - course.cycle] * (is_roomy or (has_time and not around))]
            if is_roomy and not around and course.kind == "training":
                affordable = (self.seconds - self.spent) / max(course.step_seconds, 1e-9)
                self._waypoints = self._waypoints or int(min(MOST_WAYPOINTS, max(1, affordable / 3)))
                ahead += [part * length // self._waypoints for part in range(1, self._waypoints)]
        if nearest := [
            iteration for iteration in ahead if done <= iteration < done + (math.inf if left is None else left)
        ]:
            return Move((min(nearest) - done) // course.cycle * course.cycle)
        if left is not None:
            return GO_ON
        return self._without_an_end(course, around)

    def _goes_on(self, course: Course, around: list[Course], stops: list[Stop]) -> bool:
        passes = math.prod(max(1, _iterations(each) + 1) for each in around)
        left = course.iterations_left
        if left is None:
            ends = [stop.iteration - course.loop.done for stop in stops if not stop.condition.recurs]
            left = max(ends, default=UNKNOWN_LENGTH * course.loop.done if not around else course.loop.done)
        steps = (left + (course.loop.done + left) * (passes - 1)) / course.cycle
        if course.holds_loops:
            return self.spent + steps * course.step_seconds <= self.seconds and steps <= MOST_STEPS / 2
        each = max(course.step_seconds, self.every_step_seconds / MOST_STEPS * (course.kind == "training"))
        if self.spent + steps * each <= self.every_step_seconds:
            return True
        spare = min(self.every_step_seconds / 2, self.seconds - NEEDED_STEPS * self._slowest_step)
        share = max(0, spare - self.spent + course.ran * each) / passes
        if course.kind == "evaluation":
            return left * each < max(SHORTEST_SKIP_SECONDS, self._slowest_step) or course.ran * each < share
        return course.ran * each < share and not course.has_leapt

    def _without_an_end(self, course: Course, around: list[Course]) -> Move:
        if not course.is_endless:
            return Move(math.inf)
        if around:  # an episode, or batches fetched by hand
            return Move(0, ends_loop=perf_counter() - course.entered > self.seconds / 4)
        return Move(0, ends_loop=True) if course.steps > FAR_AHEAD else Move(FAR_AHEAD * course.cycle)


def _iterations(course: Course) -> int:
    left = course.iterations_left
    return UNKNOWN_LENGTH if left is None else left
