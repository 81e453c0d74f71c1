"""Keeps runs in the same state, so that rounding cannot grow between them, and records each update.

Before an update, a follower notes its own weights and gradients and then takes the leader's. Gradients are thus
compared from the same weights, and updates from the same gradients.
"""

import math
from collections.abc import Callable
from typing import Any

from ...model.gating import Moved, Parameter, Sketch
from ..collectors.graphs import nodes_behind
from ..collectors.optimizers import parameters_of
from ..hooks.imports import when_imported, wrap
from ..hooks.work import Event, Work
from .census import Census
from .sketches import change, local, sketch
from .tape import Entry, Tape, pack, unpack

MOST_EXACT_VALUES = 4_000_000
MOST_EXACT_BYTES = 300_000_000
"""For a larger update, or on a longer tape, the leader hands on only the signs of its gradients."""


class LockStep:
    def __init__(self, work: Work, census: Census, tape: Tape, jitter: float) -> None:
        self.work, self.census, self.tape = work, census, tape
        self.leaders_next: Callable[[], Entry] | None = None
        """None in the run that leads."""
        self.on_update: Callable[[dict[int, Moved]], None] = lambda _: None
        self.has_optimizer: Callable[[], bool] = lambda: False
        self.described: dict[int, Parameter] = {}
        self.loss_scale = 1.0
        self._jitter, self._jittered = jitter, set[int]()
        self._numbers: dict[int, tuple[Any, int]] = {}
        self._names: dict[int, tuple[int, str]] = {}
        self._open: list[tuple[Any, Moved, Sketch]] = []
        """Each parameter of the update under way, with its record and the values that it starts from."""
        self._adopted: list[Any] = []
        work.before.append(self._before)
        work.after.append(self._after)
        when_imported("torch", self._install)

    def _install(self, torch: Any) -> None:
        @wrap(torch.amp.GradScaler, "scale")
        def _(scale: Any, scaler: Any, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            self.loss_scale = scaler.get_scale()
            return scaled

    def _before(self, event: Event) -> None:
        if event.kind == "forward" and self._jitter:
            self._move([each for each in event.subject.parameters() if id(each) not in self._jittered])
        elif event.kind == "update":
            self._spoil_new_memory(event)
            overflowed = getattr(event.subject, "found_inf", None)  # a fused optimizer skips and unscales for itself
            if not (overflowed is not None and bool(overflowed)) and not _asks_for_gradients(event.subject):
                self._synchronise(parameters_of(event.subject), float(getattr(event.subject, "grad_scale", None) or 1))

    def _after(self, event: Event) -> None:
        outer = self.work.open[0]
        if event.kind == "update":
            self.work.torch.empty_like = event.notes["empty_like"]
        elif event.kind == "backward" and outer.kind == "update" and _asks_for_gradients(outer.subject):
            self._synchronise(parameters_of(outer.subject), 1)
        elif event.kind == "backward" and not self.has_optimizer():
            self._synchronise(self._trained_by_hand(event), 1)
        else:
            return
        for parameter, record, start in self._open:
            record.update = change(start, sketch(parameter))
        self._move(self._adopted)
        self._open, self._adopted = [], []

    def _spoil_new_memory(self, event: Event) -> None:
        """State that an optimizer allocates and never fills would otherwise pass for zeros, by luck."""
        empty_like = event.notes["empty_like"] = self.work.torch.empty_like

        def spoiled(*args: Any, **kwargs: Any) -> Any:
            tensor = empty_like(*args, **kwargs)
            return tensor.fill_(math.nan) if tensor.is_floating_point() and not tensor.is_sparse else tensor

        self.work.torch.empty_like = spoiled

    def _trained_by_hand(self, event: Event) -> list[Any]:
        weights = {id(each): each for model in self.census.models() for each in model.parameters()}
        if any(each.grad is not None for each in weights.values()):
            return list(weights.values())
        nodes = nodes_behind(tensor.grad_fn for tensor in event.subject).values()
        leaves = (getattr(parent, "variable", None) for node in nodes for parent, _ in node.next_functions)
        return list({id(leaf): leaf for leaf in leaves if leaf is not None}.values())

    def _synchronise(self, parameters: list[Any], scale: float) -> None:
        trained = self._in_order([each for each in parameters if each.grad is not None])
        records = [Moved(weights=sketch(each), gradient=sketch(each.grad, scale)) for each in trained]
        entry = self.leaders_next() if self.leaders_next else self._lead(trained, records, scale)
        by_number = {}
        for parameter, record in zip(trained, records, strict=True):
            number = self._number(parameter, record.weights, entry["parameters"])
            by_number[number] = record
            if given := entry["parameters"].get(number):
                self._adopt(parameter, given, scale)
            self._open.append((parameter, record, given["sketch"] if given and given["weights"] else record.weights))
        self.on_update(by_number)

    def _lead(self, trained: list[Any], records: list[Moved], scale: float) -> Entry:
        coarsely = sum(each.numel() for each in trained) > MOST_EXACT_VALUES or self.tape.bytes > MOST_EXACT_BYTES
        given = {
            self._number(parameter, record.weights, {}): {
                "sketch": record.weights,
                "gradient": pack(local(parameter.grad) / scale if scale != 1 else local(parameter.grad), coarsely),
                "weights": None if coarsely else pack(local(parameter)),
            }
            for parameter, record in zip(trained, records, strict=True)
        }
        entry = {"kind": "update", "parameters": given}
        self.tape.write(entry)
        return entry if coarsely else {"parameters": {}}

    def _adopt(self, parameter: Any, given: Entry, scale: float) -> None:
        gradient = unpack(given["gradient"], parameter.device) * scale
        if parameter.grad.is_sparse:
            parameter.grad = (gradient if gradient.is_sparse else gradient.to_sparse(1)).to(parameter.dtype)
        else:
            local(parameter.grad).data.copy_(gradient.to_dense())
        if given["weights"]:
            local(parameter).data.copy_(unpack(given["weights"], parameter.device))
            self._adopted.append(parameter)

    def _in_order(self, parameters: list[Any]) -> list[Any]:
        """As the models hold them, which regrouping them for the optimizer does not change."""
        if any(id(each) not in self._numbers for each in parameters):
            named = (pair for model in self.census.models() for pair in model.named_parameters())
            self._names = {id(each): (index, name) for index, (name, each) in enumerate(named)}
            for key in self._numbers.keys() & self._names.keys():  # a model may have become part of another
                self.described[self._numbers[key][1]].name = self._names[key][1]
        return sorted(parameters, key=lambda each: self._names.get(id(each), (len(self._names),))[0])

    def _number(self, parameter: Any, weights: Sketch, offered: dict[int, Entry]) -> int:
        """The leader's number for the tensor of this shape that is nearest in value. Names may have changed."""
        if id(parameter) not in self._numbers:
            shape = local(parameter).shape
            free = [n for n, given in offered.items() if n not in self.described and given["gradient"][1] == shape]
            own = -1 - len(self._numbers) if self.leaders_next else len(self._numbers)
            number = min(free, key=lambda n: math.dist(offered[n]["sketch"][1], weights[1]), default=own)
            self._numbers[id(parameter)] = parameter, number
            self.described[number] = Parameter(
                name=self._names.get(id(parameter), (0, f"a tensor of shape {list(shape)}"))[1],
                size=shape.numel(),
                roundoff=self.work.torch.finfo(parameter.dtype).eps,
            )
        return self._numbers[id(parameter)][1]

    def _move(self, weights: list[Any]) -> None:
        """A control moves each weight by up to `jitter` of itself, to show what rounding can do to this model."""
        torch = self.work.torch
        if self._jitter:
            generator = torch.Generator().manual_seed(len(self._jittered))
            for weight in (w for w in weights if w.is_floating_point() and not torch.nn.parameter.is_lazy(w)):
                values = local(weight).data
                noise = torch.rand(values.shape, generator=generator, device="cpu").mul_(2).sub_(1)
                values.addcmul_(values, noise.to(values), value=self._jitter)
                self._jittered.add(id(weight))


def _asks_for_gradients(optimizer: Any) -> bool:
    """Several times within one step, through a closure."""
    return any(kind.__name__ == "LBFGS" for kind in type(optimizer).__mro__)
