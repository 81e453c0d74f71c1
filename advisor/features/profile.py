"""Sums the recordings up into the profile and the summary that a report shows."""

from statistics import fmean

from advisor.features.arithmetic import arithmetic_of
from advisor.features.kineto.notes import NO_LOADER
from advisor.features.line_times import line_times
from advisor.features.memory import Epochs, trend
from advisor.features.module_times import module_times
from advisor.model.profile import MemoryTrend, ModelSummary, Phases, Profile
from advisor.model.recording import Profiling, Survey
from advisor.model.report import Measurement, Summary
from advisor.model.scouting import Plan, Scouting
from advisor.model.trace import TraceProfile

NOTABLE_SHARE = 0.03
MOST_STEP_SAMPLES = 300


def profile_of(
    plan: Plan,
    scouting: Scouting,
    survey: Survey,
    profiling: Profiling,
    trace: TraceProfile | None,
    texts: dict[str, list[str]],
    memory_bytes: int | None,
) -> Profile:
    phases = phases_of(plan, batch_share(survey))
    return Profile(
        phases=phases,
        lines=line_times(plan, survey, profiling.breakdown, texts),
        modules=module_times(profiling.modules, profiling.breakdown, phases.forward_ms, phases.backward_ms),
        arithmetic=arithmetic_of(profiling, 1000 * plan.step_seconds) if trace else None,
        models=[ModelSummary.model_validate(model.model_dump() | {"name": model.name}) for model in survey.models],
        memory=_memory(plan, scouting, survey, memory_bytes),
        # The scout has timed the wait for data, whatever the trace shows.
        trace=trace and trace.model_copy(update={"notes": [note for note in trace.notes if note != NO_LOADER]}),
    )


def phases_of(plan: Plan, batch_function_share: float = 0) -> Phases:
    ms = {name: 1000 * fmean(step.phases[name] for step in plan.steady) for name in plan.steady[0].phases}
    other = max(0.0, 1000 * plan.step_seconds - sum(ms.values()))
    in_batch_function = 0 if ms["data"] > 10 * plan.step_seconds else 1000 * plan.step_seconds * batch_function_share
    moved = min(other, in_batch_function)
    return Phases(
        data_ms=ms["data"] + moved,
        forward_ms=ms["forward"],
        backward_ms=ms["backward"],
        optimizer_ms=ms["update"],
        other_ms=other - moved,
    )


def phases_after(original: Plan, patched: Plan, survey: Survey, measured: Measurement) -> Phases | None:
    """Two runs made minutes apart drift, so where steps are what was timed, the confirmed ratio sets the length."""
    if batch_share(survey) > NOTABLE_SHARE:  # only a survey tells a batch function from the rest
        return None
    phases = phases_of(patched)
    if measured.unit == "epoch" and not original.is_mostly_steps:
        return phases
    scale = original.step_seconds * measured.after_ms / measured.before_ms / patched.step_seconds
    return Phases(**{name: scale * ms for name, ms in phases})


def batch_share(survey: Survey) -> float:
    """The share of a step in the user's own functions that make batches, where no loader does."""
    if any(loader.in_step for loader in survey.loaders):
        return 0.0
    wanted = {(site.file, site.line) for site in survey.batch_lines}
    total = sum(line.own_seconds for line in survey.lines)
    return sum(line.seconds for line in survey.lines if (line.file, line.line) in wanted) / total if total else 0.0


def summary_of(plan: Plan, scouting: Scouting, profile: Profile) -> Summary:
    step_ms, host = 1000 * plan.step_seconds, profile.memory[0]
    gpu = profile.trace.gpu if profile.trace else None
    return Summary(
        steps=len(scouting.loops[plan.step].iterations),
        step_ms=step_ms,
        loader_wait_share=min(1.0, profile.phases.data_ms / step_ms) if profile.phases else None,
        # The profiler slows the host and not the kernels, so these are set against the scout's step.
        gpu_busy_share=min(1.0, gpu.busy_ms / step_ms) if gpu else None,
        peak_memory_bytes=host.peak_bytes or None,
        peak_gpu_memory_bytes=scouting.peak_device_bytes,
        step_kind=plan.kind,
        steps_per_epoch=plan.steps_per_epoch,
        epochs=plan.epochs,
        step_samples_ms=[1000 * step.seconds for step in plan.steady[:MOST_STEP_SAMPLES]],
    )


def _memory(plan: Plan, scouting: Scouting, survey: Survey, memory_bytes: int | None) -> list[MemoryTrend]:
    steps = scouting.loops[plan.step].iterations
    peak = scouting.peak_bytes + max(step.worker_bytes for step in steps)
    starts = [n for n, step in enumerate(steps) if not n or step.index <= steps[n - 1].index]
    epochs = Epochs(starts, plan.steps_per_epoch) if plan.epoch and plan.epochs != 1 else None
    trends = [trend("host", [step.host_bytes + step.worker_bytes for step in steps], peak, memory_bytes, epochs)]
    on_device = [step.device_bytes for step in steps if step.device_bytes is not None]
    gpu = survey.settings.gpu if survey.settings else None
    if on_device and gpu:
        name = next((model.device for model in survey.models if model.device.startswith("cuda")), "cuda:0")
        trends.append(
            trend(
                name,
                on_device,
                scouting.peak_device_bytes or 0,
                gpu.bytes,
                epochs if len(on_device) == len(steps) else None,
            )
        )
    return trends
