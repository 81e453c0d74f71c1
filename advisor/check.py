"""The whole product: probe the script, find what is wrong, try the fixes, write the report."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from advisor import environment, folders
from advisor.engine.discovery import choose
from advisor.engine.evidence import Evidence, Probed
from advisor.engine.outcomes import diagnose
from advisor.features.profile import profile_of, summary_of
from advisor.launch.leader import launcher_for
from advisor.launch.nodes import Followers
from advisor.model.job import Job, Tier
from advisor.model.report import Report, Summary
from advisor.patching.compose import split_lines
from advisor.patching.places import by_cell
from advisor.patching.project import Project
from advisor.probing import Prober, setup_note
from advisor.trials.bench import Bench, edits_of
from advisor.trials.search import Search


def run_check(
    job: Job,
    *,
    out: Path | None,
    budget: float,
    timeout: float,
    progress: Callable[[str], None],
    select: Sequence[str] = (),
    ignore: Sequence[str] = (),
    isolation: Tier | None = None,
    allowed_hosts: Sequence[str] = (),
    stdin: int | None = None,
    followers: Followers | None = None,
) -> tuple[Report, Path]:
    """`stdin` is a file descriptor whose content every run gets. `followers` run their share of the ranks."""
    started, rules, interrupted = time.monotonic(), choose(select, ignore), False
    folders.refuse_unusable(out)
    if followers:
        job = replace(job, ranks=job.ranks * followers.nodes.count)
    with launcher_for(
        followers, isolation, timeout, allowed_hosts=allowed_hosts, stdin=stdin, progress=progress
    ) as launcher:
        prober, trace_file = Prober(launcher, job, progress), launcher.scratch / folders.TRACE_FILE
        evidence, summary = gather_evidence(prober, trace_file)
        survey, project = evidence.survey, evidence.project
        launcher.require_same_files(project.digests())

        progress("Applying the rules")
        diagnosis = diagnose(rules, evidence)
        crash = survey.error and prober.cleaned(survey.error)
        if crash and not any(finding.rule == "rnn-history" for finding in diagnosis.findings):
            raise prober.crash(survey)

        search = Search(Bench(launcher, evidence.live), budget, progress)
        patched_plan = None
        try:
            search.run(diagnosis.candidates)
            if search.has_time_to_look_again:
                patched_plan = prober.scout_again(search.bench.job(search.ladder.kept))
        except KeyboardInterrupt:
            interrupted = True
        trials, recommended, optional = search.results(patched_plan)

        folder = folders.create(out)
        if evidence.profile.trace:
            shutil.copyfile(trace_file, folder / folders.TRACE_FILE)

    report = Report(
        advisor_version=version("train-advisor"),
        created=datetime.now(UTC),
        seconds=time.monotonic() - started,
        root=str(job.root),
        command=job.command,
        environment=evidence.environment,
        summary=summary,
        profile=evidence.profile,
        findings=diagnosis.findings,
        rules=diagnosis.outcomes_after({each.rule: each.error for each in search.attempts if each.error}),
        trials=trials,
        recommended=recommended,
        optional=optional,
        crash=crash,
        interrupted=interrupted,
        preview=prober.job.preview,
        notes=[*prober.notes, *setup_note(evidence.live.scouting, survey, trials, budget)],
        held_back=launcher.traffic.held_back,
        trace_file=folders.TRACE_FILE if evidence.profile.trace else None,
        source_digests=project.digests(),
    )
    report = environment.with_secrets_masked(by_cell(report, project))
    folders.save(report, folder, project.patch(edits_of(search.ladder.kept)))
    return report, folder


def gather_evidence(prober: Prober, trace_file: Path) -> tuple[Evidence, Summary]:
    scouting, plan = prober.scout()
    survey, plan = prober.survey(scouting, plan)
    project = Project(prober.job.root, [*survey.sources, *survey.configs])
    modules, trace = ([], None) if survey.error else prober.profile(plan, trace_file)
    machine = environment.describe(survey.settings, prober.launcher.tiers[0])
    texts = {file: split_lines(project.text(file)) for file in survey.sources if file in project.files}
    profile = profile_of(plan, scouting, survey, modules, trace, texts, machine.memory_bytes)
    return Evidence(machine, profile, Probed(prober.job, scouting, plan, survey, project)), summary_of(
        plan, scouting, profile
    )
