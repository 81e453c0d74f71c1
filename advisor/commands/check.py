"""The whole product: probe the script, find what is wrong, try the fixes, write the report."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from advisor.commands.invocation import Invocation
from advisor.commands.trying import try_fixes
from advisor.commands.unfinished import Unfinished
from advisor.engine.discovery import all_rules, choose
from advisor.engine.outcomes import diagnose
from advisor.gather import environment
from advisor.gather.evidence import gather_evidence
from advisor.gather.stages import StagedProber, Stages
from advisor.inputs.settings import CheckSettings
from advisor.inputs.sizes import bytes_of
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.report import Report
from advisor.patching.places import by_cell
from advisor.store import folders
from advisor.trials.search.bench import edits_of

MAY_CHANGE_ON_RESUMING = {"budget", "timeout", "fail_on"}


def run_check(job: Job, asked: Invocation) -> tuple[Report, Path]:
    return run_unfinished(Unfinished(job, asked.settings, asked.out), asked)


def resumed(folder: Path | None, asked: Invocation) -> tuple[Unfinished, Invocation]:
    """It keeps the options that it began with, except for its budget, which was spent."""
    unfinished = Unfinished.load(folder)
    given = asked.settings.model_dump(include=asked.settings.model_fields_set & MAY_CHANGE_ON_RESUMING)
    settings = CheckSettings(**unfinished.settings.model_dump(exclude={"budget"}) | given)
    begins = "" if unfinished.stages else ", from its start, since the machine or a version differs"
    asked.progress(f"Resuming the check of {shlex.join(unfinished.job.command)}{begins}")
    return unfinished, replace(asked, settings=settings, out=unfinished.out, stdin=None)


def run_unfinished(unfinished: Unfinished, asked: Invocation) -> tuple[Report, Path]:
    folders.refuse_unusable(asked.out)
    was_resumed = unfinished.can_resume
    try:
        return _check(unfinished, asked)
    except AdvisorError:
        if not was_resumed:
            unfinished.leave_no_trace()
        raise
    except (KeyboardInterrupt, SystemExit):
        if unfinished.can_resume:
            asked.progress(f"Stopped. To go on: advisor check --resume {shlex.quote(str(unfinished.folder))}")
        else:
            unfinished.leave_no_trace()
        raise


def _check(unfinished: Unfinished, asked: Invocation) -> tuple[Report, Path]:
    job, settings = unfinished.job, asked.settings
    rules = choose(settings.select, settings.ignore)
    if settings.memory and asked.followers:
        raise AdvisorError("`--memory` works on one machine. Check the job with the ranks of one node.")
    with asked.launcher() as launcher:
        trace_file = launcher.scratch / folders.TRACE_FILE

        def save(stages: Stages) -> None:
            if not (launcher.stdin or asked.followers):  # neither can be had again
                unfinished.save_stages(stages, trace_file)

        prober = StagedProber(launcher, asked.on_all_nodes(job), asked.progress, save=save, stages=unfinished.stages)
        prober.limit_bytes = bytes_of(settings.memory) if settings.memory else None
        prober.saved_trace = unfinished.place / folders.TRACE_FILE if unfinished.stages else None
        evidence, summary = gather_evidence(prober, trace_file, rules)
        survey, project = evidence.live.survey, evidence.project
        launcher.require_same_files(project.digests())

        asked.progress("Applying the rules")
        diagnosis = diagnose(rules, evidence)
        crash = survey.error and prober.cleaned(survey.error)
        if crash and not any(finding.rule == "rnn-history" for finding in diagnosis.findings):
            raise prober.crash(survey)

        tried = try_fixes(prober, evidence, diagnosis, unfinished, asked)
        folder = unfinished.folder
        if evidence.profile.trace:
            shutil.copyfile(trace_file, folder / folders.TRACE_FILE)

    report = asked.report(
        root=str(job.root),
        command=job.command,
        environment=evidence.environment,
        summary=summary,
        profile=evidence.profile,
        findings=tried.without_stale_advice(diagnosis.findings),
        deselected=sorted(all_rules().keys() - {each.id for each in rules}),
        rules=diagnosis.outcomes_after({each.rule: each.error for each in tried.attempts if each.error}),
        trials=tried.trials,
        recommended=tried.recommended,
        optional=tried.optional,
        fit=tried.fit,
        crash=crash,
        interrupted=tried.interrupted,
        preview=prober.job.preview,
        can_resume=unfinished.can_resume and not tried.is_finished,
        notes=[*prober.notes, *tried.notes],
        held_back=launcher.traffic.held_back,
        trace_file=folders.TRACE_FILE if evidence.profile.trace else None,
        source_digests=project.digests(),
    )
    report = environment.with_secrets_masked(by_cell(report, project))
    folders.save(report, folder, project.patch(edits_of(tried.kept)))
    if not report.can_resume:
        unfinished.discard()
    return report, folder
