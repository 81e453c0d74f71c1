"""Whether two versions of a script compute the same, and in which sense."""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev

from advisor.model.base import EFFECTS, Effect
from advisor.model.job import Job
from advisor.model.recording import GateRun
from advisor.model.report import GateCheck
from advisor.trials.deviations import Deviation, are_identical, batches, deviation, draw_alike, losses, unit_roundoff
from advisor.trials.gate_runs import AS_IT_IS, REPEAT, GateRuns, Variant

TOLERANCES: dict[Effect, Deviation] = {
    "exact": Deviation(loss=0, outputs=0, gradients=0, updates=0),
    "rounding": Deviation(loss=1e-3, outputs=1e-3, gradients=5e-2, updates=5e-2, gradient_sizes=5e-2, update_size=5e-2),
    "precision": Deviation(loss=3e-2, outputs=5e-2, gradients=0.5, updates=0.5, gradient_sizes=0.5, update_size=0.5),
}
SPREAD_FACTOR = 3
UNREPEATABLE = Deviation(loss=1e-2, outputs=1e-2, gradients=0.1, updates=0.1, gradient_sizes=0.1, update_size=0.1)
TURNED = 0.4
OTHER_SEEDS = [Variant(seed_offset=offset) for offset in (1, 2, 3)]
SEED_SPREADS = 5

Verdict = tuple[Effect, GateCheck]


@dataclass
class Equivalence:
    runs: GateRuns
    _starts_alike: bool = False
    """Whether two runs of the original have been seen to begin from the same weights and batches."""
    _sensitivities: dict[float, Deviation] = field(default_factory=dict)

    def prepare(self, before: Job, after: Job, claimed: Effect) -> None:
        """Where runs can be made side by side, the controls that are likely to be needed cost no more time."""
        needs_repeat = claimed == "exact" or not self._starts_alike
        controls = OTHER_SEEDS if claimed == "random-stream" else [REPEAT] * needs_repeat
        self.runs.prepare([(before, AS_IT_IS), (after, AS_IT_IS), *((before, control) for control in controls)])

    def judge(self, before: Job, after: Job, claimed: Effect) -> Verdict:
        """The strictest class that holds, up to the one claimed."""
        old, new = self.runs.of(before), self.runs.of(after)
        if are_identical(old, new):
            detail = f"Batches, losses, gradients and weights have the same bits over {new.steps} steps."
            return "exact", _same_result(True, detail)
        apart, steps = self._deviation(old, new), min(self.runs.settings["anchored_steps"], new.steps)
        detail = f"From the same weights and batches, over {steps} steps, they differ by: {apart}."
        if claimed == "training":
            return claimed, GateCheck(name="What changes", passed=True, detail=detail)
        if claimed == "random-stream":
            by_rounding = draw_alike(old, new) and apart.within(TOLERANCES["rounding"])
            return claimed, _same_result(True, detail) if by_rounding else self._within_seeds(before, new)
        if claimed != "exact" and apart.within(TOLERANCES[claimed]):
            return claimed, _same_result(True, detail)
        if claimed != "exact" and self._starts_alike:
            return claimed, self._within_rounding(before, new, claimed, detail)
        return self._beside_a_repeat(before, after, claimed, detail)

    def _beside_a_repeat(self, before: Job, after: Job, claimed: Effect, detail: str) -> Verdict:
        """The original may not repeat itself either."""
        old, new, again = self.runs.of(before), self.runs.of(after), self.runs.of(before, REPEAT)
        noise, repeats = self._deviation(old, again), are_identical(old, again)
        by_algorithms = _picks_algorithms(old) and draw_alike(old, again) and noise.loss <= UNREPEATABLE.loss
        self._starts_alike = by_algorithms or noise.within(UNREPEATABLE)
        if not self._starts_alike and not self.runs.overrides_seeds:
            self.runs.override_seeds()
            self._sensitivities.clear()
            return self.judge(before, after, claimed)
        detail += f" Two original runs {'have the same bits' if repeats else f'differ by: {noise}'}."
        if claimed == "exact" and batches(old) == batches(again) != batches(new):
            return claimed, _same_result(False, f"Its batches have other values. {detail}")
        spread = TOLERANCES[claimed].widened(noise, SPREAD_FACTOR)
        if not repeats and noise.within(UNREPEATABLE) and self._deviation(old, new).within(spread):
            return claimed, _same_result(True, detail)
        # One repeat gives only a rough spread, so where a GPU does not repeat, `exact` may still pass as `rounding`.
        rounds_anew = _picks_algorithms(old) or (_on_gpu(old) and not repeats)
        if not self._starts_alike or (claimed == "exact" and not rounds_anew):
            return claimed, _same_result(False, detail)
        effect = weakest([claimed, "rounding"])
        if self._deviation(old, new).within(TOLERANCES[effect]):
            return effect, _same_result(True, detail)
        return effect, self._within_rounding(before, new, effect, detail)

    def _within_rounding(self, before: Job, new: GateRun, effect: Effect, detail: str) -> GateCheck:
        """A deep net amplifies rounding. By how much shows when the original's weights are moved by one rounding."""
        old = self.runs.of(before)
        if batches(old) != batches(new):
            return _same_result(False, f"Its batches have other values. {detail}")
        size = max(map(unit_roundoff, (old, new) if effect == "precision" else (old,)))
        if size not in self._sensitivities:
            self._sensitivities[size] = self._deviation(old, self.runs.of(before, Variant(jitter=size)))
        moved = self._sensitivities[size]
        detail += f" With its weights moved by one rounding ({size:.0e}), the original differs from itself by: {moved}."
        if moved.gradients > TURNED:
            detail += " So in this model only the gradients' sizes can be compared, and not their directions."
        is_known = all(map(math.isfinite, vars(moved).values()))
        return _same_result(
            is_known and self._deviation(old, new).within_sensitivity(TOLERANCES[effect], moved), detail
        )

    def _within_seeds(self, before: Job, new: GateRun) -> GateCheck:
        def level(run: GateRun) -> float:
            return fmean(loss or 0 for loss in losses(run) or [0])

        self.runs.prepare([(before, seed) for seed in OTHER_SEEDS])
        levels = [level(self.runs.of(before, seed)) for seed in (AS_IT_IS, *OTHER_SEEDS)]
        centre, spread = fmean(levels), stdev(levels)
        return GateCheck(
            name="Same distribution",
            passed=abs(level(new) - centre) <= SEED_SPREADS * spread + 0.02 * abs(centre),
            detail=f"The mean loss is {level(new):.4g}. With {len(levels)} seeds the original's is "
            f"{min(levels):.4g} to {max(levels):.4g}.",
        )

    def _deviation(self, before: GateRun, after: GateRun) -> Deviation:
        return deviation(before, after, self.runs.settings["anchored_steps"])


def weakest(effects: list[Effect]) -> Effect:
    return max(effects, key=EFFECTS.index)


def _same_result(passed: bool, detail: str) -> GateCheck:
    return GateCheck(name="Same result", passed=passed, detail=detail)


def _on_gpu(run: GateRun) -> bool:
    return bool(run.settings and run.settings.gpu)


def _picks_algorithms(run: GateRun) -> bool:
    """By timing them, so that no two runs need compute alike."""
    return _on_gpu(run) and bool(run.settings and run.settings.cudnn_benchmark)
