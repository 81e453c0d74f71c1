"""Watches autograd graphs: which are never used, which reach into earlier steps, and which pile up."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from .facts import Fact, Facts
from .imports import when_imported, wrap
from .sites import identity
from .variables import named_values
from .work import Event, Work, tensors_in

MOST_NODES = 100_000
ACCUMULATOR = 2**63  # sequence numbers from here on belong to leaves


def nodes_behind(roots: Iterable[Any], stop_before: int = 0) -> dict[int, Any]:
    """Nodes by sequence number. One made before `stop_before` is listed, but not followed."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending and len(found) < MOST_NODES:
        node = pending.pop()
        if node is not None and (number := node._sequence_nr()) < ACCUMULATOR and number not in found:
            found[number] = node
            if number >= stop_before:
                pending += (parent for parent, _ in node.next_functions)
    return found


class Graphs:
    def __init__(self, facts: Facts, work: Work) -> None:
        self.facts, self.work, self.sites = facts, work, facts.sites
        self.active = True
        self.in_step = False
        self.forwards: dict[Any, Fact] = {}
        self.backwards: dict[Any, Fact] = {}
        self.variables: dict[tuple[str, str], Fact] = {}
        self._unused: list[tuple[range, Fact]] = []
        self._unapplied: list[Fact] = []
        self._held: dict[str, dict[str, set[int]]] = {}
        self._step_start = self._latest_backward = 0
        work.before.append(self._before)
        work.after.append(self._after)
        when_imported("torch", self._watch_zeroing)

    def _now(self) -> int:
        return int(self.work.torch.autograd._get_sequence_nr())

    def begin_step(self) -> None:
        self.in_step = True
        if self.work.torch:
            self._step_start = self._now()

    def look_at_variables(self, loop: str, site: Fact | None) -> None:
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
                fact = self.variables.setdefault((loop, name), {"loop": site, "name": name, "nodes": []})
                fact["nodes"] = [*fact["nodes"], len(nodes)][:12]
                fact.update(form=_form(value), saved_bytes=_saved_bytes(nodes.values()))
        self._held[loop] = held

    def _before(self, event: Event) -> None:
        if event.kind == "forward":
            event.notes["first_node"] = self._now()
        elif event.kind == "backward":
            self._note_backward(event)
        elif event.kind == "update":
            self._settle([p for group in event.subject.param_groups for p in group["params"]], "applied")

    def _after(self, event: Event) -> None:
        if event.kind != "forward":
            return
        stack = self.sites.stack()
        fact = self.forwards.setdefault(
            (identity(stack), event.notes["model"]),
            {"stack": stack, "model": event.notes["model"], "calls": 0, "graphs": 0, "used": 0},
        )
        fact["calls"] += 1
        fact.update(in_step=self.in_step, training=event.subject.training)
        roots = [tensor.grad_fn for tensor in tensors_in(event.result) if tensor.grad_fn is not None]
        if roots and self.active:
            fact["graphs"] += 1
            fact["input_needs_grad"] = any(tensor.requires_grad for tensor in tensors_in(event.arguments))
            fact["weights_need_grad"] = any(weight.requires_grad for weight in event.subject.parameters())
            if "saved_bytes" not in fact:
                nodes = nodes_behind(roots, event.notes["first_node"])
                fact["saved_bytes"] = _saved_bytes(nodes.values())
            self._unused.append((range(event.notes["first_node"], self._now()), fact))

    def _note_backward(self, event: Event) -> None:
        stack = self.sites.stack()
        fact = self.backwards.setdefault(identity(stack), {"stack": stack, "calls": 0, "nodes": []})
        fact["calls"] += 1
        fact.update({name: bool(event.arguments.get(name)) for name in ("retain_graph", "create_graph")})
        if not self.active:
            return
        roots = [tensor.grad_fn for tensor in event.subject]
        nodes = nodes_behind(roots)
        fact["nodes"] = [*fact["nodes"], len(nodes)][:12]
        for _, forward in filter(lambda call: not nodes.keys().isdisjoint(call[0]), self._unused):
            forward["used"] += 1
            self._unapplied.append(forward)
        self._unused = [call for call in self._unused if nodes.keys().isdisjoint(call[0])][-2000:]
        if self._latest_backward > self._step_start and min(nodes, default=ACCUMULATOR) < self._latest_backward:
            fact["shares_graph"] = any(self._step_start <= number < self._latest_backward for number in nodes)
        self._note_carried(roots, set(nodes), fact)
        self._latest_backward = self._now()

    def _note_carried(self, roots: list[Any], nodes: set[int], backward: Fact) -> None:
        """Name the variables through which this backward pass enters a graph that an earlier one has been through."""
        entries = {number for number in nodes_behind(roots, self._step_start) if number < self._step_start}
        for loop, held in self._held.items():
            for name, numbers in held.items():
                fact = self.variables[loop, name]
                if numbers & nodes:
                    fact["backpropagated"] = True
                if min(numbers & entries, default=ACCUMULATOR) < self._latest_backward:
                    fact["carried_into"] = backward["stack"]

    def _watch_zeroing(self, torch: Any) -> None:
        @wrap(torch.optim.Optimizer, "zero_grad")
        def _(zero: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self._settle([p for group in optimizer.param_groups for p in group["params"]], "discarded")
            zero(optimizer, *args, **kwargs)

        @wrap(torch.nn.Module, "zero_grad")
        def _(zero: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            self._settle(module.parameters(), "discarded")
            zero(module, *args, **kwargs)

    def _settle(self, parameters: Iterable[Any], outcome: str) -> None:
        """Gradients from the waiting forward calls were applied by an optimizer, or thrown away."""
        if not self._unapplied:
            return
        affected, waiting = set(map(id, parameters)), []
        for forward in self._unapplied:
            if affected.isdisjoint(map(id, self.facts.models[forward["model"]][0].parameters())):
                waiting.append(forward)
            else:
                forward[outcome] = forward.get(outcome, 0) + 1
        self._unapplied = waiting[-200:]

    def result(self) -> Fact:
        return {name: list(getattr(self, name).values()) for name in ("forwards", "backwards", "variables")}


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
