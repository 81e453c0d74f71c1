"""Times two versions of a script against each other, in fresh pairs of processes."""

import contextlib
import math
import re
import time
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from advisor.launch.launcher import Launcher
from advisor.launch.run import GivenUp, OutOfTime, Run, RunFailed
from advisor.model.job import Job
from advisor.model.report import Measurement
from advisor.model.scouting import Timing
from advisor.trials.timing import statistics
from advisor.trials.timing.schedule import Schedule

MOST_PAIRS = 24
CLEARLY_SLOWER = 3
CROWDED = re.compile("out of memory|busy or unavailable|_ALLOC_FAILED|_NOT_INITIALIZED|CUDNN_STATUS_INTERNAL_ERROR")
"""How a run fails when another has taken the GPU or the memory that it needs."""


class SideFailed(Exception):
    """One of the two versions crashed, hung or was killed."""

    def __init__(self, side: int, reason: str, error: str = "") -> None:
        super().__init__(reason)
        self.side, self.may_be_crowded = side, bool(CROWDED.search(error))


@dataclass(frozen=True)
class Side:
    job: Job
    schedule: Schedule
    patience: float | None = None
    """Seconds without a step after which it counts as hung, if less than the user's timeout."""
    compiles: bool = False
    leeway: float | None = None
    """In a race: the seconds that it may take beyond several times the other side's turn, before it has lost."""


@dataclass(frozen=True)
class TimedRun:
    timing: Timing
    memory_bytes: int

    @property
    def slices(self) -> list[float]:
        return [seconds / self.timing.units for seconds in self.timing.slices]


@dataclass
class TimedPairs:
    launcher: Launcher
    before: Side
    after: Side
    alternate: bool
    """Both alive and taking turns by slices. Otherwise one runs after the other."""
    first_starts: list[tuple[Job, float]] = field(default_factory=list)
    """For each version that compiles, the seconds to its first steady step in the run that filled torch's cache."""
    fewest: int = statistics.CLAIM_PAIRS
    first_before: Job | None = None
    """For the first pair alone, since forks of one snapshot share their luck: the original, as such a fork."""
    pairs: list[tuple[TimedRun, TimedRun]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @property
    def logs(self) -> list[float]:
        return statistics.log_ratios([statistics.Slices(a.slices, b.slices) for a, b in self.pairs])

    def add_pair(self) -> None:
        self._fill_cache()
        started = time.monotonic()
        order = [0, 1] if len(self.pairs) % 2 == 0 else [1, 0]
        try:
            results = self._alternating(order) if self.alternate else self._in_turn(order)
        except SideFailed as failure:
            if not (self.alternate and failure.may_be_crowded):
                raise
            self.alternate, started = False, time.monotonic()
            results = self._in_turn(order)
            self.launcher.fits_two_runs = False
        self.pairs.append((results[0], results[1]))
        self.seconds.append(time.monotonic() - started)

    def _fill_cache(self) -> None:
        """Otherwise compiling would be charged to whichever version happens to be new."""
        for index, side in enumerate((self.before, self.after)):
            if side.compiles and all(job != side.job for job, _ in self.first_starts):
                with self._start(index, alone=True) as run:
                    self._advance(run, index, {})
                    self.first_starts.append((side.job, _result(run, index).timing.ready_seconds))

    def _one_off_seconds(self) -> float:
        """Where only `after` compiles, what counts is the one start of the check that met an empty cache."""
        cold = [seconds for _, seconds in self.first_starts[:1] if self.after.compiles and not self.before.compiles]
        return median(max([b.timing.ready_seconds, *cold]) - a.timing.ready_seconds for a, b in self.pairs)

    def run_until_settled(self, until: float, only_a_gain: bool = False) -> None:
        """Take pairs for a claim, while another one fits before `until`."""
        with contextlib.suppress(OutOfTime):
            while len(self.pairs) < MOST_PAIRS and not statistics.is_settled(self.logs, self.fewest):
                if only_a_gain and statistics.is_hopeless(self.logs):
                    return
                if len(self.pairs) >= 2 and time.monotonic() + fmean(self.seconds) > until:
                    return
                self.add_pair()

    def measurement(self) -> Measurement:
        logs, (before, after) = self.logs, zip(*self.pairs, strict=True)
        before_ms = 1000 * median(sum(result.slices) for result in before)
        return Measurement(
            verdict=statistics.verdict(logs),
            speedup=statistics.speedup(logs),
            pairs=len(logs),
            unit=self.before.schedule.unit,
            before_ms=before_ms,
            after_ms=before_ms / math.exp(fmean(logs)),
            before_memory_bytes=int(median(result.memory_bytes for result in before)),
            after_memory_bytes=int(median(result.memory_bytes for result in after)),
            before_gpu_memory_bytes=before[0].timing.peak_device_bytes,
            after_gpu_memory_bytes=after[0].timing.peak_device_bytes,
            one_off_seconds=self._one_off_seconds(),
        )

    def _start(self, index: int, alone: bool) -> Run:
        side = (self.before, self.after)[index]
        job = self.first_before if self.first_before and not (index or self.pairs) else side.job
        run = self.launcher.start(job, replace(side.schedule.orders, alternates=not alone))
        run.timeout = min(run.timeout, side.patience or run.timeout)
        return run

    def _in_turn(self, order: list[int]) -> dict[int, TimedRun]:
        results, turns = {}, dict[int, float]()
        for index in order:
            with self._start(index, alone=True) as run:
                self._advance(run, index, turns)
                results[index] = _result(run, index)
        return results

    def _alternating(self, order: list[int]) -> dict[int, TimedRun]:
        with contextlib.ExitStack() as stack:
            waiting, results = dict[int, Run](), dict[int, TimedRun]()
            turns: dict[int, float] = {}

            def take_turn(index: int, run: Run) -> None:
                if self._advance(run, index, turns):
                    run.pause()
                    waiting[index] = run
                else:
                    waiting.pop(index, None)
                    results[index] = _result(run, index)
                    run.end()

            for index, run in [(index, stack.enter_context(self._start(index, alone=False))) for index in order]:
                take_turn(index, run)
            while waiting:
                turns.clear()
                for index in (index for index in order if index in waiting):
                    waiting[index].resume()
                    take_turn(index, waiting[index])
            return results

    def _advance(self, run: Run, index: int, turns: dict[int, float]) -> bool:
        """True if it has paused. `turns` has what each side took for this part of the run."""
        started, leeway, others = time.monotonic(), (self.before, self.after)[index].leeway, turns.get(1 - index)
        limit = math.inf if leeway is None or others is None else CLEARLY_SLOWER * others + leeway
        run.given_up_at = started + limit
        try:
            state = run.wait()
        except GivenUp:
            reason = f"It was stopped after {limit:.1f} s of work that took {others:.1f} s without it."
            raise SideFailed(index, reason) from None
        except RunFailed as error:
            raise SideFailed(index, str(error).splitlines()[0], str(error)) from error
        turns[index] = time.monotonic() - started
        return state == "paused"


def _result(run: Run, side: int) -> TimedRun:
    timings = run.recordings(Timing)
    if error := timings[0].error:
        raise SideFailed(side, f"It crashed: {error.strip().splitlines()[-1][:300]}", error)
    if not (timings[0].units and timings[0].slices):
        raise SideFailed(side, "It ended before a steady step could be timed.")
    return TimedRun(timings[0], sum(timing.peak_bytes for timing in timings))
