"""Puts anyone's change through the gate, times it, and writes the report."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from advisor import environment, folders
from advisor.launch import host
from advisor.launch.launcher import Launcher
from advisor.launch.leader import launcher_for
from advisor.launch.nodes import Followers
from advisor.launch.run import OutOfTime
from advisor.model.base import AdvisorError, Effect
from advisor.model.job import Job, Tier
from advisor.model.recording import Settings
from advisor.model.report import GateCheck, GateResult, Measurement, Report, Summary, Verification
from advisor.model.scouting import Scouting
from advisor.pairing import timed_pair
from advisor.patching import versions
from advisor.patching.changed_lines import ChangedLines, changed_lines, content_of
from advisor.patching.places import by_cell
from advisor.patching.project import Project, diff_between, is_python
from advisor.probing import Prober
from advisor.trials.gate import RUNS_AT_ONCE, Claim, Gate, Pace
from advisor.trials.gate.gate import OriginalCrashed
from advisor.trials.timing import SideFailed

ALLOWABLE: tuple[Effect, ...] = ("random-stream", "precision")
GATE_SHARE = 0.7
"""Of the budget, where the two versions are also timed."""
PROSE = (".md", ".rst", ".txt", "LICENSE", ".gitignore")


@dataclass(frozen=True)
class Request:
    patch: Path | None
    against: str | None
    allow: Sequence[str] = ()
    timing: bool = True


def run_verify(
    job: Job,
    request: Request,
    *,
    out: Path | None,
    budget: float,
    timeout: float,
    progress: Callable[[str], None],
    isolation: Tier | None = None,
    allowed_hosts: Sequence[str] = (),
    stdin: int | None = None,
    followers: Followers | None = None,
) -> tuple[Report, Path]:
    started = time.monotonic()
    folders.refuse_unusable(out)
    job = replace(job, ranks=job.ranks * followers.nodes.count) if followers else job
    effects, (before, after) = _effects(request.allow), _versions(job, request)
    changed = changed_lines(job.root, before.files, after.files)
    with launcher_for(
        followers, isolation, timeout, allowed_hosts=allowed_hosts, stdin=stdin, progress=progress
    ) as launcher:
        launcher.share_cores(True)
        prober = Prober(launcher, before, progress)
        glance = prober.glance()
        before, after = prober.job, replace(prober.job, files=after.files)
        end, seconds = time.monotonic() + budget, budget * (GATE_SHARE if request.timing else 1)
        launcher.deadline = time.monotonic() + seconds
        progress("Running both versions in lock step")
        result, settings = _gate(prober, after, glance, Claim(effects, changed, _required(changed)))
        measurement, notes = None, list(prober.notes)
        if request.timing and result.checks[0].passed:
            launcher.share_cores(False)
            measurement = _time(launcher, [before, after], max(end - time.monotonic(), budget / 4), notes)
        machine = environment.describe(settings, launcher.tiers[0])
    report = Report(
        kind="verify",
        advisor_version=version("train-advisor"),
        created=datetime.now(UTC),
        seconds=time.monotonic() - started,
        root=str(job.root),
        command=job.command,
        environment=machine,
        summary=Summary(steps=None, step_ms=None, loader_wait_share=None, gpu_busy_share=None, peak_memory_bytes=None),
        verification=Verification(
            change=f"the patch {request.patch}" if request.patch else f"the changes since {request.against}",
            diff=_diff(before, after),
            gate=result,
            measurement=measurement,
        ),
        notes=notes,
        held_back=launcher.traffic.held_back,
    )
    notebooks = [job.target] if job.target.endswith(".ipynb") else []
    report = by_cell(report, Project(job.root, notebooks, {file: text for file, text in after.files.items() if text}))
    report, folder = environment.with_secrets_masked(report), folders.create(out)
    folders.save(report, folder, patch=None)
    return report, folder


def _effects(allow: Sequence[str]) -> list[Effect]:
    if unknown := [name for name in allow if name not in ("exact", "rounding", *ALLOWABLE)]:
        raise AdvisorError(f"--allow takes {' or '.join(ALLOWABLE)}, and got `{unknown[0]}`.")
    return ["rounding", *(effect for effect in ALLOWABLE if effect in allow)]


def _versions(job: Job, request: Request) -> tuple[Job, Job]:
    if (request.patch is None) == (request.against is None):
        raise AdvisorError("Give the change either as --patch FILE, or as --against REVISION for the working tree.")
    if request.patch:
        return job, replace(job, files=versions.with_patch(request.patch, job.root, job.cwd))
    return replace(job, files=versions.at_revision(request.against or "", job.root)), job


def _required(changed: ChangedLines) -> ChangedLines:
    return replace(changed, other_files=[file for file in changed.other_files if not file.endswith(PROSE)])


def _gate(prober: Prober, after: Job, glance: Scouting, claim: Claim) -> tuple[GateResult, Settings | None]:
    launcher = prober.launcher
    fits_host = 2 * RUNS_AT_ONCE * prober.job.ranks * glance.peak_bytes < host.available_memory()
    fits_card = 2 * RUNS_AT_ONCE * (glance.peak_device_bytes or 0) <= (glance.device_capacity_bytes or 0)
    pace = Pace(seconds=math.inf, whole_seconds=math.inf, start_seconds=glance.setup_seconds)
    gate = Gate(launcher, pace, RUNS_AT_ONCE if fits_host and fits_card else 1)
    while True:
        try:
            result = gate.check(prober.job, after, claim)
        except OriginalCrashed as crash:
            if not prober.can_mend(crash.run):
                raise prober.crash(crash.run) from None
            gate.runs.forget_all()
        except OutOfTime:
            detail = "The budget ended before both versions had run. A larger --budget gives them more time."
            checks = [GateCheck(name="Runs", passed=False, detail=detail)]
            return GateResult(passed=False, verdict="unproved", effect="rounding", checks=checks), None
        else:
            return result, gate.runs.settings


def _time(launcher: Launcher, jobs: list[Job], seconds: float, notes: list[str]) -> Measurement | None:
    launcher.deadline = None
    try:
        comparison = timed_pair(launcher, jobs, launcher.progress)
        launcher.progress("Timing them against each other")
        launcher.deadline = time.monotonic() + 2 * seconds
        comparison.run_until_settled(time.monotonic() + seconds)
    except (SideFailed, AdvisorError) as failure:
        notes.append(f"The two versions could not be timed: {str(failure).splitlines()[0]}")
        return None
    if comparison.pairs:
        return comparison.measurement()
    notes.append("The budget ended before the two versions were timed. A larger --budget gives them time.")
    return None


def _diff(before: Job, after: Job) -> str:
    files = sorted({*before.files, *after.files}, key=lambda file: (not is_python(file), file))
    return "".join(
        diff_between(file, *(content_of(job.root, job.files, file) for job in (before, after))) for file in files
    )
