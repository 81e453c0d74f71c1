"""The whole product: probe the script, find what is wrong, try the fixes, write the report."""

import shutil
from pathlib import Path

from advisor.commands.invocation import Invocation
from advisor.engine.discovery import choose
from advisor.engine.outcomes import diagnose
from advisor.gather import environment
from advisor.gather.evidence import gather_evidence
from advisor.gather.probing import Prober, setup_note
from advisor.model.job import Job
from advisor.model.report import Report
from advisor.patching.places import by_cell
from advisor.store import folders
from advisor.trials.search.bench import Bench, edits_of
from advisor.trials.search.search import Search


def run_check(job: Job, asked: Invocation) -> tuple[Report, Path]:
    rules, budget = choose(asked.settings.select, asked.settings.ignore), asked.settings.budget
    folders.refuse_unusable(asked.out)
    with asked.launcher() as launcher:
        prober = Prober(launcher, asked.on_all_nodes(job), asked.progress)
        trace_file = launcher.scratch / folders.TRACE_FILE
        evidence, summary = gather_evidence(prober, trace_file, rules)
        survey, project = evidence.live.survey, evidence.project
        launcher.require_same_files(project.digests())

        asked.progress("Applying the rules")
        diagnosis = diagnose(rules, evidence)
        crash = survey.error and prober.cleaned(survey.error)
        if crash and not any(finding.rule == "rnn-history" for finding in diagnosis.findings):
            raise prober.crash(survey)

        search = Search(Bench(launcher, evidence.live), budget, asked.progress)
        patched_plan, interrupted = None, False
        try:
            search.run(diagnosis.candidates)
            if search.has_time_to_look_again:
                patched_plan = prober.scout_again(search.bench.to_look_at(search.selection.kept)[0])
        except KeyboardInterrupt:
            interrupted = True
        trials, recommended, optional = search.results(patched_plan)

        folder = folders.create(asked.out)
        if evidence.profile.trace:
            shutil.copyfile(trace_file, folder / folders.TRACE_FILE)

    report = asked.report(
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
    folders.save(report, folder, project.patch(edits_of(search.selection.kept)))
    return report, folder
