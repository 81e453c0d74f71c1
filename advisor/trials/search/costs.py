"""What a fix costs beside its speed: time at the start, and memory. Each function gives a reason, or None."""

from advisor.launch import host
from advisor.model.report import Measurement
from advisor.model.scouting import Plan

LONG_START_SECONDS = 10


def job_length(plan: Plan, measured: Measurement) -> int | None:
    """In the measurement's unit."""
    return plan.job_epochs if measured.unit == "epoch" else plan.job_steps


def unpaid_start(plan: Plan, measured: Measurement, start_seconds: float) -> str | None:
    units, noise = job_length(plan, measured), max(0.5, 0.2 * start_seconds)
    if not units or measured.one_off_seconds < max(noise, units * _saved(measured)):
        return None
    return f"It adds {measured.one_off_seconds:.1f} s at the start, and saves {units * _saved(measured):.1f} s in all."


def uncertain_start(plan: Plan, measured: Measurement) -> str | None:
    if job_length(plan, measured) or measured.one_off_seconds < LONG_START_SECONDS:
        return None
    return (
        f"It adds {measured.one_off_seconds:.0f} s at the start, and the job's length is unknown. "
        f"It pays after {measured.one_off_seconds / max(_saved(measured), 1e-9):,.0f} {measured.unit}s."
    )


def too_much_memory(original_bytes: int, measured: Measurement) -> str | None:
    added = measured.after_memory_bytes - original_bytes
    allowed = max(10**9, 0.05 * host.total_memory())
    return f"It needs {added / 10**9:.1f} GB more memory." if added > allowed else None


def _saved(measured: Measurement) -> float:
    return (measured.before_ms - measured.after_ms) / 1000
