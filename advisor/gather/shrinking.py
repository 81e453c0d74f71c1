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

DIVISORS = (2, 4, 8, 16, 64, 256)
ROOM_FOR_PROBES = 0.25
"""Of the memory that grows with the batch."""


class Shortage(Record):
    """A job that does not run at its full size on this machine."""

    died_of: str
    capacity_bytes: int
    divisor: int
    batch_sizes: tuple[int, int]
    forecast: Forecast | None


def shrink(launcher: Launcher, job: Job, death: OutOfMemory, limit_bytes: int | None) -> Shortage:
    launcher.progress("It ran out of memory, so running it with smaller batches")
    last = None
    for divisor, weighing in _smaller(launcher, job):
        last = weighing
        if not weighing.batch_sizes or (weighing.error and not death_of(weighing)):
            break
        capacity, is_smallest = capacity_for(weighing), weighing.batch_sizes[1] == 1
        working = weighing.use.peaks[0].working_bytes if weighing.use else 0
        if not weighing.error and (is_smallest or weighing.peak_bytes + ROOM_FOR_PROBES * working < capacity):
            limit = min(capacity, limit_bytes or capacity)
            return Shortage(
                died_of=str(death).splitlines()[0],
                capacity_bytes=capacity,
                divisor=divisor,
                batch_sizes=weighing.batch_sizes,
                forecast=forecast_from(launcher, job, divisor, weighing, limit),
            )
        if is_smallest:
            break
    raise AdvisorError(f"The script ran out of memory. {death}\n\n{_why_no_size_runs(last)}")


def _smaller(launcher: Launcher, job: Job) -> Iterator[tuple[int, Weighing]]:
    for divisor in DIVISORS:
        try:
            yield divisor, weigh(launcher, replace(job, batch_divisor=divisor), None)
        except OutOfMemory:
            continue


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
