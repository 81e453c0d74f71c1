"""Collectives, and how much of them is hidden behind computation."""

from advisor.features.kineto.events import Events
from advisor.features.kineto.intervals import Intervals
from advisor.features.kineto.kernel_names import COLLECTIVE
from advisor.features.kineto.launches import Launches, computation
from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import Table
from advisor.model.trace import Communication


def collectives(events: Events, launches: Launches) -> Table:
    """NCCL's and RCCL's run as kernels, and gloo's on host threads."""
    kernels = launches.work.only(COLLECTIVE)
    return kernels if len(kernels) else events.annotations.only("gloo:")


def host_communication(events: Events) -> Intervals:
    return Intervals.of(events.annotations.only("nccl:|gloo:")) | Intervals.of(
        events.operators.only("c10d::|record_param_comms")
    )


def describe_communication(events: Events, launches: Launches, steps: Steps) -> Communication | None:
    calls = collectives(events, launches)
    under_way = Intervals.of(calls) & steps.window
    if not under_way.total:
        return None
    exposed = (under_way - Intervals.of(computation(launches.work))).total if len(launches.work) else None
    return Communication(
        calls=steps.per_step(len(steps.during(calls))),
        ms=steps.ms_per_step(under_way.total),
        exposed_ms=None if exposed is None else steps.ms_per_step(exposed),
        overlap_share=None if exposed is None else max(1 - exposed / under_way.total, 0),
    )
