"""Decides whether a patched script still trains as the one before it did."""

import math
import time
from statistics import fmean, stdev
from typing import Any

from advisor.engine.rule import Fix
from advisor.features.shortening import gate_settings
from advisor.launch.launcher import Launcher
from advisor.launch.run import RunFailed
from advisor.model.base import EFFECTS, Effect
from advisor.model.job import Job
from advisor.model.recording import GateRun
from advisor.model.report import GateCheck, GateResult
from advisor.model.scouting import Plan
from advisor.patching.project import is_python
from advisor.trials import invariants
from advisor.trials.deviations import Deviation, are_identical, deviation, draw_alike, losses, unit_roundoff

TOLERANCES: dict[Effect, Deviation] = {
    "exact": Deviation(loss=0, outputs=0, gradients=0, updates=0),
    "rounding": Deviation(loss=1e-3, outputs=1e-3, gradients=5e-2, updates=5e-2, gradient_sizes=5e-2, update_size=5e-2),
    "precision": Deviation(loss=3e-2, outputs=5e-2, gradients=0.5, updates=0.5, gradient_sizes=0.5, update_size=0.5),
}
SPREAD_FACTOR = 3
UNREPEATABLE = Deviation(loss=1e-2, outputs=1e-2, gradients=0.1, updates=0.1, gradient_sizes=0.1, update_size=0.1)
TURNED = 0.4
SEED_OFFSETS = (1, 2, 3)
SEED_SPREADS = 5


class Gate:
    def __init__(self, launcher: Launcher, plan: Plan) -> None:
        self.launcher, self.settings = launcher, gate_settings(plan)
        self.patience: float | None = None
        self._runs: list[tuple[Job, int, int, GateRun]] = []
        self._durations: list[tuple[Job, float]] = []
        self._override_seeds = self._starts_alike = False
        self._sensitivities: dict[float, Deviation] = {}

    def check(self, before: Job, after: Job, fix: Fix, new_lines: dict[str, set[int]]) -> GateResult:
        old = self.run(before)
        try:
            new = self.run(after, patience=self.patience)
        except RunFailed as error:
            failure = GateCheck(name="Runs", passed=False, detail=str(error).splitlines()[0])
            return GateResult(passed=False, effect=fix.effect, checks=[failure])
        effect, checks = fix.effect, [invariants.runs_through(old, new, same_steps=not fix.changes_batches)]
        if checks[0].passed:
            effect, equivalence = self._equivalence(before, after, fix.effect)
            old, new = self.run(before), self.run(after)
            checks += [_took_effect(fix, new, new_lines), *equivalence, *_invariants(old, new, fix, effect)]
        return GateResult(
            passed=all(check.passed for check in checks),
            effect=effect,
            checks=checks,
            losses_before=losses(old),
            losses_after=losses(new),
        )

    @property
    def usual_seconds(self) -> float | None:
        return fmean(seconds for _, seconds in self._durations[-2:]) if self._durations else None

    def first_seconds(self, job: Job) -> float:
        return next(seconds for known, seconds in self._durations if known == job)

    def has_run(self, job: Job) -> bool:
        return any(known == job for known, *_ in self._runs)

    def run(self, job: Job, seed_offset: int = 0, repeat: int = 0, patience: float | None = None) -> GateRun:
        for *key, recording in self._runs:
            if key == [job, seed_offset, repeat]:
                assert isinstance(recording, GateRun)
                return recording
        recording = self._record(job, self.settings, seed_offset, patience)
        self._runs.append((job, seed_offset, repeat, recording))
        return recording

    def _record(self, job: Job, settings: dict[str, Any], seed_offset: int, patience: float | None) -> GateRun:
        started = time.monotonic()
        options = {"seed_offset": seed_offset, "override_seeds": self._override_seeds}
        with self.launcher.start(job, "gate", settings, **options) as run:
            run.timeout = min(run.timeout, patience or run.timeout)
            run.wait()
            printed = run.output("stdout").replace(str(run.folder), "")
            recording = run.recordings(GateRun)[0].model_copy(update={"printed": printed})
        self._durations.append((job, time.monotonic() - started))
        return recording

    def _equivalence(self, before: Job, after: Job, claimed: Effect) -> tuple[Effect, list[GateCheck]]:
        """The strictest class that holds, up to the one claimed."""
        old, new, anchored = self.run(before), self.run(after), self.settings["anchored_steps"]
        if old.error:
            return claimed, []
        if are_identical(old, new):
            detail = f"Batches, losses, gradients and weights have the same bits over {new.steps} steps."
            return "exact", [_same_result(True, detail)]
        apart = deviation(old, new, anchored)
        detail = f"From the same weights and batches, over {min(anchored, new.steps)} steps, they differ by: {apart}."
        if claimed == "training":
            return claimed, [GateCheck(name="What changes", passed=True, detail=detail)]
        if claimed == "random-stream" and not (draw_alike(old, new) and apart.within(TOLERANCES["rounding"])):
            return claimed, [self._within_seeds(before, new)]
        tolerance = TOLERANCES.get(claimed, TOLERANCES["rounding"])
        if claimed != "exact" and apart.within(tolerance):
            return claimed, [_same_result(True, detail)]
        if claimed == "exact" or not self._starts_alike:
            again = self.run(before, repeat=1)
            noise = deviation(old, again, anchored)
            by_algorithms = _picks_algorithms(old) and draw_alike(old, again) and noise.loss <= UNREPEATABLE.loss
            self._starts_alike = by_algorithms or noise.within(UNREPEATABLE)
            if not self._starts_alike and not self._override_seeds:  # it may seed itself from the clock
                self._override_seeds, self._runs, self._sensitivities = True, [], {}
                return self._equivalence(before, after, claimed)
            repeats = are_identical(old, again)
            detail += f" Two original runs {'have the same bits' if repeats else f'differ by: {noise}'}."
            if not repeats and noise.within(UNREPEATABLE) and apart.within(tolerance.widened(noise, SPREAD_FACTOR)):
                return claimed, [_same_result(True, detail)]
        if not self._starts_alike or (claimed == "exact" and not _picks_algorithms(old)):
            return claimed, [_same_result(False, detail)]
        effect = weakest([claimed, "rounding"])
        return effect, [self._within_rounding(before, new, effect, apart, detail)]

    def _within_rounding(self, before: Job, new: GateRun, effect: Effect, apart: Deviation, detail: str) -> GateCheck:
        """A deep net amplifies rounding. By how much shows when the original's weights are moved by one rounding."""
        old = self.run(before)
        size = max(map(unit_roundoff, (old, new) if effect == "precision" else (old,)))
        if size not in self._sensitivities:
            jittered = self._record(before, self.settings | {"jitter": size}, 0, None)
            self._sensitivities[size] = deviation(old, jittered, self.settings["anchored_steps"])
        moved = self._sensitivities[size]
        detail += f" With its weights moved by one rounding ({size:.0e}), the original differs from itself by: {moved}."
        if moved.gradients > TURNED:
            detail += " So in this model only the gradients' sizes can be compared, and not their directions."
        is_known = all(map(math.isfinite, vars(moved).values()))
        return _same_result(is_known and apart.within_sensitivity(TOLERANCES[effect], moved), detail)

    def _within_seeds(self, before: Job, new: GateRun) -> GateCheck:
        def level(run: GateRun) -> float:
            return fmean(loss or 0 for loss in losses(run) or [0])

        levels = [level(self.run(before, offset)) for offset in (0, *SEED_OFFSETS)]
        centre, spread = fmean(levels), stdev(levels)
        return GateCheck(
            name="Same distribution",
            passed=abs(level(new) - centre) <= SEED_SPREADS * spread + 0.02 * abs(centre),
            detail=f"The mean loss is {level(new):.4g}. With {len(levels)} seeds the original's is "
            f"{min(levels):.4g} to {max(levels):.4g}.",
        )


