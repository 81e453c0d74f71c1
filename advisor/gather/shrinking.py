"""Finds the largest batch at which a script that died of memory runs, and predicts what it needs at its own."""

from collections.abc import Iterator
from dataclasses import replace

from advisor.features.forecast import forecast
from advisor.gather.weighing import capacity_for, death_of, weigh
from advisor.launch.launcher import Launcher
from advisor.launch.run import OutOfMemory
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.memory import Forecast
from advisor.model.record import Record
from advisor.model.weighing import Weighing
from advisor_reports.memory import holders_in_words

DIVISORS = (1, 2, 4, 8, 16, 64, 256)
EVALUATION_DIVISORS = (1, 8, 64, 512)
ROOM_FOR_PROBES = 0.25
"""Of the memory that grows with the batch."""


class Shortage(Record):
    """A job that does not run at its full size on this machine."""

    died_of: str
    capacity_bytes: int
    divisor: int
    evaluation_divisor: int
    batch_sizes: tuple[int, int] | None
    """The script's own and the one that runs, unless only its evaluation was too large."""
    forecast: Forecast | None

    @property
    def scale(self) -> float:
        return self.batch_sizes[0] / self.batch_sizes[1] if self.batch_sizes else 1

    def in_words(self) -> str:
        own, used = [], []
        if self.batch_sizes:
            own, used = [f"its batches of {self.batch_sizes[0]}"], [f"batches of {self.batch_sizes[1]}"]
        if self.evaluation_divisor > 1:
            own.append("its evaluation as it is")
            used.append(f"an evaluation that calls the model in {self.evaluation_divisor} parts")
        return (
            f"The script does not run here with {', nor with '.join(own)}. "
            f"Times, the ledger and the holders of memory are those of {' and of '.join(used)}."
        )


def shrink(launcher: Launcher, job: Job, death: OutOfMemory, limit_bytes: int | None) -> Shortage:
    launcher.progress("It ran out of memory, so running it with smaller batches")
    last = None
    for smaller, weighing in _ever_smaller(launcher, job):
        last, sizes = weighing, weighing.batch_sizes
        if weighing.error and not death_of(weighing):
            break
        capacity, is_smallest = capacity_for(launcher, weighing), not sizes or sizes[1] == 1
        working = weighing.use.peaks[0].working_bytes if weighing.use else 0
        has_room = weighing.peak_bytes + ROOM_FOR_PROBES * working < capacity
        if not weighing.error and (sizes or smaller.evaluation_divisor > 1) and (is_smallest or has_room):
            limit, is_split = min(capacity, limit_bytes or capacity), smaller.evaluation_divisor > 1
            return Shortage(
                died_of=str(death).splitlines()[0],
                capacity_bytes=capacity,
                divisor=smaller.batch_divisor,
                evaluation_divisor=smaller.evaluation_divisor,
                batch_sizes=sizes,
                forecast=None if is_split else forecast_from(launcher, job, smaller.batch_divisor, weighing, limit),
            )
    raise AdvisorError(f"The script ran out of memory. {death}\n\n{_why_no_size_runs(last)}")


def _ever_smaller(launcher: Launcher, job: Job) -> Iterator[tuple[Job, Weighing]]:
    """Each run shrinks the part that the one before died in. A kill does not tell where, so batches go first."""
    batches, evaluations, was_killed = list(DIVISORS), list(EVALUATION_DIVISORS), False
    while batches and evaluations:
        smaller = replace(job, batch_divisor=batches[0], evaluation_divisor=evaluations[0])
        try:
            weighing = weigh(launcher, smaller, None)
        except OutOfMemory:
            was_killed = True
            batches.pop(0)
        else:
            yield smaller, weighing
            sizes, was_killed = weighing.batch_sizes, False
            in_evaluation = weighing.error and weighing.loads and weighing.loads[-1].moment == "evaluation"
            if in_evaluation and evaluations[1:]:
                evaluations.pop(0)
            elif in_evaluation and batches[0] == 1:  # parts are no help, but its loader's batches may be
                batches, evaluations = batches[1:], [1]
            elif batches[0] > 1 and (not sizes or sizes[1] == 1):
                return
            else:
                batches.pop(0)
        if was_killed and not batches and evaluations[1:]:
            batches, evaluations = [1], evaluations[1:]


def forecast_from(launcher: Launcher, job: Job, divisor: int, largest: Weighing, limit_bytes: int) -> Forecast | None:
    runs = [largest]
    while len(runs) < 3 and (sizes := runs[-1].batch_sizes) and sizes[1] > 1 and not runs[-1].error:
        runs.append(weigh(launcher, replace(job, batch_divisor=divisor * 2 ** len(runs)), None))
    return forecast([each for each in runs if not each.error], limit_bytes)


def _why_no_size_runs(last: Weighing | None) -> str:
    elsewhere = "On a machine where it does run, `advisor check --memory SIZE` can prove a patch that fits into SIZE."
    if not last:
        return f"It was killed with the smallest batches too. {elsewhere}"
    if last.error and not death_of(last):
        why = f"With smaller batches it fails in another way: {last.error.strip().splitlines()[-1][:300]}"
    elif not last.use:
        why = "That happens in its set-up, before any model is called."
    elif last.batch_sizes:
        why = f"It does not run with batches of {last.batch_sizes[1]} either, so a smaller batch is no cure."
    else:
        why = "No batch size was found that could be made smaller, so nothing can be compared with the original."
    held = f"\n{holders_in_words(last.use)}" if last.use and death_of(last) else ""
    return f"{why}{held}\n{elsewhere}"
