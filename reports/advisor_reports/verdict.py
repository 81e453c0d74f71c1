"""What a reader sees first: the headline, the key figures and the next command."""

import shlex
from dataclasses import dataclass
from typing import Literal

from advisor.model.base import Effect
from advisor.model.ledger import Ledger
from advisor.model.memory import HOST, Fit
from advisor.model.profile import MemoryTrend
from advisor.model.report import GateResult, Measurement, Recommendation, Report, Trial
from advisor.model.trace import GpuProfile
from advisor_reports import formats, ledger, scale
from advisor_reports.formats import counted

Tone = Literal["good", "warning", "bad", "neutral"]

EFFECTS: dict[Effect, str] = {
    "exact": "the same numbers, as closely as two runs of the original agree",
    "rounding": "the same maths in another order, so the last digits may differ",
    "random-stream": "other random draws from the same distribution, as with another seed",
    "precision": "computes with fewer bits, so check your final metric",
    "training": "changes what the model learns",
}

INTERRUPTED = "The check was interrupted. This is what it had measured by then."

# Start-up wanders by a fraction of a second between identical runs.
NOTABLE_START_UP_SECONDS = 0.5
NOTABLE_IDLE_SHARE = 0.1


@dataclass(frozen=True)
class Headline:
    """What became of a whole check, of a finding or of a fix."""

    title: str
    detail: str
    tone: Tone


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    note: str = ""


def headline(report: Report) -> Headline:
    if report.verification:
        return _sameness(report.verification.gate)
    if report.crash:
        has_fix = report.recommended or report.optional
        title = "The script crashes, and there is a fix" if has_fix else "The script crashes"
        return Headline(title, "It stops with an error, so there is no original to time against.", "bad")
    if report.fit and report.fit.outcome != "fitted already":
        return _fitting(report, report.fit)
    if report.recommended:
        return _gain(report.recommended)
    found = counted(len(report.findings), "finding") if report.findings else "No findings"
    if report.kind == "trace":
        return _trace(report, found)
    if report.preview:
        detail = "The script ran on the CPU in place of a GPU. No GPU gain was measured, so no patch is recommended."
        return Headline(f"Preview: {found.lower()}", detail, "neutral")
    if report.optional:
        fixes = counted(len(report.optional), "opt-in fix")
        return Headline(f"{found}, {fixes}", "Nothing is recommended by default: the choice is yours.", "warning")
    if report.findings:
        outcome = "no proven gain" if any(map(_was_tried, report.trials)) else "no fix tried"
        return Headline(f"{found}, {outcome}", "No patch is recommended. Each finding says why.", "neutral")
    passed = sum(outcome.state == "passed" for outcome in report.rules)
    title = "No findings so far" if report.interrupted else found
    others = " The others do not apply, or could not be judged." * (passed < len(report.rules))
    return Headline(title, f"{passed} of {counted(len(report.rules), 'rule')} passed.{others}", "neutral")


def _fitting(report: Report, fit: Fit) -> Headline:
    limit, needed = formats.size(fit.limit_bytes), formats.size(fit.after_bytes)
    if patch := report.recommended:
        detail = f"Under that limit it took {needed} at most" + ", through to the script's end" * (not fit.gaps) + "."
        return Headline(f"Fits into {limit} with {counted(len(patch.rules), 'fix')}", detail, "good")
    if fit.outcome == "fits with the patch":
        return Headline(
            f"Fits into {limit}, but was not timed", "Each fix that it takes can be applied by name.", "warning"
        )
    fixes = " and ".join(f"`{rule}`" for rule in fit.nearest)
    detail = f"The nearest was {needed}, with {fixes}." if fit.nearest else "No fix that keeps the result was proved."
    return Headline(f"Does not fit into {limit}" + " so far" * report.interrupted, detail, "bad")


def _was_tried(trial: Trial) -> bool:
    return bool(trial.measurement or trial.gate) or trial.state not in ("out of budget", "not measured")


