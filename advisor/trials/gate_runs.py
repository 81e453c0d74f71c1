"""Makes the runs that the gate compares, each only once."""

import time
from dataclasses import dataclass
from statistics import fmean

from advisor.features.shortening import gate_settings
from advisor.launch.launcher import Launcher
from advisor.model.job import Job
from advisor.model.recording import GateRun
from advisor.model.scouting import Plan


@dataclass(frozen=True)
class Variant:
    """How a run departs from the script as it is."""

    seed_offset: int = 0
    is_repeat: bool = False
    jitter: float = 0
    """Moves each weight by up to this share of itself."""


AS_IT_IS = Variant()


class GateRuns:
    def __init__(self, launcher: Launcher, plan: Plan) -> None:
        self.launcher, self.settings = launcher, gate_settings(plan)
        self.overrides_seeds = False
        self._runs: list[tuple[Job, Variant, GateRun]] = []
        self._durations: list[tuple[Job, float]] = []

    def of(self, job: Job, variant: Variant = AS_IT_IS, patience: float | None = None) -> GateRun:
        recording = next((run for *key, run in self._runs if key == [job, variant]), None)
        if recording is None:
            recording = self._record(job, variant, patience)
            self._runs.append((job, variant, recording))
        return recording

    def override_seeds(self) -> None:
        """For a script that seeds itself from the clock. The runs so far are of no use."""
        self.overrides_seeds, self._runs = True, []

    def has_run(self, job: Job) -> bool:
        return any(known == job for known, *_ in self._runs)

    @property
    def usual_seconds(self) -> float | None:
        return fmean(seconds for _, seconds in self._durations[-2:]) if self._durations else None

    def first_seconds(self, job: Job) -> float:
        return next(seconds for known, seconds in self._durations if known == job)

    def _record(self, job: Job, variant: Variant, patience: float | None) -> GateRun:
        started, settings = time.monotonic(), self.settings | {"jitter": variant.jitter}
        options = {"seed_offset": variant.seed_offset, "override_seeds": self.overrides_seeds}
        with self.launcher.start(job, "gate", settings, **options) as run:
            run.timeout = min(run.timeout, patience or run.timeout)
            run.wait()
            printed = run.output("stdout").replace(str(run.folder), "")
            recording = run.recordings(GateRun)[0].model_copy(update={"printed": printed})
        self._durations.append((job, time.monotonic() - started))
        return recording
