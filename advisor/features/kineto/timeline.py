"""One step, reduced to as many spans as a page can draw."""

import numpy as np

from advisor.features.kineto.communication import collectives
from advisor.features.kineto.events import Events
from advisor.features.kineto.kernel_names import TRANSFER
from advisor.features.kineto.launches import Launches, computation
from advisor.features.kineto.steps import Steps, loader_waits, optimizer_updates
from advisor.features.kineto.table import Table
from advisor.model.trace import Span, SpanKind, Timeline

SLOTS = 60
"""Events shorter than this fraction of the step are merged, which leaves a lane about twice as many spans at most."""
MAX_NAME_LENGTH = 80


def build_timeline(events: Events, launches: Launches, waits: Table, steps: Steps) -> Timeline:
    median = np.argsort(steps.end - steps.start)[len(steps.start) // 2]
    step = float(steps.start[median]), float(steps.end[median])
    operators = events.operators
    in_loop = np.isin(operators.thread, np.append(operators.only("autograd::|.*Backward").thread, steps.thread))
    return Timeline(
        step_ms=_ms(step[1] - step[0]),
        host=_lane(
            step,
            {
                "loader": loader_waits(events, steps),
                "optimizer": optimizer_updates(events),
                "operator": operators[in_loop],
            },
        ),
        device=_lane(step, {"kernel": computation(launches.work), "copy": launches.work.only(TRANSFER)}),
        communication=_lane(step, {"communication": collectives(events, launches)}),
        syncs=_lane(step, {"sync": waits}),
    )


def _lane(step: tuple[float, float], sources: dict[SpanKind, Table]) -> list[Span]:
    begin, finish = step
    kinds, tables = list(sources), list(sources.values())
    source = np.concatenate([np.full(len(table), index) for index, table in enumerate(tables)])
    name = np.concatenate([table.name for table in tables])
    start = np.concatenate([table.start for table in tables]).clip(begin, finish) - begin
    end = np.concatenate([table.end for table in tables]).clip(begin, finish) - begin

    # Each event keeps what earlier ones leave uncovered, so nested events drop out.
    order = np.lexsort((-end, start))
    start[order] = np.maximum(start[order], np.append(0, np.maximum.accumulate(end[order]))[:-1])
    rows = order[end[order] > start[order]]
    if not len(rows):
        return []

    length, slot_length = end - start, (finish - begin) / SLOTS
    is_long, slot = length[rows] >= slot_length, start[rows] // slot_length
    spans = []
    for group in np.split(rows, np.flatnonzero(is_long[1:] | (slot[1:] != slot[:-1])) + 1):
        longest = group[length[group].argmax()]
        spans.append(
            Span(
                name=tables[source[longest]].names[name[longest]].removeprefix("void ")[:MAX_NAME_LENGTH],
                kind=kinds[source[longest]],
                start_ms=_ms(start[group[0]]),
                # The sum and not the extent, or a GPU that idles between tiny kernels would look busy.
                ms=_ms(length[group].sum()),
                count=len(group),
            )
        )
    return spans


def _ms(microseconds: float) -> float:
    return round(float(microseconds) / 1000, 6)