def _sameness(gate: GateResult) -> Headline:
    if gate.passed:
        return Headline(
            "Same: the change keeps the result", f"Its class is `{gate.effect}`: {EFFECTS[gate.effect]}.", "good"
        )
    if gate.verdict == "different" and gate.first_difference:
        return Headline("Different: the change alters the result", gate.first_difference.what, "bad")
    reasons = " ".join(check.detail for check in gate.checks if not check.passed)
    return Headline("Unproved: the change may or may not keep the result", reasons, "warning")


def _trace(report: Report, found: str) -> Headline:
    busy_share, trace = report.summary.gpu_busy_share, report.profile.trace
    if busy_share is None:
        return Headline(f"{found} in this trace", "No fix was run or timed.", "neutral")
    title = f"The trace shows the GPU {formats.percent(1 - busy_share)} idle"
    if trace and trace.gpu and 1 - busy_share >= NOTABLE_IDLE_SHARE:
        title += _idle_cause(trace.gpu)
    return Headline(title, f"{found}. No fix was run or timed.", "neutral")


def _idle_cause(gpu: GpuProfile) -> str:
    causes = {
        "waiting for the loader": gpu.idle.loader_ms or 0,
        "after the host stops to wait for it": gpu.idle.sync_ms,
        "waiting for other ranks": gpu.idle.communication_ms,
        "waiting for the host to launch work": gpu.idle.launch_ms,
        "for reasons that it does not record": gpu.idle.other_ms,
    }
    cause = max(causes, key=causes.__getitem__)
    return f", {'mostly' if causes[cause] > gpu.idle_ms / 2 else 'partly'} {cause}" if causes[cause] else ""


def _gain(patch: Recommendation) -> Headline:
    fixes = counted(len(patch.rules), "fix")
    if patch.gain == "memory":
        return Headline(f"A memory leak, freed with {fixes}", "No speed-up is claimed.", "good")
    measured = patch.measurement
    before, after = formats.times(measured.before_ms, measured.after_ms)
    detail = (
        f"A steady {measured.unit} takes {after} instead of {before}, "
        f"confirmed on {counted(measured.pairs, 'new pair')} of runs."
    )
    return Headline(f"{formats.ratio(patch.speedup.estimate)} faster with {fixes}", detail, "good")


def key_figures(report: Report) -> list[Figure]:
    """What the patch changes or, without one, how the script runs today."""
    if report.verification:
        return _measured_figures(report.verification.measurement)
    patch = report.recommended
    leak = _leak_figures(report.profile.memory)
    if report.fit and report.fit.outcome != "fitted already":
        return _fit_figures(report.fit, patch)
    if patch is None:
        return [] if report.crash else original_figures(report) + leak  # one cold step says nothing of the script
    memory = _peak_figures(report.fit) if report.fit else _memory_figures(patch.measurement)
    if patch.gain == "memory":
        return memory + leak
    speedup = Figure("Speed-up", formats.ratio(patch.speedup.estimate), f"interval {formats.interval(patch.speedup)}")
    return [speedup, *memory, *_job_figures(patch, report.profile.ledger), *leak[-1:]]


def _peak_figures(fit: Fit) -> list[Figure]:
    label, forecast = "Peak memory" if fit.device == HOST else "Peak GPU memory", fit.forecast
    before = formats.size(fit.before_bytes or (forecast.needed_bytes if forecast else None))
    is_predicted = bool(forecast and not fit.before_bytes)
    if fit.outcome == "does not fit" or not fit.after_bytes:
        return [Figure(label, before, "predicted" * is_predicted)]
    return [Figure(label, formats.size(fit.after_bytes), f"was {before}" + ", predicted" * is_predicted)]


def _fit_figures(fit: Fit, patch: Recommendation | None) -> list[Figure]:
    if not patch:
        return _peak_figures(fit)
    measured = patch.measurement
    before, after = formats.times(measured.before_ms, measured.after_ms)
    size = f", at batches of {fit.compared_at_batch_size}" if fit.compared_at_batch_size else ""
    speed = f"was {before}{size}: {formats.speedup(patch.speedup)}"
    return [*_peak_figures(fit), Figure(f"A steady {measured.unit}", after, speed)]


