"""How far apart two gate runs computed, from the same state and batches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from advisor.model.recording import Computed, GateRun, Sketch

NEGLIGIBLE = 1e-3
"""A gradient this much smaller than the largest is mostly rounding, as for a bias before a batch norm."""


@dataclass(frozen=True)
class Deviation:
    """Relative differences, each the worst over the anchored steps."""

    loss: float
    outputs: float
    gradients: float
    updates: float
    gradient_sizes: float = 0
    update_size: float = 0
    """The last two compare norms alone, which hold even where rounding turns a gradient's direction."""

    def within(self, allowed: "Deviation") -> bool:
        return all(value <= limit for value, limit in zip(vars(self).values(), vars(allowed).values(), strict=True))

    def widened(self, noise: "Deviation", factor: float) -> "Deviation":
        return Deviation(*(a + factor * b for a, b in zip(vars(self).values(), vars(noise).values(), strict=True)))

    def within_sensitivity(self, allowed: "Deviation", jittered: "Deviation") -> bool:
        """Whether rounding explains it, given how far the original moves when its weights are rounded."""
        limits = zip(vars(allowed).values(), vars(jittered).values(), vars(MOST_FROM_ROUNDING).values(), strict=True)
        return self.within(Deviation(*(max(least, min(JITTER_FACTOR * seen, most)) for least, seen, most in limits)))

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {value:.1e}" for name, value in vars(self).items())


JITTER_FACTOR = 3
MOST_FROM_ROUNDING = Deviation(loss=3e-2, outputs=0.6, gradients=3, updates=3, gradient_sizes=0.75, update_size=0.5)


def are_identical(before: GateRun, after: GateRun) -> bool:
    def bits(run: GateRun) -> list[object]:
        steps = [(s.inputs, s.losses, s.outputs, s.gradients, s.updates, s.weights) for s in run.computed]
        return [steps, batches(run), run.outside_steps.outputs]

    return bits(before) == bits(after)


def batches(run: GateRun) -> list[list[str]]:
    return [each.batches for loader in run.loaders for each in loader.recorded]


def deviation(before: GateRun, after: GateRun, anchored: int) -> Deviation:
    steps = list(zip(before.computed[:anchored], after.computed[:anchored], strict=False))
    if not steps:
        return Deviation(*[math.inf] * 6)
    measures = (_loss, _outputs, _gradients, _updates, _gradient_sizes, _update_size)
    return Deviation(*(max(measure(a, b) for a, b in steps) for measure in measures))


def draw_alike(before: GateRun, after: GateRun) -> bool:
    return [step.random_state for step in before.computed] == [step.random_state for step in after.computed]


def unit_roundoff(run: GateRun) -> float:
    """Of the coarsest type that the run computes in."""
    types = " ".join(f"{model.autocast} {model.dtype}" for model in run.models)
    if "float16" in types:
        return 2**-8 if "bfloat16" in types else 2**-11
    gpu = run.settings.gpu if run.settings else None
    # cuDNN uses TF32 unless it is told not to.
    by_cudnn = any(layer.startswith(("Conv", "LSTM", "GRU", "RNN")) for model in run.models for layer in model.layers)
    uses_tf32 = run.settings and gpu and gpu.capability >= (8, 0) and (run.settings.tf32 or by_cudnn)
    return 2**-11 if uses_tf32 else 2**-23


def losses(run: GateRun) -> list[float | None]:
    """One for each backward pass. Inference has none, and the size of its outputs stands in."""
    found = [loss for step in run.computed for loss in step.losses]
    return found or [output.norm for step in run.computed for output in step.outputs[-1:]]


def _loss(before: Computed, after: Computed) -> float:
    if len(before.losses) != len(after.losses):
        return math.inf
    scale = max((abs(loss or 0) for loss in before.losses), default=0)
    return _worst(
        _relative([a or 0], [b or 0], max(scale, 1e-2)) for a, b in zip(before.losses, after.losses, strict=True)
    )


def _outputs(before: Computed, after: Computed) -> float:
    """The first model call only in training: later ones may follow an update within the step."""
    if len(before.outputs) != len(after.outputs):
        return math.inf
    pairs = list(zip(before.outputs, after.outputs, strict=True))
    return _worst(_apart(a, b, 0) for a, b in pairs[: 1 if before.losses else None])


def _gradients(before: Computed, after: Computed) -> float:
    if len(before.gradients) != len(after.gradients):
        return math.inf
    floor = _negligible(before)
    return _worst(_apart(a, b, floor) for a, b in zip(before.gradients, after.gradients, strict=True))


def _gradient_sizes(before: Computed, after: Computed) -> float:
    floor, pairs = _negligible(before), zip(before.gradients, after.gradients, strict=False)
    return _worst(_relative([a.norm or 0], [b.norm or 0], floor) for a, b in pairs if a and b)


def _negligible(step: Computed) -> float:
    return NEGLIGIBLE * max((sketch.norm or 0 for sketch in step.gradients if sketch), default=0)


def _updates(before: Computed, after: Computed) -> float:
    return _relative(*_update_samples(before, after), 0) if len(before.updates) == len(after.updates) else math.inf


def _update_size(before: Computed, after: Computed) -> float:
    old, new = ([sketch.norm or 0 for sketch in step.updates if sketch] for step in (before, after))
    return _relative([math.hypot(*old)], [math.hypot(*new)], 0)


def _update_samples(before: Computed, after: Computed) -> tuple[list[float], list[float]]:
    """Over all tensors together, and only where the gradient is more than rounding: Adam scales that up."""
    floor = _negligible(before)
    old: list[float] = []
    new: list[float] = []
    for gradient, a, b in zip(before.gradients, before.updates, after.updates, strict=True):
        if a and b and gradient and (gradient.norm or 0) > floor:
            least = 0.05 * max(map(abs, gradient.values), default=0)
            chosen = [index for index, value in enumerate(gradient.values[: len(b.values)]) if abs(value) >= least]
            old += (a.values[index] for index in chosen)
            new += (b.values[index] for index in chosen)
    return old, new


def _apart(before: Sketch | None, after: Sketch | None, floor: float) -> float:
    if not before or not after:
        present = before or after
        return math.inf if present and (present.norm is None or present.norm > floor) else 0.0
    if len(before.values) != len(after.values) or (before.norm is None) != (after.norm is None):
        return math.inf
    norm = max(before.norm or 0, floor)
    in_norm = _relative([before.norm or 0], [after.norm or 0], norm)
    share_sampled = math.hypot(*before.values) / before.norm if before.norm else 1
    return max(in_norm, _relative(before.values, after.values, norm * max(share_sampled, 1e-3)))


def _relative(before: Sequence[float], after: Sequence[float], floor: float) -> float:
    distance = math.dist(before, after)
    scale = max(math.hypot(*before), floor)
    return distance / scale if scale else math.inf if distance else 0.0


def _worst(values: Iterable[float]) -> float:
    return max(values, default=0.0)
