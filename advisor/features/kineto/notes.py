"""Says what a trace cannot show, and how to record it."""

from collections.abc import Iterator

import numpy as np

from advisor.features.kineto.events import Events
from advisor.features.kineto.memory import lacks_totals
from advisor.features.kineto.steps import Steps, loader_waits
from advisor.model.trace import GpuProfile

NO_LOADER = "The trace shows no DataLoader on the loop's thread, so the wait for data is unknown."
_NOTABLE_UNEXPLAINED_SHARE = 0.2


def limits_of(events: Events, steps: Steps, gpu: GpuProfile | None) -> Iterator[str]:
    if steps.source is None:
        yield "The trace marks no steps, so figures are for all of it. Give the profiler a schedule and call step()."
    if steps.source == "Optimizer.step":
        yield "Steps were counted by Optimizer.step, and figures include any warm-up that was recorded."
    if not len(loader_waits(events, steps)):
        yield NO_LOADER
    if lacks_totals(events.allocations):
        yield "This older trace records only changes in memory, so its peaks are lower bounds."
    if gpu:
        yield from _gpu_limits(events, gpu)
    elif events.devices or len(events.runtime):
        yield "A GPU was present but the trace has none of its events: unused, not recorded, or CUPTI is missing."


def _gpu_limits(events: Events, gpu: GpuProfile) -> Iterator[str]:
    if gpu.idle.other_ms > _NOTABLE_UNEXPLAINED_SHARE * (gpu.busy_ms + gpu.idle_ms):
        yield (
            "For much of the time the GPU shows no work although some was queued. "
            "The trace may lack kernels, or the GPU may be shared, so its busy time is a lower bound."
        )
    if (devices := len(np.unique(events.gpu.thread))) > 1:
        yield f"The process used {devices} GPUs. Figures are for the busiest."
    if len(events.lines) or (len(events.functions) and events.stacks_name_calls):
        return
    if len(events.functions):
        yield "The profiler's stacks name the function that made a call, not the line within it."
    else:
        yield "The trace names none of your code. Record with with_stack=True to see where calls come from."
