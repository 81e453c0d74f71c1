"""Watches autograd graphs: which are never used, which reach into earlier steps, and which pile up."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

from ...model.base import Site
from ...model.recording import AutogradGraphs, Backward, Forward, Variable
from ..collector import Collector, Event
from ..hooks.imports import wrap
from ..hooks.sites import identity
from ..hooks.variables import named_values
from ..hooks.work import tensors_in
from .models import Models
from .optimizers import parameters_of

MOST_NODES = 100_000
DEEP_GRAPH_NODES = 2000
STACK_BYTES = 96 * 2**20
"""Linux leaves at least 128 MiB free below the main stack."""
ACCUMULATOR = 2**63  # sequence numbers from here on belong to leaves
_node_of_edge = itemgetter(0)  # unlike a generator, it is no call for the line tracer to look at


def nodes_behind(roots: Iterable[Any], stop_before: int = 0) -> dict[int, Any]:
    """Nodes by sequence number. One made before `stop_before` is listed, but not followed."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending and len(found) < MOST_NODES:
        node = pending.pop()
        if node is not None and (number := node._sequence_nr()) < ACCUMULATOR and number not in found:
            found[number] = node
            if number >= stop_before:
                pending += map(_node_of_edge, node.next_functions)
    if len(found) > DEEP_GRAPH_NODES:
        _widen_the_stack()
    return found


