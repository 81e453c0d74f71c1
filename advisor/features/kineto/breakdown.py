"""Divides the forward and backward passes among the modules and lines that our own runs mark."""

import numpy as np

from advisor.features.kineto.attribution import Attribution
from advisor.features.kineto.counting import count_arithmetic
from advisor.features.kineto.events import Events
from advisor.features.kineto.kernel_names import COLLECTIVE
from advisor.features.kineto.launches import join_launches
from advisor.features.kineto.nesting import Nesting
from advisor.features.kineto.steps import Steps, find_steps
from advisor.features.kineto.table import NONE, Floats, Ints, Table, take, total_by_row
from advisor.model.recording import Breakdown, Spent


def break_down(events: Events) -> Breakdown:
    steps = find_steps(events)
    launches = join_launches(events).of_steps(steps)
    modules = steps.during(events.modules)
    nodes = steps.during(events.operators.only("autograd::engine::evaluate_function"))
    # A checkpoint calls modules inside a node, and a gradient penalty runs nodes inside a module.
    ranges, order = _together(modules, nodes)
    nesting, work = Nesting(ranges), launches[~launches.work.named(COLLECTIVE)]
    host = np.maximum(ranges.duration - total_by_row(nesting.parent, ranges.duration, len(ranges)), 0)
    device = total_by_row(nesting.around(work.calls), work.work.duration, len(ranges))
    is_backward = Nesting(nodes).at(ranges.thread, ranges.start) != NONE

    node_thread, node_moment = Attribution(events, steps).origins(nodes)
    thread, moment = np.append(modules.thread, node_thread)[order], np.append(modules.start, node_moment)[order]
    module = np.append(modules.name, take(modules.name, Nesting(modules).at(node_thread, node_moment)))[order]
    line = take(events.lines.name, Nesting(events.lines).at(thread, moment))
    # Outside its nodes, a backward pass may wait for other ranks.
    beside = max(0.0, float(events.annotations.only(r"advisor\.backward").duration.sum() - host[is_backward].sum()))

    forward, backward = ((host * rows, device * rows) for rows in (~is_backward, is_backward))
    return Breakdown(
        forward=_by_name(modules.names, module, *forward, 0, steps),
        backward=_by_name(modules.names, module, *backward, beside, steps),
        backward_by_line=_by_name(events.lines.names, line, *backward, beside, steps),
        count=count_arithmetic(events, launches, steps),
    )


def _together(first: Table, second: Table) -> tuple[Table, Ints]:
    """Their times in one table, and for each of its rows the place in the two laid end to end."""
    thread = np.append(first.thread, second.thread)
    start, end = np.append(first.start, second.start), np.append(first.end, second.end)
    order, unused = np.lexsort((-end, start)), np.full(len(start), NONE)
    return Table([], unused, thread[order], start[order], end[order], unused, unused), order


def _by_name(names: list[str], rows: Ints, host: Floats, device: Floats, rest: float, steps: Steps) -> dict[str, Spent]:
    on_host, on_device = (total_by_row(rows + 1, times, len(names) + 1) for times in (host, device))
    on_host[0] += rest
    return {
        name: Spent(host_ms=steps.ms_per_step(host_time), device_ms=steps.ms_per_step(device_time))
        for name, host_time, device_time in zip(["", *names], on_host, on_device, strict=True)
        if host_time or device_time
    }
