"""Times two scripts against each other, or sets two saved reports or traces side by side."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, variance

from advisor import folders
from advisor.features.kineto import read_traces
from advisor.jobs import job_for
from advisor.launch.launcher import Launcher
from advisor.model.base import AdvisorError
from advisor.model.comparison import Compared
from advisor.model.job import Job, Tier
from advisor.model.report import Environment, Speedup, Summary
from advisor.model.trace import TraceProfile
from advisor.pairing import timed_pair
from advisor.trials import statistics
from advisor.trials.attempts import Budget
from advisor.trials.timing import SideFailed

PROCESS_LUCK = 0.11
"""How much one process's time varies on a shared machine. The ratio of two then varies by 16%."""


def run_compare(
    before: str,
    after: str,
    budget: float,
    timeout: float,
    isolation: Tier | None,
    progress: Callable[[str], None],
    stdin: int | None = None,
    allowed_hosts: Sequence[str] = (),
) -> Compared:
    saved = [_is_saved(Path(text)) for text in (before, after)]
    if saved[0] != saved[1]:
        raise AdvisorError("Give two scripts, or two saved reports or traces, and not one of each.")
    if all(saved):
        return _compare_saved(Path(before), Path(after))
    jobs, allowed = [_job(before), _job(after)], Budget(budget)
    with Launcher(isolation, timeout, allowed_hosts=allowed_hosts, stdin=stdin, progress=progress) as launcher:
        comparison = timed_pair(launcher, jobs, progress)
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
    notes += [f"Not sent to {each.host}, and so not timed: {each.request}." for each in launcher.traffic.held_back]
    return Compared(verdict=verdict, speedup=measured.speedup if measured else None, measurement=measured, notes=notes)


def _job(text: str) -> Job:
    words = [text] if Path(text).exists() else shlex.split(text) or [text]
    is_module = words[0] == "-m" and len(words) > 1
    return job_for(words[is_module], words[is_module + 1 :], is_module)


def _is_saved(path: Path) -> bool:
    return path.suffix in (".json", ".gz") or path.is_dir()


@dataclass(frozen=True)
class _Saved:
    steps_ms: list[float]
    gpu_busy_share: float | None
    machine: Environment

    @property
    def variance(self) -> float:
        """Of the mean step, relative to it: from step to step, and from the luck of the host's part."""
        within = variance(self.steps_ms) / len(self.steps_ms) / fmean(self.steps_ms) ** 2 if self.steps_ms[1:] else 0
        return within + (PROCESS_LUCK * max(0.2, 1 - (self.gpu_busy_share or 0))) ** 2


def _compare_saved(before: Path, after: Path) -> Compared:
    old, new = _read(before), _read(after)
    differing = [
        f"The {name.replace('_', ' ')} differs: {a} against {b}."
        for name, a in old.machine.model_dump(exclude={"shared_memory_bytes", "isolation"}).items()
        if a != (b := getattr(new.machine, name))
    ]
    notes = [*differing, "Each side is one saved run, so the interval allows for a process's luck."]
    ratio, margin = fmean(old.steps_ms) / fmean(new.steps_ms), math.exp(1.96 * math.sqrt(old.variance + new.variance))
    speedup = Speedup(estimate=ratio, low=ratio / margin, high=ratio * margin)
    return Compared(verdict=statistics.verdict_of(speedup), speedup=speedup, notes=notes)


def _read(path: Path) -> _Saved:
    timed: Summary | TraceProfile
    if path.name == "report.json" or (path / "report.json").exists():
        report = folders.load(path)
        timed, machine = report.summary, report.environment
    else:
        timed = read_traces([path])
        machine = Environment(gpu=timed.device.name if timed.device else None)
    if not timed.step_ms:
        raise AdvisorError(f"{path} has no steps to compare.")
    return _Saved(timed.step_samples_ms or [timed.step_ms], timed.gpu_busy_share, machine)
