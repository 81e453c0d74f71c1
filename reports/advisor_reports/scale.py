"""Puts what different runs measured on one scale, so that the figures of a page agree.

That scale is the step of `Summary`, which ran without a profiler. A profiler slows the host and not the kernels.
"""

from typing import TypeVar

from advisor.model.memory import HOST
from advisor.model.record import Record
from advisor.model.report import Report
from advisor.model.trace import GpuProfile, IdleTime, RankProfile, TraceProfile

R = TypeVar("R", bound=Record)


def original_peaks(report: Report) -> tuple[int | None, int | None]:
    """On the host and on the GPU. With a patch they are from its confirmation, like the peaks beside them."""
    summary, fit = report.summary, report.fit
    if fit and fit.before_bytes:
        is_host = fit.device == HOST
        return (
            (fit.before_bytes, summary.peak_gpu_memory_bytes)
            if is_host
            else (summary.peak_memory_bytes, fit.before_bytes)
        )
    if not report.recommended:
        return summary.peak_memory_bytes, summary.peak_gpu_memory_bytes
    measured = report.recommended.measurement
    return measured.before_memory_bytes, measured.before_gpu_memory_bytes or summary.peak_gpu_memory_bytes


def profiler_slowdown(report: Report) -> float | None:
    """How many times as long a profiled step took. None where there is no other step to compare it with."""
    trace, step_ms = report.profile.trace, report.summary.step_ms
    return trace.step_ms / step_ms if report.kind == "check" and trace and trace.step_ms and step_ms else None


def trace_of(report: Report) -> TraceProfile | None:
    """The trace, with the times that a page shows."""
    trace, step_ms, slowdown = report.profile.trace, report.summary.step_ms, profiler_slowdown(report)
    if not (trace and step_ms and slowdown):
        return trace
    # A profiled step is the shorter one when workers got ahead of it, and that makes no operator slower.
    host = min(1.0, 1 / slowdown)
    device = min(1.0, step_ms / trace.gpu.busy_ms) if trace.gpu and trace.gpu.busy_ms else 1.0
    data_ms = report.profile.phases.data_ms if report.profile.phases else 0.0
    return trace.model_copy(
        update={
            "operators": [_times(each, host_self_ms=host, device_ms=device) for each in trace.operators],
            "gpu": trace.gpu and _gpu(trace.gpu, step_ms, data_ms, host, device),
            "ranks": [_rank(each, slowdown, host) for each in trace.ranks],
            "straggler": trace.straggler and _times(trace.straggler, wait_ms=1 / slowdown),
        }
    )


def _gpu(gpu: GpuProfile, step_ms: float, data_ms: float, host: float, device: float) -> GpuProfile:
    idle_ms = max(0.0, step_ms - gpu.busy_ms)
    return _times(gpu, busy_ms=device, compute_ms=device).model_copy(
        update={
            "idle_ms": idle_ms,
            "idle": _idle(gpu.idle, idle_ms, min(idle_ms, data_ms)),
            "kernels": [_times(each, device_ms=device) for each in gpu.kernels],
            "math": [_times(each, device_ms=device) for each in gpu.math],
            "modules": [_times(each, device_ms=device, fp32_ms=device) for each in gpu.modules],
            "copies": [_times(each, device_ms=device) for each in gpu.copies],
            "blocking_calls": [_times(each, blocked_ms=host, idle_after_ms=host) for each in gpu.blocking_calls],
        }
    )


def _idle(traced: IdleTime, idle_ms: float, data_ms: float) -> IdleTime:
    """The wait for data was timed without the profiler. The traced gaps only divide up the rest."""
    gaps = {name: ms for name, ms in traced if name != "loader_ms"}
    rate = (idle_ms - data_ms) / (sum(gaps.values()) or 1)
    parts = {name: rate * ms for name, ms in gaps.items()}
    if not any(gaps.values()):
        parts["other_ms"] = idle_ms - data_ms
    return IdleTime(loader_ms=data_ms, **parts)


def _rank(rank: RankProfile, slowdown: float, host: float) -> RankProfile:
    on_gpu = rank.gpu_busy_share is not None
    scaled = _times(rank, step_ms=1 / slowdown, loader_wait_ms=host, communication_ms=host)
    if not on_gpu:
        return _times(scaled, compute_ms=host)
    return scaled.model_copy(update={"gpu_busy_share": min(1.0, (rank.gpu_busy_share or 0) * slowdown)})


def _times(record: R, **factors: float) -> R:
    known = {name: value for name in factors if (value := getattr(record, name)) is not None}
    return record.model_copy(update={name: value * factors[name] for name, value in known.items()})
