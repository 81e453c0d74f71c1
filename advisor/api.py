"""The Python API. Use it as `advisor.check(...)`, and not through this module."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from advisor.commands.check import resumed, run_check, run_unfinished
from advisor.commands.invocation import Invocation
from advisor.commands.trace import run_trace
from advisor.commands.verify import VerifyRequest, run_verify
from advisor.inputs.jobs import job_for
from advisor.inputs.settings import CheckSettings, settings_for
from advisor.model.base import AdvisorError
from advisor.model.job import Job, Tier
from advisor.model.profile import ModelProfile
from advisor.model.report import Report, Speedup, Verified
from advisor.patching import apply as patching
from advisor.patching.apply import Change
from advisor.store import folders

PathLike = str | os.PathLike[str]


class Result(Report):
    """A report, with the folder that holds it."""

    folder: Path = Field(exclude=True)

    @property
    def speedup(self) -> Speedup | None:
        """Of the recommended patch. None where no gain in speed was proved."""
        return self.recommended.speedup if self.recommended and self.recommended.gain == "speed" else None

    @property
    def step_ms(self) -> float | None:
        return self.summary.step_ms

    @property
    def peak_memory_bytes(self) -> int | None:
        """Of the original script's process, with its loader's workers."""
        return self.summary.peak_memory_bytes

    @property
    def peak_gpu_memory_bytes(self) -> int | None:
        return self.summary.peak_gpu_memory_bytes


def check(
    script: PathLike,
    arguments: Sequence[object] = (),
    *,
    module: bool = False,
    out: PathLike | None = None,
    budget: float | None = None,
    timeout: float | None = None,
    select: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    isolation: Tier | None = None,
    allow_host: Sequence[str] | None = None,
    nproc_per_node: int | None = None,
    memory: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Result:
    """Probe a script, a notebook or, with `module`, a module. Try fixes for what is slow, and write a report.

    With `memory`, such as "12GB", the job is first made to fit into that.

    An option that is None comes from `[tool.advisor]`, or else has the command's default.
    """
    limits = {"budget": budget, "timeout": timeout, "isolation": isolation, "nproc_per_node": nproc_per_node}
    asked = _invocation(out, progress, select=select, ignore=ignore, memory=memory, allow_host=allow_host, **limits)
    return _unless_interrupted(*run_check(_job(script, arguments, module, asked), asked))


def resume(
    folder: PathLike | None = None,
    *,
    budget: float | None = None,
    timeout: float | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Result:
    """Go on with a check that was stopped or ran out of budget. Default: the latest under `.advisor/`."""
    asked = _invocation(None, progress, budget=budget, timeout=timeout)
    return _unless_interrupted(*run_unfinished(*resumed(Path(folder) if folder else None, asked)))


def verify(
    script: PathLike,
    arguments: Sequence[object] = (),
    *,
    patch: PathLike | None = None,
    against: str | None = None,
    allow: Sequence[str] = (),
    timing: bool = True,
    module: bool = False,
    out: PathLike | None = None,
    budget: float | None = None,
    timeout: float | None = None,
    isolation: Tier | None = None,
    allow_host: Sequence[str] | None = None,
    nproc_per_node: int | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Verified:
    """Prove that a patch file, or the working tree against a git revision, keeps the result of the whole job."""
    limits = {"budget": budget, "timeout": timeout, "isolation": isolation, "nproc_per_node": nproc_per_node}
    asked = _invocation(out, progress, allow_host=allow_host, **limits)
    request = VerifyRequest(None if patch is None else Path(patch), against, _words(allow, "allow"), timing)
    report, folder = run_verify(_job(script, arguments, module, asked), request, asked)
    assert report.verification
    return report.verification.answer(folder.resolve())


def analyze_trace(*traces: PathLike, out: PathLike | None = None) -> Result:
    """Report on what torch.profiler has written: a file, a log folder, or one file for each rank."""
    if not traces:
        raise AdvisorError("Give at least one trace.")
    return _result(
        *run_trace([Path(trace) for trace in traces], Invocation(CheckSettings(), Path(out) if out else None))
    )


def load(folder: PathLike | None = None) -> Result:
    """Read a saved report. Default: the latest under `.advisor/`."""
    path = Path(folder) if folder else folders.latest()
    return _result(folders.load(path), folders.locate(path))


def apply(
    report: Result | PathLike | None = None,
    *,
    with_rules: Sequence[str] = (),
    without_rules: Sequence[str] = (),
    dry_run: bool = False,
) -> Change:
    """Write the fixes that a check proved into the project's files."""
    result = report if isinstance(report, Result) else load(report)
    added, dropped = _words(with_rules, "with_rules"), _words(without_rules, "without_rules")
    return patching.apply(result, result.folder, added, dropped, dry_run)


def undo(report: Result | PathLike | None = None, *, dry_run: bool = False) -> list[str]:
    """Restore the files that `apply` changed, and return their names."""
    result = report if isinstance(report, Result) else load(report or folders.last_applied())
    return patching.undo(result, result.folder, dry_run)


def profile(model: Any, example: Any, *, backward: bool = False, steps: int = 10) -> ModelProfile:
    """Time a model in this process. A tuple as `example` gives its positional arguments, and a dict its keywords."""
    from advisor.gather.model_profiling import profile_model

    return profile_model(model, example, backward, steps)


def _invocation(out: PathLike | None, progress: Callable[[str], None], **given: Any) -> Invocation:
    return Invocation(settings_for(Path.cwd(), **given), Path(out) if out else None, progress)


def _job(script: PathLike, arguments: Sequence[object], module: bool, asked: Invocation) -> Job:
    return job_for(os.fspath(script), _words(arguments, "arguments"), module, asked.settings.nproc_per_node)


def _unless_interrupted(report: Report, folder: Path) -> Result:
    if report.interrupted:
        raise KeyboardInterrupt(f"What was measured so far is in {folder}.")
    return _result(report, folder)


def _result(report: Report, folder: Path) -> Result:
    return Result(**dict(report), folder=folder.resolve())


def _words(values: Sequence[object], name: str) -> list[str]:
    if isinstance(values, str):
        raise AdvisorError(f"`{name}` takes a list, such as {values.split()!r}, and not one string.")
    return [str(value) for value in values]
