"""Timing runs: a clock on the planned loops, and no hook in torch.

The run is cut into slices. A loop that is ended early has its steady slices weighted up to its full length.
"""

import ctypes
import os
import random
import sys
from time import perf_counter

from ...model.scouting import LIBRARY_LOOP, Timing
from ..hooks import machine
from ..hooks.loops import Observer, Pass
from ..hooks.stepping import count_library_steps
from ..hooks.stopwatch import Stopwatch, new_stopwatch
from ..orders import ClockOrders, LoopTiming
from ..process.channel import Message
from ..process.session import Session


class ClockMode(Observer):
    def __init__(self, session: Session, orders: ClockOrders) -> None:
        self.session, self.alternates = session, orders.alternates
        self.unit, self.paces = orders.unit, orders.loops
        self.ticks = -orders.idle_steps - 1
        self.open_ended, self.open_ended_iterations = set(orders.open_ended), 0
        self.stopwatch: Stopwatch | None = None
        """From the end of the warm-up."""
        self.weights: dict[int, float] = {}
        self.counted_slices = self.units = self.worker_bytes = 0
        self.ready_seconds = 0.0
        if self.unit == LIBRARY_LOOP:
            count_library_steps(session.loops, orders.library_event)
        _shuffle_heap()

    def proceed(self, current: Pass) -> bool:
        pace = self.paces[current.key]
        if current.key == self.unit:
            return self._tick(current, pace)
        if not self.stopwatch:
            if current.done == (pace.warm or 1):
                self._read_workers()
            return pace.warm is None or current.done < pace.warm
        self.open_ended_iterations += current.key in self.open_ended
        if pace.stride and current.done >= 1 and (current.done - 1) % pace.stride == 0:
            self._close_slice(self.stopwatch)
            if current.done == 1:  # the first iteration starts the workers
                current.notes = self.stopwatch.laps
        if current.done != pace.limit or current.notes is None:
            return True
        length = pace.length or current.length()
        if not length or length <= current.done:
            return True
        for index in range(current.notes, self.stopwatch.laps):
            self.weights[index] = self.weights.get(index, 1) * (length - 1) / (current.done - 1)
        return False

    def _tick(self, current: Pass, pace: LoopTiming) -> bool:
        if not current.done and self.ticks >= 0:
            return True  # a new pass: the last one's end has been counted
        self.ticks += 1
        measured = self.ticks - (pace.warm or 0)
        if not self.ticks:  # both sides set up at once, but must not compete from here on
            self.ready_seconds -= self._wait_for_turn()
        elif measured < 0:
            self.session.beat()
        elif measured == 0:
            self._begin_timing()
        elif self.stopwatch and measured % (pace.stride or 1) == 0:
            self._close_slice(self.stopwatch, units=measured, last=measured >= (pace.limit or 0))
        return True

    def _begin_timing(self) -> None:
        self.stopwatch = new_stopwatch()
        if self.stopwatch.can_pause:
            machine.synchronize()
            self._read_workers()
        self.ready_seconds += perf_counter() - self.session.started
        self._go_on(self.stopwatch)

    def _read_workers(self) -> None:
        started = perf_counter()
        self.worker_bytes = max(self.worker_bytes, machine.workers_private_bytes())
        self.ready_seconds -= perf_counter() - started

    def _close_slice(self, stopwatch: Stopwatch, units: int | None = None, last: bool = False) -> None:
        stopwatch.lap(last)
        if units:
            self.counted_slices, self.units = stopwatch.laps, units
        if last:
            if not stopwatch.can_pause:
                self.worker_bytes = max(self.worker_bytes, machine.workers_private_bytes())
            self.session.finish()
        self._go_on(stopwatch)

    def _go_on(self, stopwatch: Stopwatch) -> None:
        if stopwatch.can_pause:
            self._wait_for_turn()
        self.session.beat()
        stopwatch.resume()

    def _wait_for_turn(self) -> float:
        started = perf_counter()
        self.session.beat()
        if self.alternates:
            self.session.channel.send(Message("paused"))
            if not self.session.channel.wait():
                os._exit(1)
        return perf_counter() - started

    def result(self) -> Timing:
        laps = self.stopwatch.seconds()[: self.counted_slices] if self.stopwatch else []
        return Timing(
            slices=[seconds * self.weights.get(index, 1) for index, seconds in enumerate(laps)],
            open_ended_iterations=self.open_ended_iterations,
            units=self.units,
            ready_seconds=self.ready_seconds,
            peak_bytes=machine.peak_resident_bytes() + self.worker_bytes,
            peak_device_bytes=machine.peak_device_bytes(),
        )


def _shuffle_heap() -> None:
    """Forks of one parent share a heap layout, and its luck would not average out over pairs."""
    if sys.platform != "linux":
        return
    libc, chance = ctypes.CDLL(None), random.SystemRandom()
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    blocks = [libc.malloc(int(2 ** chance.uniform(5, 16))) for _ in range(chance.randrange(50, 400))]
    for block in chance.sample(blocks, len(blocks) // 2):
        libc.free(block)


observe = ClockMode
