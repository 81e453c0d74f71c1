"""Makes the runs that the gate compares, each only once."""

import contextlib
import time
from dataclasses import dataclass
from statistics import fmean

from advisor.features.shortening import gate_settings
from advisor.launch.launcher import Launcher
from advisor.launch.run import Run, RunFailed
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


AS_IT_IS, REPEAT = Variant(), Variant(is_repeat=True)


class GateRuns:
    def __init__(self, launcher: Launcher, plan: Plan, at_once: int) -> None:
        self.launcher, self.settings, self.at_once = launcher, gate_settings(plan), at_once
        self.on_trial: tuple[Job, float] | None = None
        """The patched job, and the seconds without a step after which it counts as hung."""
        self.overrides_seeds = False
        self._runs: list[tuple[Job, Variant, GateRun]] = []
        self._seconds: list[float] = []

    def of(self, job: Job, variant: Variant = AS_IT_IS) -> GateRun:
        if not self.has_run(job, variant):
            self._runs += self._record([(job, variant)])
        return next(run for *key, run in self._runs if key == [job, variant])

    def prepare(self, wanted: list[tuple[Job, Variant]]) -> None:
        """Make the first few side by side, since nothing in them is timed. One that fails is left to run alone."""
        missing = [each for each in wanted if not self.has_run(*each)][: self.at_once]
        if len(missing) < 2:
            return
        sound = []
        with contextlib.suppress(RunFailed):
            sound = [(job, variant, run) for job, variant, run in self._record(missing) if not run.error]
        self._runs += sound
        self.at_once = self.at_once if len(sound) == len(missing) else 1

    def override_seeds(self) -> None:
        """For a script that seeds itself from the clock. The runs so far are of no use."""
        self.overrides_seeds, self._runs = True, []

    def has_run(self, job: Job, variant: Variant = AS_IT_IS) -> bool:
        return any(key == [job, variant] for *key, _ in self._runs)

    @property
    def usual_seconds(self) -> float | None:
        return fmean(self._seconds[-2:]) if self._seconds else None

    def _record(self, wanted: list[tuple[Job, Variant]]) -> list[tuple[Job, Variant, GateRun]]:
        started, recorded = time.monotonic(), []
        with contextlib.ExitStack() as stack:
            runs = [stack.enter_context(self._start(job, variant)) for job, variant in wanted]
            for (job, variant), run in zip(wanted, runs, strict=True):
                run.wait()
                printed = run.output("stdout").replace(str(run.folder), "")
                recorded.append((job, variant, run.recordings(GateRun)[0].model_copy(update={"printed": printed})))
        self._seconds.append(time.monotonic() - started)
        return recorded

    def _start(self, job: Job, variant: Variant) -> Run:
        options = {"seed_offset": variant.seed_offset, "override_seeds": self.overrides_seeds}
        run = self.launcher.start(job, "gate", self.settings | {"jitter": variant.jitter}, **options)
        if self.on_trial and self.on_trial[0] == job:
            run.timeout = min(run.timeout, self.on_trial[1])
        return run