def _measured_figures(measured: Measurement | None) -> list[Figure]:
    if not measured:
        return []
    before, after = formats.times(measured.before_ms, measured.after_ms)
    speedup = measured.speedup
    note = f"interval {formats.interval(speedup)}" if speedup else "one pair of runs gives no interval"
    return [
        Figure("Speed-up", formats.ratio(measured.before_ms / measured.after_ms), f"{note}: {measured.verdict}"),
        Figure(f"A steady {measured.unit}", after, f"was {before}"),
        *_memory_figures(measured),
    ]


def original_figures(report: Report) -> list[Figure]:
    if report.verification or (report.crash and report.summary.step_ms is None):
        return []
    summary, (peak, gpu_peak) = report.summary, scale.original_peaks(report)
    steps = f"over {counted(summary.steps, 'step')}" if summary.steps else ""
    steps += " on the CPU" * report.preview
    figures = [
        Figure("Step time", formats.milliseconds(summary.step_ms), steps),
        Figure("Waiting for data", formats.percent(summary.loader_wait_share)),
        Figure("GPU busy", formats.percent(summary.gpu_busy_share)),
        Figure("Peak memory", formats.size(peak)),
    ]
    if gpu_peak is not None:
        figures.append(Figure("Peak GPU memory", formats.size(gpu_peak)))
    return figures


def job_seconds(patch: Recommendation, books: Ledger | None) -> tuple[float, float] | None:
    """Without the patch and with it. The speed-up is applied only to the part of the ledger that was timed."""
    before, after, measured = patch.job_seconds_before, patch.job_seconds_after, patch.measurement
    if before is None or after is None or (books and books.scope != "job"):
        return None
    if not books:
        return before, after
    in_epochs = books.seconds - books.seconds_of("setup", "after")
    timed = min(before, books.seconds_of("steps", "data") if measured.unit == "step" else in_epochs)
    saved = timed * (1 - measured.after_ms / measured.before_ms) - max(0, measured.one_off_seconds)
    return books.seconds, books.seconds - saved


def _job_figures(patch: Recommendation, books: Ledger | None) -> list[Figure]:
    figures = []
    if job := job_seconds(patch, books):
        before, after = job
        change = f"{formats.seconds(abs(before - after))} {'less' if after <= before else 'more'}"
        bound = books.bound if books else None
        was, now = (ledger.bounded(time, bound) for time in formats.times(before * 1e3, after * 1e3))
        change = ledger.bounded(change, None if bound == "at least" else bound)
        figures.append(Figure("Whole job, projected", change, f"{now}, was {was}"))
    if (one_off := patch.measurement.one_off_seconds) >= NOTABLE_START_UP_SECONDS:
        figures.append(Figure("Start-up", f"{formats.seconds(one_off)} more", "once a run"))
    return figures


def _memory_figures(measured: Measurement) -> list[Figure]:
    peaks = [
        ("Peak memory", measured.before_memory_bytes, measured.after_memory_bytes),
        ("Peak GPU memory", measured.before_gpu_memory_bytes, measured.after_gpu_memory_bytes),
    ]
    return [
        Figure(label, formats.size(after), f"was {formats.size(before)}")
        for label, before, after in peaks
        if before is not None and after is not None
    ]


def _leak_figures(trends: list[MemoryTrend]) -> list[Figure]:
    leak = max(trends, key=lambda trend: trend.growth_bytes_per_step or 0, default=None)
    if leak is None or not leak.growth_bytes_per_step:
        return []
    figures = [Figure("Original grows by", formats.size(leak.growth_bytes_per_step), "a step")]
    if leak.steps_until_full is not None:
        figures.append(Figure("Unfixed, memory lasts", counted(leak.steps_until_full, "step"), "projected"))
    return figures


def untried_rules(report: Report) -> list[str]:
    """A preview's patches, which `apply` writes only when they are named."""
    return list(dict.fromkeys(trial.rule for trial in report.trials)) if report.preview else []


def apply_command(folder: str, opt_in_rule: str | None = None) -> str:
    path = f"./{folder}" if folder.startswith("-") else folder
    return shlex.join(["advisor", "apply", path, *(["--with", opt_in_rule] if opt_in_rule else [])])
