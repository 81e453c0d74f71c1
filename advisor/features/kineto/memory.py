"""Tensor memory, from the events that `profile_memory=True` adds."""

import numpy as np

from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import Floats, take
from advisor.model.trace import TraceMemory

MAX_SAMPLES = 200

# c10::DeviceType. torch calls a ROCm device `cuda` as well.
_HOST, _CUDA, _HIP = 0, 1, 6


def describe_memory(allocations: Floats, steps: Steps) -> list[TraceMemory]:
    allocations = allocations[np.argsort(allocations[:, 0], kind="stable")]
    device_type, device_id = allocations[:, 1], np.nan_to_num(allocations[:, 2])
    on_gpu = np.isin(device_type, (_CUDA, _HIP))
    devices = {f"cuda:{index:.0f}": on_gpu & (device_id == index) for index in np.unique(device_id[on_gpu])}
    devices["host"] = device_type == _HOST
    return [_describe(device, allocations[rows], steps) for device, rows in devices.items() if rows.any()]


def lacks_totals(allocations: Floats) -> bool:
    return bool(np.isnan(allocations[:, 4]).any())


def _describe(device: str, allocations: Floats, steps: Steps) -> TraceMemory:
    time, _, _, change, allocated, reserved = np.nan_to_num(allocations).T
    if lacks_totals(allocations):
        # The old schema has only changes. Freeing more than was allocated proves an earlier balance.
        allocated = np.cumsum(change)
        allocated -= min(allocated.min(), 0)
    last_in_step = np.searchsorted(time, steps.end[:MAX_SAMPLES], side="right") - 1
    return TraceMemory(
        device=device,
        peak_allocated_bytes=int(allocated.max()),
        peak_reserved_bytes=int(reserved.max()) or None,
        step_end_bytes=take(allocated, last_in_step, allocated[0] - change[0]).astype(int).tolist(),
    )
