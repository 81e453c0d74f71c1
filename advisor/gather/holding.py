"""Runs a slow set-up once more, beside the survey, and holds it for the runs that follow."""

import contextlib
from collections.abc import Callable, Iterator

from advisor.features.fork_point import LateFork, late_fork
from advisor.launch import host
from advisor.launch.launcher import Launcher
from advisor.launch.run import Run
from advisor.launch.snapshot import HeldSetUp
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.scouting import Scouting, Snapshot
from advisor.probe.orders import SnapshotOrders

COPIES_IN_MEMORY = 3.4
"""The snapshot and a pair of fresh runs, with room to spare."""
FORK_SECONDS = 0.3


@contextlib.contextmanager
def holding_setup(launcher: Launcher, job: Job, scouting: Scouting, note: Callable[[str], None]) -> Iterator[None]:
    """The set-up runs during the block, and is the launcher's `snapshot` afterwards."""
    fork = late_fork(scouting, job.root, launcher.forks)
    obstacle = fork and _obstacle(launcher, job, scouting)
    if not fork or obstacle:
        yield
    else:
        with contextlib.ExitStack() as ending:
            run = ending.enter_context(launcher.start(job, SnapshotOrders(point=fork.point)))
            yield
            if not (obstacle := _hold(launcher, job, run, fork)):
                ending.pop_all()
    if fork and obstacle:
        note(f"Each run repeats the set-up, which cannot be kept at {fork.point.file}:{fork.line}: {obstacle}.")


def _obstacle(launcher: Launcher, job: Job, scouting: Scouting) -> str | None:
    if launcher.tiers[0] != "overlay":
        return "that takes the `overlay` isolation"
    if job.ranks > 1 or job.rank_function or job.as_torchrun:
        return "the job runs in several processes"
    if job.is_shrunk:
        return "the job runs with smaller batches than its own"
    if job.preview or launcher.stdin:
        return "this is a preview" if job.preview else "the script is given piped input"
    return "there is too little memory" if COPIES_IN_MEMORY * scouting.peak_bytes > host.available_memory() else None


def _hold(launcher: Launcher, job: Job, run: Run, fork: LateFork) -> str | None:
    try:
        run.wait()
        snapshot = run.recordings(Snapshot)[0]
    except AdvisorError:
        return "it did not reach the end of its set-up"
    if not snapshot.obstacle:
        launcher.snapshot = HeldSetUp(run, job, fork.point, snapshot.called, fork.start_seconds + FORK_SECONDS)
    return snapshot.obstacle
