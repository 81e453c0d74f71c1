"""Traces host events back to the user's line and module."""

from functools import cached_property

import numpy as np

from advisor.features.kineto.events import Events
from advisor.features.kineto.nesting import Nesting
from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import NONE, Floats, Ints, Table, find, take
from advisor.model.base import Site

_BACKWARD = r"autograd::engine::evaluate_function|\w+Backward\d*$"


class Attribution:
    def __init__(self, events: Events, steps: Steps) -> None:
        self._events = events
        self._loop_thread = steps.thread

    @cached_property
    def operators(self) -> Nesting:
        return Nesting(self._events.operators)

    @cached_property
    def _backward(self) -> Nesting:
        return Nesting(self._events.operators.only(_BACKWARD))

    @cached_property
    def _places(self) -> Nesting:
        return Nesting(self._events.lines if len(self._events.lines) else self._events.functions)

    def sites(self, calls: Table, *, at_start: bool = False) -> list[Site | None]:
        """`at_start` is for ranges with more user code inside them, such as a loader with its dataset."""
        rows = self._places.at(calls.thread, calls.start if at_start else calls.middle)
        # On a GPU, autograd works on a thread of its own while the loop's thread stands at `backward()`.
        on_loop_thread = self._places.at(np.full(len(calls), self._loop_thread), calls.middle)
        rows = np.where((rows == NONE) & (self._backward.around(calls) != NONE), on_loop_thread, rows)
        places = self._places.ranges
        ids = take(places.name, rows).tolist()
        sites = {place: _parse_site(places.names[place]) for place in set(ids) - {NONE}}
        return [sites.get(place) for place in ids]

    def modules(self, calls: Table) -> Ints:
        """Indexes into the modules' names. Backward work goes to the module whose forward made its node."""
        modules = Nesting(self._events.modules)
        nodes = self._backward.around(calls)
        through_forward = take(modules.at(*self.origins(self._backward.ranges)), nodes)
        direct = modules.around(calls)
        return take(modules.ranges.name, np.where(direct != NONE, direct, through_forward))

    def origins(self, nodes: Table) -> tuple[Ints, Floats]:
        """The thread and the moment at which each backward node was made. An unknown one is on no thread."""
        operators = self._events.operators
        forward = operators[(operators.link != NONE) & (operators.size <= 0) & ~operators.named(_BACKWARD)]
        # Each thread numbers its own nodes, and autograd's makes some in a checkpoint or for a second derivative.
        on_loop_thread = forward.thread == self._loop_thread
        made_there = nodes.size == next(iter(nodes.size[nodes.link != NONE]), NONE)
        here, elsewhere = (
            find(np.where(own, forward.link, NONE), nodes.link) for own in (on_loop_thread, ~on_loop_thread)
        )
        rows = np.where(made_there & (here != NONE), here, elsewhere)
        # Just after its start: a custom function runs other lines of the user's in its middle.
        return take(forward.thread, rows), take(np.minimum(forward.middle, forward.start + 0.5), rows)


def _parse_site(place: str) -> Site | None:
    file, _, line = place.rpartition(":")
    return Site(file=file, line=int(line)) if line.isdecimal() else None