@functools.cache
def _widen_the_stack() -> None:
    """torch frees nodes that Python has seen by recursion, and a chain of some 30,000 overflows the usual stack."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
        if 0 <= soft < STACK_BYTES:
            resource.setrlimit(resource.RLIMIT_STACK, (min(STACK_BYTES, hard) if hard >= 0 else STACK_BYTES, hard))


class Graphs(Collector[AutogradGraphs]):
    name = "graphs"
    fills = ("forwards", "backwards", "variables")

    def start(self) -> None:
        self.models, self.work, self.sites = self.run.use(Models), self.run.work, self.run.sites
        self.active = True
        self.forwards: dict[Any, Forward] = {}
        self.backwards: dict[Any, Backward] = {}
        self.variables: dict[tuple[str, str], Variable] = {}
        self._unused: list[tuple[range, Forward]] = []
        self._unapplied: list[Forward] = []
        self._held: dict[str, dict[str, set[int]]] = {}
        self._step_start = self._latest_backward = 0

    def _now(self) -> int:
        return int(self.work.torch.autograd._get_sequence_nr())

    def begin_step(self) -> None:
        if self.work.torch:
            self._step_start = self._now()

    def look_at_variables(self, loop: str, site: Site | None) -> None:
        """At the top of an iteration: note each variable that still holds a graph."""
        frames = self.sites.frames()
        frame = next((frame for frame in frames if not frame.f_code.co_name.endswith(("comp>", "expr>"))), None)
        if not (self.active and self.work.torch and frame and site):
            return
        held: dict[str, set[int]] = {}
        seen = set()
        for name, value in named_values(frame, depth=3):
            tensors = [tensor for tensor in _held_tensors(value) if tensor.grad_fn is not None]
            if tensors and (id(value) not in seen or "." not in name):
                seen.add(id(value))
                nodes = nodes_behind(tensor.grad_fn for tensor in tensors)
                held[name] = {tensor.grad_fn._sequence_nr() for tensor in tensors}
                new = Variable(loop=site, name=name, form="other", nodes=[], saved_bytes=0)
                record = self.variables.setdefault((loop, name), new)
                record.nodes = [*record.nodes, len(nodes)][:12]
                record.form, record.saved_bytes = _form(value), _saved_bytes(nodes.values())
        self._held[loop] = held

    def before(self, event: Event) -> None:
        if event.kind == "forward":
            event.notes["first_node"] = self._now()
        elif event.kind == "backward":
            self._note_backward(event)
        elif event.kind == "update":
            self._settle(parameters_of(event.subject), "applied")

    def after(self, event: Event) -> None:
        if event.kind != "forward":
            return
        stack = self.sites.stack()
        record = self.forwards.setdefault(
            (identity(stack), event.notes["model"]),
            Forward(stack=stack, model=event.notes["model"], calls=0, graphs=0, used=0, in_step=False, training=False),
        )
        record.calls += 1
        record.in_step, record.training = self.in_step, event.subject.training
        roots = [tensor.grad_fn for tensor in tensors_in(event.result) if tensor.grad_fn is not None]
        if roots and self.active:
            record.graphs += 1
            record.input_needs_grad = any(tensor.requires_grad for tensor in tensors_in(event.arguments))
            record.weights_need_grad = any(weight.requires_grad for weight in event.subject.parameters())
            if record.graphs == 1:
                nodes = nodes_behind(roots, event.notes["first_node"])
                record.saved_bytes = _saved_bytes(nodes.values())
            self._unused.append((range(event.notes["first_node"], self._now()), record))

    def _note_backward(self, event: Event) -> None:
        stack = self.sites.stack()
        new = Backward(stack=stack, calls=0, nodes=[], retain_graph=False, create_graph=False)
        record = self.backwards.setdefault(identity(stack), new)
        record.calls += 1
        record.retain_graph, record.create_graph = (
            bool(event.arguments.get(n)) for n in ("retain_graph", "create_graph")
        )
        if not self.active:
            return
        roots = [tensor.grad_fn for tensor in event.subject]
        nodes = nodes_behind(roots)
        record.nodes = [*record.nodes, len(nodes)][:12]
        for _, forward in filter(lambda call: not nodes.keys().isdisjoint(call[0]), self._unused):
            forward.used += 1
            self._unapplied.append(forward)
        self._unused = [call for call in self._unused if nodes.keys().isdisjoint(call[0])][-2000:]
        if self._latest_backward > self._step_start and min(nodes, default=ACCUMULATOR) < self._latest_backward:
            record.shares_graph = any(self._step_start <= number < self._latest_backward for number in nodes)
        self._note_carried(roots, set(nodes), record)
        self._latest_backward = self._now()

    def _note_carried(self, roots: list[Any], nodes: set[int], backward: Backward) -> None:
        """Name the variables through which this backward pass enters a graph that an earlier one has been through."""
        entries = {number for number in nodes_behind(roots, self._step_start) if number < self._step_start}
        for loop, held in self._held.items():
            for name, numbers in held.items():
                record = self.variables[loop, name]
                if numbers & nodes:
                    record.backpropagated = True
                if min(numbers & entries, default=ACCUMULATOR) < self._latest_backward:
                    record.carried_into = backward.stack

    def torch_imported(self, torch: Any) -> None:
        @wrap(torch.optim.Optimizer, "zero_grad")
        def _(zero: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self.safely(self._settle, parameters_of(optimizer), "discarded")
            zero(optimizer, *args, **kwargs)

        @wrap(torch.nn.Module, "zero_grad")
        def _(zero: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            self.safely(self._settle, module.parameters(), "discarded")
            zero(module, *args, **kwargs)

    def _settle(self, parameters: Iterable[Any], outcome: str) -> None:
        """Gradients from the waiting forward calls were applied by an optimizer, or thrown away."""
        if not self._unapplied:
            return
        affected, waiting = set(map(id, parameters)), []
        for forward in self._unapplied:
            if affected.isdisjoint(map(id, self.models.called[forward.model].module.parameters())):
                waiting.append(forward)
            else:
                setattr(forward, outcome, getattr(forward, outcome) + 1)
        self._unapplied = waiting[-200:]

    def result(self) -> AutogradGraphs:
        return AutogradGraphs(**{name: list(getattr(self, name).values()) for name in self.fills})


def _held_tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        return tensors_in(value[-200:], depth=3)
    if isinstance(value, deque):
        return tensors_in(list(value)[-200:], depth=3)
    return tensors_in(value, depth=3) if not isinstance(value, dict) or len(value) < 200 else iter(())


def _form(value: Any) -> str:
    """How the value is built, as far as detaching it needs to know."""
    if hasattr(type(value), "grad_fn"):
        return "tensor"
    if type(value) in (list, tuple, deque) and len(inner := {_form(item) for item in islice(value, 50)}) == 1:
        return f"{type(value).__name__} of {inner.pop()}"
    if isinstance(value, dict) and len(inner := {_form(item) for item in value.values()}) == 1:
        return f"dict of {inner.pop()}"
    return "other"


def _saved_bytes(nodes: Iterable[Any]) -> int:
    """Memory that the nodes keep for a backward pass, weights left out."""
    storages = {}
    for tensor in (tensor for node in islice(nodes, 3000) for tensor in _saved_tensors(node)):
        base = tensor if tensor._base is None else tensor._base
        if not (base.is_leaf and base.requires_grad) and not (tensor.is_sparse or tensor.is_nested):
            with contextlib.suppress(RuntimeError):  # it has no storage of its own
                size = min(tensor.untyped_storage().nbytes(), tensor.numel() * tensor.element_size())
                storages[tensor.data_ptr()] = size
    return sum(storages.values())


def _saved_tensors(node: Any) -> Iterator[Any]:
    with contextlib.suppress(RuntimeError, AttributeError):  # a backward pass has freed them
        for name in _saved_names(node.__class__):
            if not getattr(getattr(node, name), "unpack_hook", None):  # unpacking would rerun a checkpoint
                yield from tensors_in(getattr(node, name.removeprefix("_raw")))


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
