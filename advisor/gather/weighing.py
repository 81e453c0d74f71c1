"""Runs that show who holds a job's memory, or whether the job stays under a limit."""

import math
import re
from dataclasses import replace

from advisor.launch import host
from advisor.launch.launcher import Launcher
from advisor.launch.run import OutOfMemory
from advisor.model.job import Job
from advisor.model.memory import HOST
from advisor.model.scouting import Outcome, Plan
from advisor.model.weighing import Weighing
from advisor.probe.orders import WeighOrders

OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|out of memory|DefaultCPUAllocator|_ALLOC_FAILED|^[\w.]*MemoryError|std::bad_alloc"
    r"|Cannot allocate memory|is killed by signal: Killed",
    re.MULTILINE,
)
BRIEF_SECONDS, EVERY_STEP_SECONDS, EVERY_EPOCH_SECONDS, LONGEST_SECONDS = 1.5, 2, 4, 150
SPARE_SHARE = 0.97
"""Of a limit. Two runs of one script differ by some megabytes."""


def death_of(run: Outcome) -> str | None:
    """The error's own words, if the run died of memory."""
    lines = (run.error or "").splitlines()
    message = [line for line in lines if not line.startswith((" ", "Traceback"))][-3:]
    return next((line[:400] for line in reversed(message) if OUT_OF_MEMORY.search(line)), None)


def weigh(
    launcher: Launcher, job: Job, plan: Plan | None, *, is_brief: bool = False, is_bare: bool = False
) -> Weighing:
    """A brief run may stop before the script's end. A bare one follows no tensor, so its peak is the script's own."""
    # Ranks have to end at the same step, and their clocks differ.
    by_the_clock, by_the_count = (BRIEF_SECONDS, 0) if is_brief else (LONGEST_SECONDS, math.inf)
    orders = WeighOrders(
        role="leader",
        tape="",
        wishes="",
        is_followed_live=False,
        fixes_draws=False,
        makes_up_steps=True,
        jitter=0,
        changed_lines={},
        changed_files=[],
        uncut_loops=plan.uncut_loops if plan else [],
        uncut_evaluation=not is_brief and bool(plan and _evaluates_quickly(plan)),
        seconds=0 if is_brief else EVERY_EPOCH_SECONDS,
        every_step_seconds=0 if is_brief else EVERY_STEP_SECONDS,
        limit_seconds=launcher.timeout + LONGEST_SECONDS,
        step=plan.step if plan else None,
        carrying=[],
        follows_tensors=not is_bare,
        is_thorough=not is_brief,
        working_seconds=by_the_clock if job.ranks == 1 else by_the_count,
    )
    with launcher.start(job, orders) as run:
        run.wait()
        ranks = run.recordings(Weighing)
    peaks = [each.peak_bytes for each in ranks]
    peak = max(sum(peaks), run.guard.peak_bytes) if ranks[0].device == HOST else max(peaks)
    return ranks[0].model_copy(update={"peak_bytes": peak})


def _evaluates_quickly(plan: Plan) -> bool:
    """Then it is run in full, since it may keep something of every batch."""
    beside = [loop for loop in plan.loops.values() if loop.role == "beside"]
    return all(loop.seconds * (loop.length or math.inf) < EVERY_EPOCH_SECONDS for loop in beside)


def under_limit(launcher: Launcher, job: Job, plan: Plan | None, device: str, limit_bytes: int) -> Weighing:
    """At its full size, from a fresh start. Raises `OutOfMemory` unless it stays under the limit."""
    limits = (limit_bytes, None) if device == HOST else (None, limit_bytes)
    held = replace(job.at_full_size(), forks_late=False, host_limit_bytes=limits[0], card_limit_bytes=limits[1])
    weighing = weigh(launcher, held, plan, is_bare=True)
    if death := death_of(weighing):
        raise OutOfMemory(death)
    if weighing.peak_bytes > SPARE_SHARE * limit_bytes:
        raise OutOfMemory(f"It took {weighing.peak_bytes / 1e6:,.0f} MB, which leaves nothing to spare.")
    return weighing


def capacity_for(launcher: Launcher, weighing: Weighing) -> int:
    """What the machine has for the job. Ask while no run is going."""
    if weighing.device != HOST:
        return weighing.capacity_bytes or 0
    return min(weighing.capacity_bytes or host.total_memory(), host.available_memory() + launcher.preloaded_bytes())
