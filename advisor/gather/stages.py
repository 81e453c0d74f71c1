"""A prober that hands over each stage as it ends, and can take up where an earlier one stopped."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from advisor.features.structure import plan_from
from advisor.gather.holding import holding_setup
from advisor.gather.probing import Prober
from advisor.gather.shrinking import Shortage
from advisor.launch.launcher import PRELOADABLE
from advisor.launch.run import OutOfMemory
from advisor.model.job import Job, Tier
from advisor.model.record import Record
from advisor.model.recording import Profiling, Survey
from advisor.model.scouting import Plan, Scouting
from advisor.model.trace import TraceProfile
from advisor.model.weighing import Weighing


class Lessons(Record):
    """What the runs so far have shown about how the script has to be started."""

    job: Job
    notes: list[str]
    uncut_loops: set[str]
    error_without_preview: str | None
    tiers: list[Tier]
    writable: list[str]
    forks: bool
    holds_setup: bool
    shortage: Shortage | None = None


class Stages(Record):
    lessons: Lessons
    scouting: Scouting
    survey: Survey | None = None
    profile: tuple[Profiling, TraceProfile | None] | None = None
    weighing: Weighing | None = None

    @property
    def files(self) -> list[str]:
        return [*self.survey.sources, *self.survey.configs] if self.survey else self.scouting.sources


@dataclass(kw_only=True)
class StagedProber(Prober):
    save: Callable[[Stages], None]
    stages: Stages | None = None
    saved_trace: Path | None = None
    shares_caches: bool = True
    always_weighs: bool = True

    def scout(self) -> tuple[Scouting, Plan]:
        if not self.stages:
            scouting, plan = super().scout()
            self.stages = Stages(lessons=self._lessons(), scouting=scouting)
            self.save(self.stages)
            return scouting, plan
        scouting = self.stages.scouting
        self._recall(self.stages.lessons)
        if scouting.downloads_read:
            self._scout_once(glances=True)  # so that the later runs share what it downloads
        self._prepare_forks(scouting)
        self.launcher.start_forking(self.stages.lessons.forks)
        return scouting, self._plan(scouting)

    def survey(self, scouting: Scouting, plan: Plan, plug_ins: dict[str, tuple[str, str]]) -> tuple[Survey, Plan]:
        if not (self.stages and self.stages.survey):
            survey, plan = super().survey(scouting, plan, plug_ins)
            self._end_stage(survey=survey)
            return survey, plan
        if self.stages.lessons.holds_setup:
            with holding_setup(self.launcher, self.job, scouting, self.notes.append):
                self.progress("Running the set-up, for the trials to start from")
        return self.stages.survey, plan

    def profile(self, plan: Plan, keep_as: Path) -> tuple[Profiling, TraceProfile | None]:
        if not (self.stages and self.stages.profile):
            profile = super().profile(plan, keep_as)
            self._end_stage(profile=profile)
            return profile
        if self.saved_trace and self.stages.profile[1]:
            shutil.copyfile(self.saved_trace, keep_as)
        return self.stages.profile

    def weigh(self, plan: Plan) -> Weighing | None:
        if not (self.stages and self.stages.weighing):
            self._end_stage(weighing=super().weigh(plan))
        return self.stages.weighing if self.stages else None

    def shrink(self, death: OutOfMemory) -> None:
        super().shrink(death)
        self.stages = None

    def _plan(self, scouting: Scouting) -> Plan:
        plan = plan_from(scouting, self.uncut_loops)
        assert plan
        return plan

    def _end_stage(self, **recorded: object) -> None:
        assert self.stages
        self.stages = self.stages.model_copy(update={"lessons": self._lessons(), **recorded})
        self.save(self.stages)

    def _lessons(self) -> Lessons:
        return Lessons(
            job=self.job,
            notes=self.notes,
            uncut_loops=self.uncut_loops,
            error_without_preview=self.error_without_preview,
            tiers=self.launcher.tiers,
            writable=self.launcher.writable,
            forks=self.launcher.forks,
            holds_setup=bool(self.launcher.snapshot),
            shortage=self.shortage,
        )

    def _recall(self, lessons: Lessons) -> None:
        self.job, self.notes, self.uncut_loops = lessons.job, [*lessons.notes], {*lessons.uncut_loops}
        self.error_without_preview, self.shortage = lessons.error_without_preview, lessons.shortage
        self.launcher.tiers, self.launcher.writable = [*lessons.tiers], [*lessons.writable]
        self.launcher.preload(PRELOADABLE[:3])
