"""From a script to the evidence that rules look at."""

import inspect
from collections.abc import Sequence
from pathlib import Path

from advisor.analysis.evidence import Evidence, Probed
from advisor.engine.definition import Rule
from advisor.engine.discovery import collectors_for
from advisor.features.ledger import ledger_of
from advisor.features.profile import profile_of, summary_of
from advisor.gather import environment
from advisor.gather.probing import Prober
from advisor.model.recording import Profiling
from advisor.model.report import Summary
from advisor.patching.compose import split_lines
from advisor.patching.project import Project
from advisor_reports.ledger import announcement


def gather_evidence(prober: Prober, trace_file: Path, rules: Sequence[Rule] = ()) -> tuple[Evidence, Summary]:
    """It includes what the collectors that `rules` name have seen."""
    plug_ins = collectors_for(rules)
    places = {name: (inspect.getfile(kind), kind.__name__) for name, kind in plug_ins.items()}
    scouting, plan = prober.scout()
    if first_ledger := ledger_of(scouting, plan):
        prober.progress(announcement(first_ledger))
    survey, plan = prober.survey(scouting, plan, places)
    project = Project(prober.job.root, [*survey.sources, *survey.configs])
    profiling, trace = (Profiling(), None) if survey.error else prober.profile(plan, trace_file)
    machine = environment.describe(survey.settings, prober.launcher.tiers[0])
    texts = {file: split_lines(project.text(file)) for file in survey.sources if file in project.files}
    profile = profile_of(plan, scouting, survey, profiling, trace, texts, machine.memory_bytes)
    ledger = ledger_of(scouting, plan, texts, profile.phases, survey.batch_lines, profile.lines)
    profile = profile.model_copy(update={"ledger": ledger})
    probed = Probed(prober.job, scouting, plan, survey, project, plug_ins)
    return Evidence(machine, profile, probed), summary_of(plan, scouting, profile)
