"""Finds where the host waits for the GPU."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from advisor.features.kineto.attribution import Attribution
from advisor.features.kineto.events import Events
from advisor.features.kineto.kernel_names import DOWNLOAD, UPLOAD
from advisor.features.kineto.launches import Launches
from advisor.features.kineto.nesting import Nesting, outermost
from advisor.features.kineto.steps import Steps, optimizer_steps
from advisor.features.kineto.table import NONE, Floats, Ints, Mask, Table, take
from advisor.model.base import Site
from advisor.model.trace import BlockingCall, SyncKind

MAX_BLOCKING_CALLS = 30
SYNCHRONOUS = r"(cuda|hip|cu)((Device|Stream|Event|Ctx)Synchronize|Memcpy(WithStream|DtoH|HtoD)?)(_v2|_ptsz|_ptds)*$"

_KINDS: tuple[SyncKind, ...] = ("explicit", "read", "upload")


@dataclass(frozen=True)
class Waits:
    calls: Table
    kind: Ints
    """Indexes into `_KINDS`."""
    continues: Mask
    """The sync after a blocking copy. To the user, the two are one wait."""


def find_waits(launches: Launches, operators: Nesting, steps: Steps) -> Waits:
    runtime = launches.runtime
    reads, uploads = _launchers(launches, DOWNLOAD), _launchers(launches, UPLOAD)
    # An "async" copy from or to pageable memory blocks, and a download's whole wait sits in it.
    blocks = runtime.named(SYNCHRONOUS) | ((reads | uploads) & _launchers(launches, ".*Pageable"))
    # A thread that launches nothing, such as a watchdog, holds up nothing.
    relevant = np.isin(runtime.thread, np.append(launches.calls.thread, steps.thread)) & steps.hold(runtime.start)
    rows = np.flatnonzero((blocks | reads | uploads) & relevant & ~_closing_sync(launches))
    rows = rows[np.argsort(runtime.thread[rows], kind="stable")]
    calls, kind, blocks = runtime[rows], (reads + 2 * uploads)[rows].clip(max=2), blocks[rows]

    previous = np.arange(len(rows)) - 1
    operator = operators.around(calls)
    follows_copy = (kind == 0) & (take(kind, previous, 0) != 0) & (operator != NONE)
    follows_copy &= operator == take(operator, previous)
    kind = np.where(follows_copy, take(kind, previous, 0), kind)
    continues = follows_copy & take(blocks, previous, False)
    kept = np.flatnonzero(blocks)
    kept = kept[np.argsort(calls.start[kept], kind="stable")]
    return Waits(calls[kept], kind[kept], continues[kept])


def blocking_calls(
    waits: Waits, idle_after: Floats, events: Events, attribution: Attribution, steps: Steps
) -> list[BlockingCall]:
    calls = waits.calls
    # The outermost operator is the one that the user wrote: `aten::item`, not `aten::_local_scalar_dense`.
    operators = outermost(events.operators.only("aten::"))
    names = [None if row == NONE else operators.name_of(row) for row in Nesting(operators).around(calls)]
    in_optimizer = (Nesting(optimizer_steps(events)).around(calls) != NONE).tolist()
    groups: dict[tuple[Site | None, str | None, int, bool], list[int]] = defaultdict(list)
    for row, key in enumerate(zip(attribution.sites(calls), names, waits.kind.tolist(), in_optimizer, strict=True)):
        groups[key].append(row)
    found = [
        BlockingCall(
            site=site,
            operator=operator,
            call=calls.names[np.bincount(calls.name[rows], calls.duration[rows] + 1e-9).argmax()],
            kind=_KINDS[kind],
            in_optimizer=optimizing,
            calls=steps.per_step((~waits.continues[rows]).sum()),
            blocked_ms=steps.ms_per_step(calls.duration[rows].sum()),
            idle_after_ms=steps.ms_per_step(idle_after[rows].sum()),
        )
        for (site, operator, kind, optimizing), rows in groups.items()
    ]
    return sorted(found, key=lambda call: (-call.idle_after_ms, -call.blocked_ms))[:MAX_BLOCKING_CALLS]


def _launchers(launches: Launches, pattern: str) -> Mask:
    """The runtime calls that launched a GPU event with such a name."""
    return np.isin(np.arange(len(launches.runtime)), launches.call[launches.work.named(pattern)])


def _closing_sync(launches: Launches) -> Mask:
    """The profiler waits for the device as it stops, which is no part of the loop."""
    closing = np.zeros(len(launches.runtime), dtype=bool)
    last = np.flatnonzero(launches.runtime.named(r"(cuda|hip)DeviceSynchronize"))[-1:]
    closing[last] = last > launches.call.max(initial=NONE)
    return closing
