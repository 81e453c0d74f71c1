"""Time by operator."""

import numpy as np

from advisor.features.kineto.launches import Launches
from advisor.features.kineto.nesting import Nesting
from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import largest, total_by_row
from advisor.model.trace import OperatorTime

MAX_OPERATORS = 40


def operator_times(nesting: Nesting, launches: Launches, steps: Steps) -> list[OperatorTime]:
    operators = nesting.ranges
    counted = steps.hold(operators.start).astype(float)
    self_time = np.maximum(operators.duration - total_by_row(nesting.parent, operators.duration, len(operators)), 0)
    launched = total_by_row(nesting.around(launches.calls), launches.work.duration, len(operators))
    calls, host, device = (operators.total_by_name(weights) for weights in (counted, self_time * counted, launched))
    on_gpu = bool(device.any())
    cost = device if on_gpu else host
    # Host time alone can earn a place: it is what a launch-bound GPU waits for.
    listed = sorted(largest(np.maximum(host, device), MAX_OPERATORS), key=lambda name: -cost[name])
    return [
        OperatorTime(
            name=operators.names[name],
            calls=steps.per_step(calls[name]),
            host_self_ms=steps.ms_per_step(host[name]),
            device_ms=steps.ms_per_step(device[name]) if on_gpu else None,
            share=cost[name] / cost.sum(),
        )
        for name in listed
    ]
