"""Everything that a rule may look at. Asking for what was not recorded ends the rule as `not measured`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar, cast, get_type_hints

import libcst as cst
from pydantic import TypeAdapter

from advisor.analysis.flow.periods import Period, callbacks, during
from advisor.analysis.flow.program import Program
from advisor.analysis.flow.things import Place
from advisor.analysis.memory import Overweight
from advisor.features.line_times import LineShare, line_shares
from advisor.model.base import Edit, Site
from advisor.model.job import Job
from advisor.model.profile import Profile
from advisor.model.recording import Framework, Gpu, Operation, Settings, Survey
from advisor.model.report import Cost, Environment
from advisor.model.scouting import TRAINER_LOOPS, Plan, Scouting
from advisor.model.trace import GpuProfile, OperatorTime, TraceProfile
from advisor.model.weighing import Weighing
from advisor.patching.origins import Origins
from advisor.patching.project import Project
from advisor.patching.source import Source
from advisor.probe.collector import Collector

T = TypeVar("T")
NO_CUPTI = "the profiler saw no GPU events, so CUPTI is probably missing"


class NotApplicable(Exception):
    """The script has nothing that the rule is about."""


class NotMeasured(Exception):
    """The rule's evidence cannot be had on this machine, or from this input."""


class CollectorFailed(Exception):
    """The rule asked for evidence whose collector raised an error."""


@dataclass(frozen=True)
class Probed:
    """The records of a live check."""

    job: Job
    scouting: Scouting
    plan: Plan
    survey: Survey
    project: Project
    plug_ins: Mapping[str, type[Collector[Any]]] = field(default_factory=dict)
    weighing: Weighing | None = None
    limit_bytes: int | None = None
    """On the memory of the device that computes."""
    overweight: Overweight | None = None


