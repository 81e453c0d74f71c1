"""What a fix must keep, whatever its class. Each check returns what it compared, or what went wrong."""

import math
import re
from statistics import fmean

from advisor.model.recording import GateRun, LoaderPass
from advisor.model.report import GateCheck
from advisor.trials.deviations import losses

NUMBER = re.compile(r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?")
ABOUT_TIME = re.compile(r"time|sec|elapsed|\beta\b|\bms\b|/s\b|\d ?m?s\b|speed|throughput|fps|sps|mem|\d:\d\d", re.I)


def _check(name: str, fault: str | None, otherwise: str) -> GateCheck:
    return GateCheck(name=name, passed=not fault, detail=fault or otherwise)


def runs_through(before: GateRun, after: GateRun, same_steps: bool) -> GateCheck:
    fault = None
    if after.error:
        fault = f"It crashed: {after.error.strip().splitlines()[-1][:300]}"
    elif before.faults or after.faults:
        fault = f"The runs could not be recorded in full: {(before.faults + after.faults)[0]}"
    elif not after.steps or (same_steps and not before.error and after.steps != before.steps):
        fault = f"It made {after.steps} steps, and the original {before.steps}."
    reach = "to the end of the script" if after.ended == "completed" else "but not the code after training"
    return _check("Runs", fault, f"{after.steps} steps with shortened loops, {reach}.")


def keeps_checkpoints(before: GateRun, after: GateRun) -> GateCheck:
    def names(run: GateRun, saved: bool) -> set[str]:
        groups = run.checkpoints if saved else [model.keys for model in run.models]
        return {name for group in groups for name in group}

    differing = names(before, False) ^ names(after, False)
    if not before.error:
        differing |= names(before, True) ^ names(after, True)
    fault = f"Checkpoint entries differ, such as `{min(differing)}`." if differing else None
    saved = f", and in {len(after.checkpoints)} saved files" if after.checkpoints else ""
    return _check("Checkpoints", fault, f"Same keys, shapes and types in {len(names(after, False))} tensors{saved}.")


def keeps_sampling(before: GateRun, after: GateRun) -> GateCheck | None:
    old, new = ([loader.recorded for loader in run.loaders if loader.recorded] for run in (before, after))
    if not old and not new:
        return None
    faults = [_sampling_fault(a, b) for a, b in zip(old, new, strict=False)]
    fault = "Another number of loaders ran." if len(old) != len(new) else next(filter(None, faults), None)
    batches = sum(len(each.batches) for passes in new for each in passes)
    return _check("Samples", fault, f"Same counts, duplicates and fresh draws in {batches} batches.")


def _sampling_fault(before: list[LoaderPass], after: list[LoaderPass]) -> str | None:
    if [len(each.batches) for each in before] != [len(each.batches) for each in after]:
        return "An epoch has another number of batches."
    for old, new in zip(before, after, strict=True):
        if old.samples != new.samples or old.in_order != new.in_order:
            return "An epoch has other samples, or is no longer shuffled as it was."
        if old.distinct == old.samples and new.distinct != new.samples:
            return "Samples are duplicated within an epoch."
    if len(set(_repeats(after))) < len(set(_repeats(before))):
        return "Batches repeat that should differ: samples are duplicated, or augmentation or the dataset is frozen."
    if _repeats(before) != _repeats(after):
        return "The same samples came out differently when asked for again, which they did not before."
    if before[0].in_order and _repeats(before)[:2] == [0, 0] and before[0].batches[0] != after[0].batches[0]:
        return "The same samples now have other values."
    return None


def _repeats(passes: list[LoaderPass]) -> list[int]:
    """Which of the batches that open each pass are equal. The gate asks for the same samples there."""
    opening = [batch for each in passes for batch in each.batches[:3]]
    return [opening.index(batch) for batch in opening]


def reaches_the_same_weights(before: GateRun, after: GateRun) -> GateCheck | None:
    """Other draws give other gradients, but none may vanish."""

    def reached(run: GateRun) -> set[int]:
        return {index for step in run.computed for index, sketch in enumerate(step.gradients) if sketch}

    lost = reached(before) - reached(after)
    fault = f"{len(lost)} tensors no longer get a gradient." if lost else None
    return _check("Gradients", fault, f"All {len(reached(after))} tensors still get one.") if reached(before) else None


def still_learns(before: GateRun, after: GateRun, same_course: bool) -> GateCheck:
    old, new = losses(before), losses(after)
    fault = None
    if None in new and None not in old:
        fault = "The loss is no longer finite."
    elif any(step.autocast for step in after.computed) and not any(step.autocast for step in before.computed):
        fault = "Autocast stays on from one step to the next, so it serves stale copies of the weights."
    elif same_course and old and None not in old:
        first, last, now = _third(old, 0), _third(old, -1), _third(new, -1)
        if abs(now - last) > 0.5 * abs(first - last) + 0.1 * fmean(abs(loss or 0) for loss in old):
            fault = f"The loss ends at {now:.4g}, where the original goes from {first:.4g} to {last:.4g}."
    return _check("Loss", fault, f"Finite in {len(new)} passes" + (", and on the same course." if same_course else "."))


def _third(values: list[float | None], which: int) -> float:
    size = max(1, len(values) // 3)
    return fmean(value or 0 for value in (values[:size] if which == 0 else values[-size:]) or [0])


def prints_the_same(before: GateRun, after: GateRun, tolerance: float) -> GateCheck:
    old, new = before.printed.splitlines(), after.printed.splitlines()
    differing = next(((a, b) for a, b in zip(old, new, strict=False) if not _same_line(a, b, tolerance)), None)
    fault = f"It prints `{differing[1][:120]}` for `{differing[0][:120]}`." if differing else None
    if len(old) != len(new):
        fault = f"It prints {len(new)} lines, and the original {len(old)}."
    return _check("Output", fault, f"The same {len(new)} lines are printed, times apart.")


def _same_line(before: str, after: str, tolerance: float) -> bool:
    if NUMBER.sub("", before).split() != NUMBER.sub("", after).split():
        return False
    pairs = zip(NUMBER.findall(before), NUMBER.findall(after), strict=False)
    return bool(ABOUT_TIME.search(before)) or all(
        math.isclose(float(a), float(b), rel_tol=tolerance, abs_tol=1.5 * 10 ** -len(a.partition(".")[2]) * ("." in a))
        for a, b in pairs
    )