def weakest(effects: list[Effect]) -> Effect:
    return max(effects, key=EFFECTS.index)


def bundled(fixes: list[Fix]) -> Fix:
    return Fix(
        title="; ".join(fix.title for fix in fixes),
        effect=weakest([fix.effect for fix in fixes]),
        edits=[edit for fix in fixes for edit in fix.edits],
        options={flag: value for fix in fixes for flag, value in fix.options.items()},
        took_effect=lambda run: all(fix.took_effect(run) for fix in fixes if fix.took_effect),
        touches_output=any(fix.touches_output for fix in fixes),
        workers=max(fix.workers for fix in fixes),
        start_seconds=sum(fix.start_seconds for fix in fixes),
    )


def _same_result(passed: bool, detail: str) -> GateCheck:
    return GateCheck(name="Same result", passed=passed, detail=detail)


def _picks_algorithms(run: GateRun) -> bool:
    """By timing them, so that no two runs need compute alike."""
    return bool(run.settings and run.settings.gpu and run.settings.cudnn_benchmark)


def _invariants(old: GateRun, new: GateRun, fix: Fix, effect: Effect) -> list[GateCheck]:
    comparable = effect != "training" and not old.error
    checks = [
        invariants.keeps_checkpoints(old, new),
        invariants.keeps_sampling(old, new) if comparable else None,
        invariants.reaches_the_same_weights(old, new) if effect == "random-stream" else None,
        invariants.still_learns(old, new, same_course=comparable and effect != "random-stream"),
        invariants.prints_the_same(old, new, 1e-4 if effect == "exact" else 2e-2) if fix.touches_output else None,
    ]
    return [check for check in checks if check]


def _took_effect(fix: Fix, run: GateRun, new_lines: dict[str, set[int]]) -> GateCheck:
    if fix.took_effect:
        passed = fix.took_effect(run)
        detail = "The patched run shows the change." if passed else "The patched run does not show the change."
    else:
        python = {file: lines for file, lines in new_lines.items() if lines and is_python(file)}
        ran = any(not lines.isdisjoint(run.executed.get(file, ())) for file, lines in python.items())
        passed = ran or (not python and bool(new_lines or fix.options))
        detail = "The patched code ran." if passed else "None of the patched lines ran."
    return GateCheck(name="Took effect", passed=passed, detail=detail)
