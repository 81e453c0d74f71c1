"""Tells the deviations that rounding explains from those that are faults, and those that skipping may have caused."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from advisor.model.gating import GateRun
from advisor.patching.changed_lines import ChangedLines
from advisor.trials.gate import doubts
from advisor.trials.gate.deviations import Deviation, Kind, in_computing
from advisor.trials.gate.outputs import in_outputs


@dataclass(frozen=True)
class Tolerance:
    always: float
    """Allowed without asking a control."""
    at_most: float
    """Whatever the control shows."""


CLOSE, IN_BITS = Tolerance(2e-5, 1e-2), Tolerance(5e-2, 0.6)
KEPT: dict[Kind, Tolerance] = {
    "weights": CLOSE,
    "update": Tolerance(1e-4, 5e-2),
    "rates": Tolerance(1e-6, 1e-6),
    "length": Tolerance(0, 0),
    "saved bytes": Tolerance(0, 0),
}
ROUNDING: dict[Kind, Tolerance] = KEPT | {
    **dict.fromkeys(("inputs", "outputs", "loss", "state"), CLOSE),
    **dict.fromkeys(("gradient", "gradient size", "saved tensor"), Tolerance(3e-5, 0.3)),
    **dict.fromkeys(("printed", "saved text"), Tolerance(1e-4, 0.1)),
}
PRECISION: dict[Kind, Tolerance] = KEPT | {
    **dict.fromkeys(("inputs", "outputs", "state", "saved tensor"), IN_BITS),
    **dict.fromkeys(("printed", "saved text"), Tolerance(0.2, 0.6)),
    "loss": Tolerance(3e-2, 0.1),
    "gradient": Tolerance(0.5, 3),
    "gradient size": Tolerance(0.3, 0.75),
}
CONTROL_FACTOR = 3
CLEARLY = 2.5
"""A deviation is called a fault only at this many times what is allowed. Below that, nothing is proved."""
VOLATILE = 1e-2
"""A figure that moves this much in a control is about time, chance or the machine."""
OF_GRADIENTS = ("gradient", "gradient size")
WITNESSES = ("inputs", "outputs", "loss")
LEFT_BEHIND = ("printed", "saved text", "saved tensor", "saved bytes")


def deviations(old: GateRun, new: GateRun) -> list[Deviation]:
    """In the order in which the job comes to them. What is printed after an update comes before the next one."""
    return sorted([*in_outputs(old, new), *in_computing(old, new)], key=lambda each: (each.update, _order(each)))


def _order(deviation: Deviation) -> int:
    is_evaluation = deviation.kind in ("inputs", "outputs") and not deviation.in_training
    return 0 if is_evaluation else 1 if deviation.kind == "printed" else 3 if deviation.file else 2


@dataclass
class Noise:
    """How far the original departs from itself, in controls whose weights are moved by a rounding."""

    controls: int = 0
    failure: str | None = None
    """Why a control gave nothing."""
    _at: dict[tuple[Kind, str, int], float] = field(default_factory=dict)
    _usual: dict[tuple[Kind, str], float] = field(default_factory=dict)

    def add(self, old: GateRun, control: GateRun) -> None:
        self.controls += 1
        sizes: defaultdict[tuple[Kind, str], list[float]] = defaultdict(list)
        for each in deviations(old, control):
            kind: Kind = "outputs" if each.kind == "inputs" else each.kind
            key = kind, each.figure, each.update
            self._at[key] = max(each.size, self._at.get(key, 0))
            sizes[kind, each.figure].append(each.size)
        for figure, seen in sizes.items():
            self._usual[figure] = max(self._usual.get(figure, 0), max(seen) if figure[1] else median(seen))

    def of(self, deviation: Deviation) -> float:
        kind: Kind = "outputs" if deviation.kind == "inputs" else deviation.kind
        return max(self._at.get((kind, deviation.figure, deviation.update), 0), self.usual(kind, deviation.figure))

    def usual(self, kind: Kind, figure: str = "") -> float:
        return self._usual.get((kind, figure), 0)

    def is_no_repeat(self, tolerances: dict[Kind, Tolerance]) -> bool:
        """Whether two runs of the original do other things altogether, as with seeds from the clock."""
        return any(self.usual(kind) > max(0.02, tolerances[kind].at_most) for kind in ("weights", "loss", "outputs"))


@dataclass(frozen=True)
class Excess:
    deviation: Deviation
    doubt: str | None
    """Why it may be no fault of the patch."""


def excesses(
    found: Sequence[Deviation],
    tolerances: dict[Kind, Tolerance],
    noise: Noise,
    old: GateRun,
    new: GateRun,
    changed: ChangedLines,
) -> list[Excess]:
    beyond = [(each, allowed) for each in found if each.size > (allowed := allowed_for(each, tolerances, noise))]
    if old.updates and not any(each.kind in OF_GRADIENTS and each.size > ROUNDING[each.kind].always for each in found):
        # With the same gradients, a model may return logits in place of probabilities, or a loss lack a constant.
        reworked = {each.tensor for each, _ in beyond if each.kind in WITNESSES and each.in_training}
        beyond = [pair for pair in beyond if pair[0].kind not in WITNESSES or pair[0].tensor not in reworked]
    if any(each.kind not in LEFT_BEHIND for each in found):  # its bytes then differ for no fault
        beyond = [pair for pair in beyond if pair[0].kind != "saved bytes"]
    in_training, in_figures = doubts.about_training(old, new, changed), doubts.about_figures(old, new, changed)

    def doubt(each: Deviation, allowed: float) -> str | None:
        of_skipping = [in_training, *[in_figures] * (each.kind in LEFT_BEHIND and not each.is_of_form)]
        return next(
            (why for since, why in of_skipping if each.update >= since), _doubt(each, allowed, tolerances, noise)
        )

    return [Excess(each, doubt(each, allowed)) for each, allowed in beyond]


def allowed_for(deviation: Deviation, tolerances: dict[Kind, Tolerance], noise: Noise) -> float:
    tolerance, moved = tolerances[deviation.kind], noise.of(deviation)
    if deviation.kind in LEFT_BEHIND and moved > VOLATILE:
        return math.inf
    always = 50 * tolerance.always if (deviation.file or "").lower().endswith((".png", ".jpg")) else tolerance.always
    return max(always, min(tolerance.at_most, always + CONTROL_FACTOR * moved))


def _doubt(deviation: Deviation, allowed: float, tolerances: dict[Kind, Tolerance], noise: Noise) -> str | None:
    if not noise.controls:
        why = f" ({noise.failure})" if noise.failure else ""
        return f"no control run could show how much of that the original does by itself{why}"
    if noise.is_no_repeat(tolerances):
        return "two runs of the original, whose weights are one rounding apart, differ as well"
    if deviation.size < CLEARLY * allowed:
        return "that is more than rounding was seen to do here, but too little to be sure of a fault"
    if deviation.kind == "inputs":
        return "the samples may only be grouped in another way"
    return "the bytes may differ for no fault" if deviation.kind == "saved bytes" else None


def unit_roundoff(run: GateRun) -> float:
    """Of the coarsest type that the run computes in."""
    types = " ".join(f"{model.autocast} {model.dtype}" for model in run.models)
    if "float16" in types:
        return 2**-8 if "bfloat16" in types else 2**-11
    gpu = run.settings.gpu if run.settings else None
    # cuDNN uses TF32 unless it is told not to.
    by_cudnn = any(layer.startswith(("Conv", "LSTM", "GRU", "RNN")) for model in run.models for layer in model.layers)
    uses_tf32 = run.settings and gpu and gpu.capability >= (8, 0) and (run.settings.tf32 or by_cudnn)
    return 2**-11 if uses_tf32 else 2**-20  # a few of fp32's, so that a ReLU which flips in the patch flips here too
