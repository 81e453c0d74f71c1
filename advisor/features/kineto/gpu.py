"""Puts the GPU's side of a trace together."""

import numpy as np

from advisor.features.kineto.attribution import Attribution
from advisor.features.kineto.communication import host_communication
from advisor.features.kineto.copies import find_copies, upload_ms
from advisor.features.kineto.decode import DeviceProperties
from advisor.features.kineto.events import Events
from advisor.features.kineto.idle import Gaps
from advisor.features.kineto.intervals import Intervals
from advisor.features.kineto.kernels import Kernels
from advisor.features.kineto.launches import Launches, computation
from advisor.features.kineto.steps import Steps, loader_waits
from advisor.features.kineto.syncs import Waits, blocking_calls
from advisor.model.trace import Device, GpuProfile

MAX_COPIES = 20


def describe_gpu(
    events: Events, launches: Launches, waits: Waits, attribution: Attribution, steps: Steps
) -> GpuProfile:
    gaps = Gaps(launches, steps)
    own_work = launches.of_steps(steps)
    kernels = Kernels(own_work, events.operators, steps)
    copies = find_copies(own_work, attribution, steps)
    return GpuProfile(
        busy_ms=steps.ms_per_step(gaps.window.total - gaps.idle.total),
        compute_ms=steps.ms_per_step((Intervals.of(computation(launches.work)) & gaps.window).total),
        idle_ms=steps.ms_per_step(gaps.idle.total),
        idle=gaps.causes(waits.calls, loader_waits(events, steps), host_communication(events)),
        kernel_launches=steps.per_step(len(kernels.table)),
        kernel_ms=steps.ms_per_step(kernels.total),
        median_kernel_us=round(float(np.median(kernels.table.duration)), 3) if len(kernels.table) else None,
        kernels=kernels.by_name(),
        math=kernels.by_precision(),
        modules=kernels.by_module(attribution.modules(kernels.calls), events.modules.names),
        backends=kernels.backends(),
        compiled=ran_compiled_code(events),
        blocked_ms=steps.ms_per_step(Intervals.of(waits.calls).total),
        blocking_calls=blocking_calls(waits, gaps.idle_after(waits.calls), events, attribution, steps),
        pageable_upload_ms=upload_ms(copies, "pageable"),
        pinned_upload_ms=upload_ms(copies, "pinned"),
        copies=copies[:MAX_COPIES],
    )


def describe_device(events: Events, launches: Launches) -> Device:
    used = (device for device in events.devices if device.id == launches.work.thread[0])
    # ROCm numbers its devices in one way for events and in another for properties.
    device = next(used, events.devices[0] if events.devices else DeviceProperties())
    major, minor = device.compute_major, device.compute_minor
    is_rocm = events.runtime.named("hip").any() or (device.name or "").startswith("AMD")
    return Device(
        name=device.name,
        platform="rocm" if is_rocm else "cuda",
        capability=None if major is None or minor is None else (major, minor),
        memory_bytes=device.total_global_mem,
    )


def ran_compiled_code(events: Events) -> bool:
    return bool(
        events.operators.named("Torch-Compiled Region|CompiledFunction").any()
        or events.gpu.named("triton_").any()
        or events.runtime.named(r"\w+GraphLaunch").any()
    )
