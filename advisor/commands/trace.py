"""A report for traces that torch.profiler has already written."""

from collections.abc import Sequence
from pathlib import Path

from advisor.analysis.evidence import Evidence
from advisor.commands.invocation import Invocation
from advisor.engine.discovery import choose
from advisor.engine.outcomes import diagnose
from advisor.features.kineto import read_traces
from advisor.gather import environment
from advisor.model.profile import Profile
from advisor.model.report import Environment, Report, Summary
from advisor.model.trace import TraceProfile
from advisor.store import folders

BOUNDS = (
    "Nothing was run, so no gain was measured. Each cost is a bound: the most that a fix could win back. "
    "`advisor check` on the script writes the patches and measures them."
)


def run_trace(paths: Sequence[Path], asked: Invocation) -> tuple[Report, Path]:
    folders.refuse_unusable(asked.out)
    trace = read_traces(paths)
    # The trace may come from anywhere, so this machine is no part of the report.
    evidence = Evidence(Environment(gpu=trace.device.name if trace.device else None), Profile(trace=trace))
    diagnosis = diagnose(choose([], []), evidence)
    report = asked.report(
        kind="trace",
        command=[str(path) for path in paths],
        environment=evidence.environment,
        summary=_summary(trace),
        profile=evidence.profile,
        findings=diagnosis.findings,
        rules=diagnosis.outcomes,
        notes=[BOUNDS],
    )
    report, folder = environment.with_secrets_masked(report), folders.create(asked.out)
    folders.save(report, folder, patch=b"")
    return report, folder


def _summary(trace: TraceProfile) -> Summary:
    on_device = [memory.peak_allocated_bytes for memory in trace.memory if memory.device != "host"]
    return Summary(
        steps=trace.steps,
        step_ms=trace.step_ms,
        loader_wait_share=trace.loader_wait_share,
        gpu_busy_share=trace.gpu_busy_share,
        peak_memory_bytes=None,  # a trace counts tensors, and not the process
        peak_gpu_memory_bytes=max(on_device, default=None),
        step_samples_ms=trace.step_samples_ms,
    )