@dataclass(frozen=True)
class Evidence:
    environment: Environment
    profile: Profile
    probed: Probed | None = None
    """None when there is only a trace."""

    @property
    def live(self) -> Probed:
        return _needed(self.probed, "a trace does not show this: run `advisor check`")

    @property
    def job(self) -> Job:
        return self.live.job

    @property
    def plan(self) -> Plan:
        return self.live.plan

    @property
    def survey(self) -> Survey:
        survey = self.live.survey
        return cast(Survey, _PartialSurvey(survey)) if survey.failed_collectors else survey

    def collected(self, name: str) -> Any:
        """The record of a collector, of the type that its `result` declares."""
        survey = self.live.survey
        if name in survey.failed_collectors or name in Survey.model_fields:
            return getattr(self.survey, name)
        if name not in self.live.plug_ins:
            raise CollectorFailed(f"no collector `{name}` ran: it has to be installed, and among the rule's `needs`")
        record_type = get_type_hints(self.live.plug_ins[name].result).get("return", Any)
        return TypeAdapter(record_type).validate_python(survey.from_plug_ins[name])

    @property
    def overweight(self) -> Overweight:
        """For a job that has to be made to fit."""
        if not (self.probed and self.probed.overweight):
            has_limit = self.probed and self.probed.limit_bytes
            raise NotApplicable("the job fits into its memory" if has_limit else "it is for a check with `--memory`")
        return self.probed.overweight

    @property
    def project(self) -> Project:
        return self.live.project

    @property
    def entry(self) -> Source:
        return self.project.source(self.survey.entry)

    @property
    def settings(self) -> Settings:
        return _needed(self.survey.settings, "no model was called")

    @property
    def trace(self) -> TraceProfile:
        return _needed(self.profile.trace, "the profiler gave no trace")

    @property
    def gpu(self) -> Gpu:
        """The GPU that the script uses."""
        if self.settings.gpu_available and not self.settings.gpu:
            raise NotApplicable("the script does not use the GPU")
        return _needed(self.settings.gpu, "needs a GPU, and this machine has none")

    @property
    def gpu_profile(self) -> GpuProfile:
        if self.probed and self.gpu:
            return _needed(self.trace.gpu, NO_CUPTI)
        return _needed(self.trace.gpu, "the trace has no GPU events")

    @property
    def operators(self) -> list[OperatorTime]:
        """With shares of the time on the device that computes. A GPU's cannot be told from the host's."""
        if self.probed and self.settings.gpu:
            _needed(self.trace.gpu, NO_CUPTI)
        return self.trace.operators

    @property
    def on_cpu(self) -> bool:
        """False in a preview, whose script is meant for a GPU."""
        uses_gpu = self.settings.gpu or self.survey.preview
        return all(model.device == "cpu" for model in self.survey.models) and not uses_gpu

    @property
    def framework(self) -> Framework | None:
        """What runs the model and owns choices such as its precision, if not the script itself."""
        return next(iter(self.survey.frameworks), None) if self.probed else None

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.project, self.survey, self.job.arguments)

    @cached_property
    def program(self) -> Program:
        return Program(self.project, self.survey.executed)

    @cached_property
    def training(self) -> Period:
        """The code that may run in the loops over epochs and steps."""
        sites = [loop.site for loop in self.plan.loops.values() if loop.site and loop.role != "outer"]
        loops = [Place(self.source(site), self.source(site).statement_at(site.line)) for site in sites]
        is_driven = self.plan.loops[self.plan.step].site is None
        return during(self.program, loops, callbacks(self.program) if is_driven else ())

    @property
    def step_site(self) -> Site:
        """The loop over steps, or the place that starts it in a library."""
        stacks = [call.stack for call in self.survey.backwards] + [call.stack for call in self.survey.forwards]
        if self.plan.step in TRAINER_LOOPS and self.survey.backwards and stacks[0]:
            return stacks[0][0]
        fallback = next((stack[-1] for stack in stacks if stack), Site(file=self.survey.entry, line=1))
        return self.plan.loops[self.plan.step].site or fallback

    @property
    def step_ms(self) -> float:
        if self.probed:
            return 1000 * self.plan.step_seconds
        return _needed(self.trace.step_ms or self.trace.window_ms, "the trace is empty")

    def source(self, site: Site) -> Source:
        return self.project.source(site.file)

    def ran(self, file: str, lines: Iterable[int]) -> bool:
        return not set(lines).isdisjoint(self.survey.executed.get(file, ()))

    def in_unrun_code(self, edits: Iterable[Edit]) -> list[Edit]:
        """The edits that touch a statement which the probe did not run."""

        def is_unrun(edit: Edit) -> bool:
            source = self.project.source(edit.file)
            parts = (part for part in source.find(cst.BaseSmallStatement) if source.span(part)[0] < edit.end)
            return any(not self.program.ran(Place(source, p)) for p in parts if edit.start <= source.span(p)[1])

        return [edit for edit in edits if is_unrun(edit)]

    def cost(self, share: float, is_bound: bool = False) -> Cost:
        return Cost(share=share, ms_per_step=share * self.step_ms, is_bound=is_bound)

    def phase_share(self, phase: str) -> float:
        """The share of a step in `data`, `forward`, `backward` or `update`."""
        return fmean(step.phases[phase] for step in self.plan.steady) / self.plan.step_seconds

    def line_share(self, file: str, lines: Iterable[int]) -> float:
        """The share of a step spent on some lines, with all that they call."""
        return min(1.0, sum(self._line_shares[file, n].whole for n in set(lines) if (file, n) in self._line_shares))

    def own_share(self, file: str, line: int) -> float:
        """The share of a step spent on a line, without the user's functions that it calls."""
        return self._line_shares[file, line].own if (file, line) in self._line_shares else 0.0

    @cached_property
    def _line_shares(self) -> dict[tuple[str, int], LineShare]:
        return line_shares(self.plan, self.survey.lines)

    def operator_share(self, *parts: str) -> float:
        """The share of operator time in operators whose name holds one of `parts`."""
        return sum(op.share for op in self.operators if any(part in op.name.lower() for part in parts))

    def operations_on(self, file: str, lines: Iterable[int]) -> list[Operation]:
        wanted = set(lines)
        return [op for op in self.survey.operations if op.site.file == file and op.site.line in wanted]


class _PartialSurvey:
    """A rule must not take what a failed collector left for all that there is."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def __getattr__(self, name: str) -> Any:
        if error := self._survey.failed_collectors.get(name):
            raise CollectorFailed(error)
        return getattr(self._survey, name)


def _needed(value: T | None, reason: str) -> T:
    if value is None:
        raise NotMeasured(reason)
    return value
