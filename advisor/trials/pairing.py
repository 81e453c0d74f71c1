"""Prepares two scripts, of which nothing is known yet, to be timed against each other."""

from collections.abc import Callable

from advisor.gather.probing import Prober
from advisor.launch.launcher import Launcher
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.scouting import Plan, Scouting
from advisor.trials.search.bench import can_alternate
from advisor.trials.timing.pairs import Side, TimedPairs
from advisor.trials.timing.schedule import schedule_for


def timed_pair(launcher: Launcher, jobs: list[Job], progress: Callable[[str], None]) -> TimedPairs:
    scouted: list[tuple[Scouting, Plan]] = []
    as_run: list[Job] = []
    for job in jobs:
        launcher.start_forking(False)
        prober = Prober(launcher, job, progress)
        scouting, plan = prober.scout()
        if scouting.error or prober.job.preview:
            raise AdvisorError(f"{job.target} cannot be timed: {prober.cleaned(scouting.error or 'it needs a GPU.')}")
        scouted.append((scouting, plan))
        as_run.append(prober.job)
    launcher.start_forking(not any(scouting.changed_environment for scouting, _ in scouted))
    plans = [plan for _, plan in scouted]
    by_steps = not all(plan.regular_epochs for plan in plans)
    if _shape(plans[0]) == _shape(plans[1]):
        plans[1] = _timed_like(plans[1], plans[0])  # the same slices on both sides
    workers = max(scouting.workers for scouting, _ in scouted)
    sides = [
        Side(job, schedule_for(plan, workers=workers, by_steps=by_steps))
        for job, plan in zip(as_run, plans, strict=True)
    ]
    alternate = all(can_alternate(launcher, scouting, plan, None) for scouting, plan in scouted)
    return TimedPairs(launcher, sides[0], sides[1], alternate)


def _shape(plan: Plan) -> list[object]:
    return [plan.cycle, plan.regular_epochs, *((loop.role, loop.length, loop.may_cut) for loop in plan.loops.values())]


def _timed_like(plan: Plan, other: Plan) -> Plan:
    loops = {
        key: like.model_copy(update={"site": loop.site})
        for (key, loop), like in zip(plan.loops.items(), other.loops.values(), strict=True)
    }
    return other.model_copy(
        update={"step": plan.step, "epoch": plan.epoch, "loops": loops, "idle_steps": plan.idle_steps}
    )
