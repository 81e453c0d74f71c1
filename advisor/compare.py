"""Times two scripts against each other, or sets two saved reports or traces side by side."""

import math
import shlex
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, variance

from advisor import folders
from advisor.features.kineto import read_traces
from advisor.jobs import job_for
from advisor.launch.launcher import Launcher
from advisor.model.base import AdvisorError
from advisor.model.comparison import Compared
from advisor.model.job import Job, Tier
from advisor.model.report import Environment, Speedup
from advisor.model.scouting import Plan, Scouting
from advisor.probing import Prober
from advisor.trials import statistics
from advisor.trials.attempts import Budget
from advisor.trials.bench import can_alternate
from advisor.trials.schedule import schedule_for
from advisor.trials.timing import Comparison, Side, SideFailed

BETWEEN_PROCESSES = math.log(1.16)
"""The spread of the ratio of two identical runs, one after the other, on a shared machine."""


def run_compare(
    before: str, after: str, budget: float, timeout: float, isolation: Tier | None, progress: Callable[[str], None]
) -> Compared:
    saved = [_is_saved(Path(text)) for text in (before, after)]
    if saved[0] != saved[1]:
        raise AdvisorError("Give two scripts, or two saved reports or traces, and not one of each.")
    if all(saved):
        return _compare_saved(Path(before), Path(after))
    jobs, allowed = [_job(before), _job(after)], Budget(budget)
    with Launcher(isolation, timeout) as launcher:
        comparison = set_up(launcher, jobs, progress)
        progress("Timing them against each other")
        if allowed.left < budget / 2:  # finding the steps took long
            allowed = Budget(budget / 2)
        launcher.deadline = allowed.deadline
        try:
            comparison.run_until_settled(allowed.end)
        except SideFailed as failure:
            raise AdvisorError(f"{(before, after)[failure.side]} could not be timed. {failure}") from failure
        except KeyboardInterrupt:
            if not comparison.pairs:
                raise
    measured = comparison.measurement() if comparison.pairs else None
    verdict = measured.verdict if measured else "inconclusive"
    notes = ["A larger --budget gives more pairs of runs."] if verdict == "inconclusive" else []
    return Compared(verdict=verdict, speedup=measured.speedup if measured else None, measurement=measured, notes=notes)


def set_up(launcher: Launcher, jobs: list[Job], progress: Callable[[str], None]) -> Comparison:
    scouted: list[tuple[Scouting, Plan]] = []
    for job in jobs:
        launcher.start_forking(False)
        prober = Prober(launcher, job, progress)
        scouting, plan = prober.scout()
        if scouting.error or prober.job.preview:
            raise AdvisorError(f"{job.target} cannot be timed: {prober.cleaned(scouting.error or 'it needs a GPU.')}")
        scouted.append((scouting, plan))
    launcher.start_forking(not any(scouting.changed_environment for scouting, _ in scouted))
    plans = [plan for _, plan in scouted]
    by_steps = not all(plan.regular_epochs for plan in plans)
    if _shape(plans[0]) == _shape(plans[1]):
        plans[1] = _timed_like(plans[1], plans[0])  # the same slices on both sides
    workers = max(scouting.workers for scouting, _ in scouted)
    sides = [
        Side(job, schedule_for(plan, workers=workers, by_steps=by_steps)) for job, plan in zip(jobs, plans, strict=True)
    ]
    alternate = all(can_alternate(launcher, scouting, plan, None) for scouting, plan in scouted)
    return Comparison(launcher, sides[0], sides[1], alternate)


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


def _job(text: str) -> Job:
    words = [text] if Path(text).exists() else shlex.split(text) or [text]
    is_module = words[0] == "-m" and len(words) > 1
    return job_for(words[is_module], words[is_module + 1 :], is_module)


def _is_saved(path: Path) -> bool:
    return path.suffix in (".json", ".gz") or path.is_dir()


def _compare_saved(before: Path, after: Path) -> Compared:
    (old, old_machine), (new, new_machine) = _steps(before), _steps(after)
    differing = [
        f"The {name} differs: {a} against {b}."
        for name, a in old_machine.model_dump(exclude={"shared_memory_bytes", "isolation"}).items()
        if a != (b := getattr(new_machine, name))
    ]
    notes = [
        *differing,
        "Each side is one saved run, so the interval allows for a process's luck. Scripts compare finer.",
    ]
    within = sum(variance(steps) / len(steps) / fmean(steps) ** 2 for steps in (old, new) if len(steps) > 1)
    ratio, margin = fmean(old) / fmean(new), math.exp(1.96 * math.sqrt(within + BETWEEN_PROCESSES**2))
    speedup = Speedup(estimate=ratio, low=ratio / margin, high=ratio * margin)
    return Compared(verdict=statistics.verdict_of(speedup), speedup=speedup, notes=notes)


def _steps(path: Path) -> tuple[list[float], Environment]:
    if path.name == "report.json" or (path / "report.json").exists():
        report = folders.load(path)
        steps, mean, machine = report.summary.step_samples_ms, report.summary.step_ms, report.environment
    else:
        trace = read_traces([path])
        steps, mean, machine = (
            trace.step_samples_ms,
            trace.step_ms,
            Environment(gpu=trace.device.name if trace.device else None),
        )
    if not mean:
        raise AdvisorError(f"{path} has no steps to compare.")
    return steps or [mean], machine
