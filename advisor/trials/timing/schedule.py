"""What a timing run does: how long it warms up, how it is sliced, and where loops are cut."""

import math
from dataclasses import dataclass
from typing import Literal

from advisor.features.shortening import OTHER_ITERATIONS, SLOW_STEP_SECONDS, library_event
from advisor.model.scouting import LoopPlan, Plan
from advisor.probe.orders import ClockOrders, LoopTiming

SLICE_SECONDS = 0.06
MOST_PREFETCHED = 4
SHORTEST_RUN_SECONDS, LONGEST_RUN_SECONDS = 0.5, 2.0
GROWING_EPOCH_SECONDS = 4.0
"""Where steps slow down as an epoch goes on, its start says little, so an epoch up to this long is run in full."""


@dataclass(frozen=True)
class Schedule:
    unit: Literal["epoch", "step"]
    orders: ClockOrders
    seconds: float
    """What one run is expected to take."""


def schedule_for(
    plan: Plan,
    start_seconds: float = 0,
    pace: float = 1.0,
    workers: int = 0,
    by_steps: bool = False,
) -> Schedule:
    """A run that is slow to start is timed for longer. `pace` is this version's time over the original's.

    Workers deliver batches in rounds, and a slice covers whole rounds.
    """
    seconds = min(max(SHORTEST_RUN_SECONDS, start_seconds / 3), max(LONGEST_RUN_SECONDS, min(start_seconds / 6, 6)))
    planner = _Planner(plan, pace, workers, seconds)
    by_epochs = bool(plan.regular_epochs and not by_steps)
    unit, loops = (plan.epoch, planner.by_epochs()) if by_epochs else (plan.step, planner.by_steps())
    open_ended = [key for key, loop in plan.loops.items() if key != unit and not loop.length]
    orders = ClockOrders(
        unit=unit or plan.step,
        loops=loops,
        idle_steps=plan.idle_steps,
        lead_in=plan.lead_in,
        library_event=library_event(plan),
        open_ended=open_ended,
    )
    return Schedule("epoch" if by_epochs else "step", orders, planner.expected)


@dataclass
class _Planner:
    plan: Plan
    pace: float
    workers: int
    seconds: float
    expected: float = 0

    def by_steps(self) -> dict[str, LoopTiming]:
        step, cycle = self.plan.loops[self.plan.step], self.plan.cycle
        # During a slow first step the workers get as far ahead as they may, and those batches would be free.
        warm = max(self._warm(step), self.workers * (MOST_PREFETCHED if self.plan.tunes_each_shape else 1) + 1)
        last = self.plan.tunes_each_shape
        available = max(cycle, (self._steps_at_hand() or 10**9) - warm - self.plan.idle_steps - last)
        stride = min(self._stride(step), cycle * max(1, available // 3 // cycle))
        limit = stride * max(1, min(self._slices(step, stride, self.seconds), available // stride))
        self.expected += (warm + limit) * step.seconds * self.pace
        others = {key: self._unsampled(loop) for key, loop in self.plan.loops.items() if loop.role == "inner"}
        beside = {
            key: LoopTiming(self._warm(loop)) for key, loop in self.plan.loops.items() if self._is_evaluation(loop)
        }
        return others | beside | {self.plan.step: LoopTiming(warm, stride, limit)}

    def _steps_at_hand(self) -> int | None:
        """Where there are regular epochs, a run by steps stays within the first."""
        return self.plan.steps_per_epoch if self.plan.regular_epochs else self.plan.job_steps

    def by_epochs(self) -> dict[str, LoopTiming]:
        assert self.plan.epoch and self.plan.epoch_seconds
        epoch = self.plan.epoch_seconds * self.pace
        runs_in_full = epoch <= (GROWING_EPOCH_SECONDS if self.plan.slows_down else 1.3 * self.seconds)
        rounds = max(1, min(round(self.seconds / epoch), (self.plan.epochs or 10**9) - 1))
        stride = max(1, min(round(SLICE_SECONDS / epoch), rounds // 3))
        paces = {self.plan.epoch: LoopTiming(1, stride, rounds // stride * stride)}
        for key, loop in self.plan.loops.items():
            if loop.role == "inner":
                paces[key] = self._unsampled(loop)
            elif loop.role in ("step", "beside") or (loop.role == "between" and loop.was_cut):
                paces[key] = self._sampled(loop, epoch, runs_in_full, rounds)
        return paces

    def _sampled(self, loop: LoopPlan, epoch: float, runs_in_full: bool, rounds: int) -> LoopTiming:
        stride, length = self._stride(loop), loop.length or 0
        limit = 1 + stride * self._slices(loop, stride, self.seconds * length * loop.seconds * self.pace / epoch)
        cut = loop.may_cut and not runs_in_full and limit < length
        must_see_its_end = self.plan.tunes_each_shape and not cut
        warm = self._warm(loop) if loop.may_cut and not must_see_its_end else None
        self.expected += ((warm or length) + rounds * (limit if cut else length)) * loop.seconds * self.pace
        sliced = cut or (loop.length and epoch > 2 * SLICE_SECONDS)
        return LoopTiming(
            warm, stride if sliced else None, limit if cut else None, None if loop.tells_length else loop.length
        )

    def _unsampled(self, loop: LoopPlan) -> LoopTiming:
        if not loop.may_cut:
            return LoopTiming(None)
        return LoopTiming(2, OTHER_ITERATIONS - 1, OTHER_ITERATIONS, loop.length)

    def _is_evaluation(self, loop: LoopPlan) -> bool:
        return loop.role == "beside" and loop.may_cut and loop.was_cut

    def _warm(self, loop: LoopPlan) -> int:
        cycle = self.plan.cycle if loop.role == "step" else 1
        return (
            cycle if loop.seconds * self.pace > SLOW_STEP_SECONDS or cycle > 2 else cycle * (2 + (loop.seconds < 0.05))
        )

    def _stride(self, loop: LoopPlan) -> int:
        group = math.lcm(self.plan.cycle if loop.role == "step" else 1, max(1, self.workers))
        return group * math.ceil(SLICE_SECONDS / (group * loop.seconds * self.pace))

    def _slices(self, loop: LoopPlan, stride: int, seconds: float) -> int:
        each = stride * loop.seconds * self.pace
        fewest = (4 if loop.role == "step" else 2) // (2 if each > SLOW_STEP_SECONDS / 2 else 1)
        return max(fewest, round(seconds / each))
