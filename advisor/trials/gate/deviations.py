"""How far apart two runs computed, update by update."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from advisor.model.gating import Call, GateRun, GateUpdate, Line, Moved, Sketch

Kind = Literal[
    "inputs", "outputs", "loss", "weights", "gradient", "gradient size", "update", "length", "rates", "state",
    "printed", "saved text", "saved tensor", "saved bytes",
]  # fmt: skip
SMALL_GRADIENT = 0.03
"""A gradient below this share of the largest is measured against that share: it may be nothing but rounding."""
SAME_BITS = 1e-12
"""Sums over the same values may differ by this much, with the number of threads."""
SAME_INPUTS = 1e-4
MOST_REORDERED_CALLS = 32


@dataclass(frozen=True)
class Deviation:
    kind: Kind
    update: int
    """How many updates came before it."""
    size: float
    """Relative. Infinite where the two are not of one form."""
    words: str
    figure: str = ""
    """What it is one instance of, where that is finer than its kind. A control is asked about the same figure."""
    tensor: str | None = None
    file: str | None = None
    in_training: bool = False
    changed_lines: Sequence[Line] | None = None

    @property
    def is_of_form(self) -> bool:
        return self.kind == "saved tensor" and self.size == math.inf


def in_computing(old: GateRun, new: GateRun) -> Iterator[Deviation]:
    for index, (a, b) in enumerate(zip(old.updates, new.updates, strict=False)):
        yield from _in_calls(index, a.calls, b.calls)
        yield from _in_loss(index, a, b)
        yield from _in_parameters(index, a, b, old, new)
    yield from _in_lengths(old, new)
    if old.ended == new.ended == "completed":
        yield from _in_calls(len(old.updates), old.last_calls, new.last_calls)
        yield from _in_state(old, new)


def apart(a: Sketch, b: Sketch, floor: float = 0) -> float:
    if (a.norm is None) != (b.norm is None):
        return math.inf
    distance = max(math.dist(a.sums, b.sums), abs((a.norm or 0) - (b.norm or 0)))
    return distance and distance / max(a.norm or 0, b.norm or 0, math.hypot(*a.sums), math.hypot(*b.sums), floor)


def by(size: float) -> str:
    return (
        "is not finite in one of them"
        if size == math.inf
        else f"differs by {size:.2%}"
        if size >= 1e-3
        else f"differs by {size:.1e} of its size"
    )


def _in_calls(index: int, old: list[Call], new: list[Call]) -> Iterator[Deviation]:
    """Only where both call a model as often with the same shapes: a patch may merge calls, or save some."""
    groups: defaultdict[tuple[str, str], tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
    for side, calls in enumerate((old, new)):
        for call in calls:
            groups[call.model, call.shapes][side].append(call)
    for (model, _), (before, after) in groups.items():
        worst: dict[tuple[Kind, bool], Deviation] = {}
        for a, b in zip(before, after, strict=True) if len(before) == len(after) else ():
            size = _farthest(a.outputs, b.outputs)
            if size > SAME_INPUTS and len(after) <= MOST_REORDERED_CALLS:
                size = min(_farthest(a.outputs, other.outputs) for other in after)
            kind: Kind = "inputs" if _farthest(a.inputs, b.inputs) > max(SAME_INPUTS, size / 100) else "outputs"
            if size > (worst[kind, a.training].size if (kind, a.training) in worst else SAME_BITS):
                words = f"The output of `{model}` {by(size)}" + (", and so does its input" * (kind == "inputs"))
                words += f". It is in {'train' if b.training else 'eval'} mode, and was not" * (
                    a.training != b.training
                )
                worst[kind, a.training] = Deviation(
                    kind, index, size, f"{words}.", tensor=model, in_training=a.training
                )
        yield from worst.values()


def _farthest(old: list[Sketch], new: list[Sketch]) -> float:
    return max((apart(a, b) for a, b in zip(old, new, strict=False)), default=0.0)


def _in_loss(index: int, a: GateUpdate, b: GateUpdate) -> Iterator[Deviation]:
    if a.is_finite != b.is_finite:
        yield Deviation("loss", index, math.inf, f"The loss is {'no longer ' * a.is_finite}finite.", in_training=True)
    elif a.loss is not None and b.loss is not None and a.loss != b.loss:
        size = abs(a.loss - b.loss) / max(abs(a.loss), abs(b.loss), 1e-2)
        yield Deviation("loss", index, size, f"The loss is {b.loss:.7g}, and was {a.loss:.7g}.", in_training=True)


def _in_parameters(index: int, a: GateUpdate, b: GateUpdate, old: GateRun, new: GateRun) -> Iterator[Deviation]:
    """The worst tensor for each kind."""
    moves = [*a.parameters.values(), *b.parameters.values()]
    floor = SMALL_GRADIENT * max((each.gradient.norm or 0 for each in moves), default=0)
    least_weight = SMALL_GRADIENT * max((each.weights.norm or 0 for each in moves), default=0)
    worst: dict[Kind, tuple[float, int]] = {}
    for number in sorted(a.parameters.keys() | b.parameters.keys(), key=abs):
        x, y = (side.parameters.get(number) or _idle(other.parameters[number]) for side, other in ((a, b), (b, a)))
        norms = [Sketch(each.gradient.norm, []) for each in (x, y)]
        sizes: dict[Kind, float] = {
            "weights": apart(x.weights, y.weights, least_weight),
            "gradient": apart(x.gradient, y.gradient, floor),
            "gradient size": apart(norms[0], norms[1], floor),
            "update": _update_apart(x, y, (old.parameters.get(number) or new.parameters[number]).roundoff),
        }
        worst |= {kind: (size, number) for kind, size in sizes.items() if size > worst.get(kind, (SAME_BITS,))[0]}
    for kind, (size, number) in sorted(worst.items(), key=lambda item: get_args(Kind).index(item[0])):
        name = (old.parameters.get(number) or new.parameters[number]).name
        words = f"The {'value' if kind == 'weights' else kind} of `{name}` {by(size)}."
        if (number in a.parameters) != (number in b.parameters):
            words = f"`{name}` is {'no longer' if number in a.parameters else 'now'} trained in this update."
        yield Deviation(kind, index, size, words, tensor=name, in_training=True)


def _idle(moved: Moved) -> Moved:
    nothing = Sketch(0, [0] * len(moved.gradient.sums))
    return Moved(weights=moved.weights, gradient=nothing, update=nothing)


def _update_apart(a: Moved, b: Moved, roundoff: float) -> float:
    """Beyond the rounding of the weights themselves, which is large beside a small update."""
    if not a.update or not b.update:
        return 0.0
    size, scale = apart(a.update, b.update), max(a.update.norm or 0, b.update.norm or 0)
    if size <= SAME_BITS or size == math.inf:
        return size
    rounding = 2 * roundoff * max(a.weights.norm or 0, math.hypot(*a.weights.sums))
    return max(2 * SAME_BITS, size - rounding / scale)


def _in_lengths(old: GateRun, new: GateRun) -> Iterator[Deviation]:
    for a, b in zip(old.skips, new.skips, strict=False):
        if (a.update, a.kind) != (b.update, b.kind):
            break
        if a.kind == "training" and math.ceil(a.steps) != math.ceil(b.steps):
            more = math.ceil(b.steps) - math.ceil(a.steps)
            words = f"From here on, {b.loop} makes at least {abs(more)} {'more' if more > 0 else 'fewer'} steps."
            yield Deviation("length", a.update - 1, math.inf, words)
        elif a.rates and b.rates and a.rates != b.rates:
            size = abs(a.rates - b.rates) / max(a.rates, b.rates)
            yield Deviation("rates", a.update, size, f"Over the steps before this one, the learning rate {by(size)}.")
    if new.outlasted:
        yield Deviation("length", len(old.updates), math.inf, "It goes on training after the original has ended.")
    elif new.ended == "completed" and len(new.updates) < len(old.updates):
        yield Deviation("length", len(new.updates), math.inf, "It has ended by this step, which the original makes.")


def _in_state(old: GateRun, new: GateRun) -> Iterator[Deviation]:
    for name, before in old.state.items():
        after = new.state.get(name, [])
        if len(before) == len(after):
            size = max(_nearest(a, b, after) for a, b in zip(before, after, strict=True))
            if size > SAME_BITS:
                words = f"After training, a `{name.partition(' ')[0]}` {by(size)}."
                yield Deviation("state", len(old.updates), size, words, name, tensor=name.partition(" ")[0])


def _nearest(wanted: Sketch, likely: Sketch, others: list[Sketch]) -> float:
    """Models may be made in another order."""
    floor = 1e-3 if len(wanted.sums) > 8 else 0  # for tensors that hold only rounding
    return apart(wanted, likely, floor) and min(apart(wanted, other, floor) for other in others)
