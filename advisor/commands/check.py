"""The whole product: probe the script, find what is wrong, try the fixes, write the report."""

import shlex
import shutil
import time
from dataclasses import replace
from pathlib import Path

from advisor.commands.invocation import Invocation
from advisor.commands.unfinished import Unfinished
from advisor.engine.discovery import all_rules, choose
from advisor.engine.outcomes import diagnose
from advisor.gather import environment
from advisor.gather.evidence import gather_evidence
from advisor.gather.stages import StagedProber, Stages
from advisor.inputs.settings import CheckSettings
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.report import Report
from advisor.patching.places import by_cell
from advisor.store import folders
from advisor.trials.search.bench import Bench, edits_of
from advisor.trials.search.search import Search

MAY_CHANGE_ON_RESUMING = {"budget", "timeout", "fail_on"}
NOTABLY_BUSY_CORES = 0.4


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
    with asked.launcher() as launcher:
        trace_file = launcher.scratch / folders.TRACE_FILE

        def save(stages: Stages) -> None:
            if not (launcher.stdin or asked.followers):  # neither can be had again
                unfinished.save_stages(stages, trace_file)

        prober = StagedProber(launcher, asked.on_all_nodes(job), asked.progress, save=save, stages=unfinished.stages)
        prober.saved_trace = unfinished.place / folders.TRACE_FILE if unfinished.stages else None
        evidence, summary = gather_evidence(prober, trace_file, rules)
        survey, project = evidence.live.survey, evidence.project
        launcher.require_same_files(project.digests())

        asked.progress("Applying the rules")
        diagnosis = diagnose(rules, evidence)
        crash = survey.error and prober.cleaned(survey.error)
        if crash and not any(finding.rule == "rnn-history" for finding in diagnosis.findings):
            raise prober.crash(survey)

        budget = settings.budget if "budget" in settings.model_fields_set else None
        search = Search(Bench(launcher, evidence.live), budget, asked.progress, time.monotonic() - asked.started)
        search.budget.on_progress = lambda: unfinished.save_search(search.saved())
        patched_plan, interrupted = None, False
        try:
            search.run(diagnosis.candidates, unfinished.search)
            if search.has_time_to_look_again:
                patched_plan = prober.scout_again(search.bench.to_look_at(search.selection.kept)[0])
        except KeyboardInterrupt:
            interrupted = True
        trials, recommended, optional = search.results(patched_plan)
        unfinished.save_search(search.saved())

        folder = unfinished.folder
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
        deselected=sorted(all_rules().keys() - {each.id for each in rules}),
        trials=trials,
        recommended=recommended,
        optional=optional,
        crash=crash,
        interrupted=interrupted,
        preview=prober.job.preview,
        can_resume=unfinished.can_resume and not search.is_finished,
        notes=[*prober.notes, *_load_note(search.busy_cores if recommended else 0)],
        held_back=launcher.traffic.held_back,
        trace_file=folders.TRACE_FILE if evidence.profile.trace else None,
        source_digests=project.digests(),
    )
    report = environment.with_secrets_masked(by_cell(report, project))
    folders.save(report, folder, project.patch(edits_of(search.selection.kept)))
    if not report.can_resume:
        unfinished.discard()
    return report, folder


def _load_note(busy_cores: float) -> list[str]:
    note = (
        f"Other programs took about {busy_cores:.1f} of the job's cores while the patch was timed. "
        "Its gain holds under that load, and may differ on an idle machine."
    )
    return [note] if busy_cores >= NOTABLY_BUSY_CORES else []
