"""Sorts a trace's events, of any schema, into one compact table for each kind."""

from array import array
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from advisor.features.kineto.decode import (
    RECORD_FEWER_STEPS,
    DeviceProperties,
    DistributedInfo,
    ForeignFileError,
    RawEvent,
    read_pieces,
)
from advisor.features.kineto.flops import FORMULAS, describe_call
from advisor.features.kineto.frames import user_place
from advisor.features.kineto.table import NONE, Floats, Table
from advisor.model.base import AdvisorError

MAX_EVENTS = 20_000_000

_LINE, _MODULE, _STACK_MODULE = "advisor.line ", "advisor.module ", "nn.Module: "
# The old schema files these under operators.
_ANNOTATIONS = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)", "nccl:", "gloo:", "advisor.")
_HOST_CATEGORIES = frozenset({"cpu_op", "Operator", "operator", "user_annotation"})
_RUNTIME_CATEGORIES = frozenset({"cuda_runtime", "cuda_driver", "Runtime", "runtime"})
_GPU_CATEGORIES = frozenset({"kernel", "Kernel", "gpu_memcpy", "Memcpy", "memcpy", "gpu_memset", "Memset", "memset"})


@dataclass(frozen=True)
class Events:
    operators: Table
    """A backward node's `size` is torch's number for the thread that made it."""
    products: Table
    """The operators whose arithmetic can be counted, named by their arguments."""
    annotations: Table
    runtime: Table
    gpu: Table
    lines: Table
    """Named `file:line`."""
    functions: Table
    """From stacks, named `file:line`: the user's functions at their first line, and the calls that they make."""
    stacks_name_calls: bool
    """Only newer torch records the line that a call came from."""
    modules: Table
    allocations: Floats
    """Rows of time, device type, device id, change, total allocated and total reserved. NaN where not given."""
    devices: list[DeviceProperties]
    distributed: DistributedInfo


def load_events(path: Path) -> Events:
    collector = _Collector()
    count = 0
    for piece in read_pieces(path):
        count += len(piece.trace_events)
        if count > MAX_EVENTS:
            raise AdvisorError(f"{path} is past the limit of {MAX_EVENTS:,} events. {RECORD_FEWER_STEPS}")
        collector.add(piece.trace_events)
        collector.devices += piece.device_properties
        collector.distributed = piece.distributed_info or collector.distributed
    events = collector.finish()
    if not any(map(len, (events.operators, events.annotations, events.runtime, events.gpu))):
        raise ForeignFileError(path, "it holds no PyTorch operators or GPU events")
    return events


class _Ids(dict[int | str, int]):
    """Numbers its keys in order of appearance."""

    def __missing__(self, key: int | str) -> int:
        self[key] = len(self)
        return self[key]


class _Rows:
    def __init__(self) -> None:
        self.names = _Ids()
        self.numbers = array("d")

    def add(self, name: str, event: RawEvent, thread: int, link: int | None = None, size: int | None = None) -> None:
        link = NONE if link is None else link
        self.numbers.fromlist([self.names[name], thread, event.ts, event.dur, link, NONE if size is None else size])

    @property
    def matrix(self) -> Floats:
        return np.frombuffer(self.numbers).reshape(-1, 6)

    def finish(self, origin: float) -> Table:
        """Ordered by start, with a range before those that it encloses."""
        rows = self.matrix
        rows = rows[np.isfinite(rows).all(axis=1) & (rows[:, 3] >= 0) & (rows[:, 2] >= origin)]
        name, thread, start, duration, link, size = rows[np.lexsort((-rows[:, 3], rows[:, 2]))].T
        start = start - origin
        names = list(map(str, self.names))
        return Table(
            names, name.astype(int), thread.astype(int), start, start + duration, link.astype(int), size.astype(int)
        )


@dataclass
class _Collector:
    operators: _Rows = field(default_factory=_Rows)
    products: _Rows = field(default_factory=_Rows)
    annotations: _Rows = field(default_factory=_Rows)
    runtime: _Rows = field(default_factory=_Rows)
    gpu: _Rows = field(default_factory=_Rows)
    lines: _Rows = field(default_factory=_Rows)
    functions: _Rows = field(default_factory=_Rows)
    modules: _Rows = field(default_factory=_Rows)
    allocations: list[Floats] = field(default_factory=list)
    stacks_name_calls: bool = False
    threads: _Ids = field(default_factory=_Ids)
    devices: list[DeviceProperties] = field(default_factory=list)
    distributed: DistributedInfo = field(default_factory=DistributedInfo)

    def add(self, events: list[RawEvent]) -> None:
        allocations = []
        for event in events:
            category, args = event.cat, event.args
            if event.ph != "X":
                if event.name == "[memory]":
                    allocations.append(
                        (event.ts, args.device_type, args.device_id, args.change, args.allocated, args.reserved)
                    )
            elif category in _HOST_CATEGORIES:
                self._add_host(event)
            elif category == "python_function":
                self._add_python(event)
            elif category in _RUNTIME_CATEGORIES:
                self.runtime.add(event.name, event, self.threads[event.tid], args.correlation)
            elif category in _GPU_CATEGORIES:
                self.gpu.add(event.name, event, args.device or 0, args.correlation, args.copied_bytes)
        self.allocations.append(np.array(allocations, dtype=float).reshape(-1, 6))

    def _add_host(self, event: RawEvent) -> None:
        name, thread = event.name, self.threads[event.tid]
        if event.cat != "user_annotation" and not name.startswith(_ANNOTATIONS):
            self.operators.add(name, event, thread, event.args.sequence, event.args.forward_thread)
            if name in FORMULAS:
                self.products.add(describe_call(event), event, thread)
        elif name.startswith(_LINE):
            self.lines.add(name.removeprefix(_LINE), event, thread)
        elif name.startswith(_MODULE):
            self.modules.add(name.removeprefix(_MODULE), event, thread)
        else:
            self.annotations.add(name, event, thread)
        if event.args.call_stack and (place := user_place(event.args.call_stack)):
            self.lines.add(place, event, thread)

    def _add_python(self, event: RawEvent) -> None:
        name = event.name
        if caller := event.args.called_from:
            self.stacks_name_calls = True
            if place := user_place(caller):
                self.functions.add(place, event, self.threads[event.tid])
        if name.startswith(("<", "torch/")):
            return
        if name.startswith(_STACK_MODULE):
            self.modules.add(name.removeprefix(_STACK_MODULE), event, self.threads[event.tid])
        elif place := user_place(name):
            self.functions.add(place, event, self.threads[event.tid])

    def finish(self) -> Events:
        kinds = (self.operators, self.annotations, self.runtime, self.gpu, self.lines, self.functions, self.modules)
        origin = _origin(np.concatenate([rows.matrix[:, 2] for rows in kinds]))
        operators, annotations, runtime, gpu, lines, functions, modules = (rows.finish(origin) for rows in kinds)
        allocations = np.concatenate(self.allocations)
        allocations[:, 0] -= origin
        return Events(
            operators,
            self.products.finish(origin),
            annotations,
            runtime,
            gpu,
            lines,
            functions,
            self.stacks_name_calls,
            modules,
            allocations,
            self.devices,
            self.distributed,
        )


def _origin(starts: Floats) -> float:
    """The earliest start. Beside wall-clock times, a start of 0 marks a record that CUPTI left unfinished."""
    starts = starts[np.isfinite(starts)]
    if not len(starts):
        return 0
    return float(starts[starts > 0].min() if starts.max() > 1e11 else starts.min())
