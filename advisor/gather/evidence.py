"""From a script to the evidence that rules look at."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from advisor.analysis.evidence import Evidence, Probed
from advisor.analysis.memory import Overweight, in_words
from advisor.engine.definition import Rule
from advisor.engine.discovery import collectors_for
from advisor.features.ledger import ledger_of
from advisor.features.profile import profile_of, summary_of
from advisor.gather import environment
from advisor.gather.probing import Prober
from advisor.gather.weighing import SPARE_SHARE
from advisor.launch.run import OutOfMemory
from advisor.model.base import AdvisorError
from advisor.model.memory import HOST
from advisor.model.recording import Profiling
from advisor.model.report import Summary
from advisor.model.weighing import Weighing
from advisor.patching.compose import split_lines
from advisor.patching.project import Project
from advisor.probe.collector import Collector
from advisor_reports.ledger import announcement


def gather_evidence(prober: Prober, trace_file: Path, rules: Sequence[Rule] = ()) -> tuple[Evidence, Summary]:
    """It includes what the collectors that `rules` name have seen."""
    plug_ins = collectors_for(rules)
    try:
        return _gather(prober, trace_file, plug_ins)
    except OutOfMemory as death:
        prober.shrink(death)
    return _gather(prober, trace_file, plug_ins)


def _gather(prober: Prober, trace_file: Path, plug_ins: dict[str, type[Collector[Any]]]) -> tuple[Evidence, Summary]:
    places = {name: (inspect.getfile(kind), kind.__name__) for name, kind in plug_ins.items()}
    scouting, plan = prober.scout()
    if first_ledger := ledger_of(scouting, plan):
        prober.progress(announcement(first_ledger))
    weighing = prober.weigh(plan) if prober.limit_bytes or prober.shortage else None
    limit, overweight = _against_the_limit(prober, weighing) if weighing else (None, None)
    survey, plan = prober.survey(scouting, plan, places)
    project = Project(prober.job.root, [*survey.sources, *survey.configs])
    profiling, trace = (Profiling(), None) if survey.error else prober.profile(plan, trace_file)
    weighing = weighing or (None if survey.error else prober.weigh(plan))
    machine = environment.describe(survey.settings, prober.launcher.tiers[0])
    texts = {file: split_lines(project.text(file)) for file in survey.sources if file in project.files}
    profile = profile_of(plan, scouting, survey, profiling, trace, texts, machine.memory_bytes)
    ledger = ledger_of(scouting, plan, texts, profile.phases, survey.batch_lines, profile.lines)
    profile = profile.model_copy(update={"ledger": ledger, "memory_use": weighing.uses if weighing else []})
    probed = Probed(prober.job, scouting, plan, survey, project, plug_ins, weighing, limit, overweight)
    return Evidence(machine, profile, probed), summary_of(plan, scouting, profile)


def _against_the_limit(prober: Prober, weighing: Weighing) -> tuple[int, Overweight | None]:
    shortage = prober.shortage
    limit = min(filter(None, (prober.limit_bytes, shortage.capacity_bytes if shortage else None)))
    _refuse_below_the_weights(weighing, limit)
    if shortage:
        return limit, Overweight(weighing, limit, shortage.scale, shortage.evaluation_divisor)
    return limit, Overweight(weighing, limit) if weighing.peak_bytes > SPARE_SHARE * limit else None


def _refuse_below_the_weights(weighing: Weighing, limit: int) -> None:
    peaks = weighing.use.peaks if weighing.use else []
    weights = max((peak.kinds.get("weights", 0) for peak in peaks), default=0)
    beside = min((peak.total_bytes - peak.tensor_bytes for peak in peaks), default=0) if weighing.device != HOST else 0
    if weights + beside > limit:
        raise AdvisorError(
            f"The job cannot fit into {in_words(limit)}: its weights alone take {in_words(weights)}"
            + f", and CUDA itself {in_words(beside)}" * (beside > 0)
            + ". That takes a smaller model, weights of fewer bits, or more memory."
        )
