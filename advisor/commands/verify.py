"""Puts anyone's change through the gate, times it, and writes the report."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from advisor.commands.invocation import Invocation
from advisor.gather import environment
from advisor.gather.probing import Prober
from advisor.model.base import AdvisorError, Effect
from advisor.model.job import Job
from advisor.model.report import Report, Summary, Verification
from advisor.patching import versions
from advisor.patching.changed_lines import ChangedLines, changed_lines, content_of
from advisor.patching.places import by_cell
from advisor.patching.project import Project, diff_between, is_python
from advisor.store import folders
from advisor.trials.gate import Claim
from advisor.trials.verification import gate_change, time_change

ALLOWABLE: tuple[Effect, ...] = ("random-stream", "precision")
GATE_SHARE = 0.7
"""Of the budget, where the two versions are also timed."""
PROSE = (".md", ".rst", ".txt", "LICENSE", ".gitignore")


@dataclass(frozen=True)
class VerifyRequest:
    patch: Path | None
    against: str | None
    allow: Sequence[str] = ()
    timing: bool = True


def run_verify(job: Job, request: VerifyRequest, asked: Invocation) -> tuple[Report, Path]:
    folders.refuse_unusable(asked.out)
    job, budget, progress = asked.on_all_nodes(job), asked.settings.budget, asked.progress
    effects, (before, after) = _effects(request.allow), _versions(job, request)
    changed = changed_lines(job.root, before.files, after.files)
    with asked.launcher() as launcher:
        launcher.share_cores(True)
        prober = Prober(launcher, before, progress)
        glance = prober.glance()
        before, after = prober.job, replace(prober.job, files=after.files)
        end, seconds = time.monotonic() + budget, budget * (GATE_SHARE if request.timing else 1)
        launcher.deadline = time.monotonic() + seconds
        progress("Running both versions in lock step")
        result, settings = gate_change(prober, after, glance, Claim(effects, changed, _required(changed)))
        measurement, notes = None, list(prober.notes)
        if request.timing and result.checks[0].passed:
            launcher.share_cores(False)
            measurement = time_change(launcher, [before, after], max(end - time.monotonic(), budget / 4), notes)
        machine = environment.describe(settings, launcher.tiers[0])
    report = asked.report(
        kind="verify",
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
    report, folder = environment.with_secrets_masked(report), folders.create(asked.out)
    folders.save(report, folder, patch=None)
    return report, folder


def _effects(allow: Sequence[str]) -> list[Effect]:
    if unknown := [name for name in allow if name not in ("exact", "rounding", *ALLOWABLE)]:
        raise AdvisorError(f"--allow takes {' or '.join(ALLOWABLE)}, and got `{unknown[0]}`.")
    return ["rounding", *(effect for effect in ALLOWABLE if effect in allow)]


def _versions(job: Job, request: VerifyRequest) -> tuple[Job, Job]:
    if (request.patch is None) == (request.against is None):
        raise AdvisorError("Give the change either as --patch FILE, or as --against REVISION for the working tree.")
    if request.patch:
        return job, replace(job, files=versions.with_patch(request.patch, job.root, job.cwd))
    return replace(job, files=versions.at_revision(request.against or "", job.root)), job


def _required(changed: ChangedLines) -> ChangedLines:
    return replace(changed, other_files=[file for file in changed.other_files if not file.endswith(PROSE)])


def _diff(before: Job, after: Job) -> str:
    files = sorted({*before.files, *after.files}, key=lambda file: (not is_python(file), file))
    return "".join(
        diff_between(file, *(content_of(job.root, job.files, file) for job in (before, after))) for file in files
    )
