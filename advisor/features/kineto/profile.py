"""From one trace's events to its profile."""

from collections import Counter

from advisor.features.kineto.attribution import Attribution
from advisor.features.kineto.communication import describe_communication
from advisor.features.kineto.events import Events
from advisor.features.kineto.gpu import describe_device, describe_gpu
from advisor.features.kineto.intervals import Intervals
from advisor.features.kineto.launches import join_launches
from advisor.features.kineto.memory import MAX_SAMPLES, describe_memory
from advisor.features.kineto.nesting import outermost
from advisor.features.kineto.notes import limits_of
from advisor.features.kineto.operators import operator_times
from advisor.features.kineto.steps import find_steps, loader_waits, optimizer_updates
from advisor.features.kineto.syncs import find_waits
from advisor.features.kineto.timeline import build_timeline
from advisor.model.trace import TraceProfile


def profile_events(events: Events) -> TraceProfile:
    steps = find_steps(events)
    step_ms = (steps.end - steps.start) / 1000
    attribution = Attribution(events, steps)
    launches = join_launches(events)
    waits = find_waits(launches, attribution.operators, steps)
    gpu = describe_gpu(events, launches, waits, attribution, steps) if len(launches.work) else None
    loader = loader_waits(events, steps)
    loading = (Intervals.of(loader) & steps.window).total
    loader_sites = Counter(filter(None, attribution.sites(loader, at_start=True)))
    updates = steps.during(optimizer_updates(events))
    return TraceProfile(
        steps=len(step_ms) if steps.source else None,
        step_ms=round(float(step_ms.mean()), 6) if steps.source else None,
        step_source=steps.source,
        step_samples_ms=step_ms[:MAX_SAMPLES].round(3).tolist() if steps.source else [],
        window_ms=round(steps.window.total / 1000, 6),
        gpu_busy_share=(Intervals.of(launches.work) & steps.window).total / steps.window.total if gpu else None,
        loader_wait_share=loading / steps.window.total if len(loader) else None,
        loader_wait_ms=steps.ms_per_step(loading) if len(loader) else None,
        loader_site=loader_sites.most_common(1)[0][0] if loader_sites else None,
        loader_workers=bool(loader.named(".*MultiProcessing").any()) if len(loader) else None,
        optimizer=updates.name_of(0).partition("#")[2].removesuffix(".step") if len(updates) else None,
        optimizer_ms=steps.ms_per_step(updates.duration.sum()) if len(updates) else None,
        operator_calls=steps.per_step(len(steps.during(outermost(events.operators.only("aten::"))))) or None,
        operators=operator_times(attribution.operators, launches.of_steps(steps), steps),
        device=describe_device(events, launches) if gpu else None,
        gpu=gpu,
        communication=describe_communication(events, launches, steps),
        rank=events.distributed.rank,
        world_size=events.distributed.world_size,
        memory=describe_memory(events.allocations, steps),
        timeline=build_timeline(events, launches, waits.calls, steps),
        notes=list(limits_of(events, steps, gpu)),
    )
