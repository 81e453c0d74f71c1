"""Sets two saved reports or traces side by side. Nothing is run."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, variance

from advisor.features.kineto import read_traces
from advisor.model.base import AdvisorError
from advisor.model.comparison import Compared
from advisor.model.report import Environment, Speedup, Summary
from advisor.model.trace import TraceProfile
from advisor.store import folders
from advisor.trials.timing import statistics

PROCESS_LUCK = 0.11
"""How much one process's time varies on a shared machine. The ratio of two then varies by 16%."""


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


def compare_saved(before: Path, after: Path) -> Compared:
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
