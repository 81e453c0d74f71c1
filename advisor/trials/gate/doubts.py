"""What skipping steps leaves in doubt: a difference that it may have caused, and an agreement that it made too easy."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

from advisor.model.gating import GateRun, Undecided
from advisor.patching.changed_lines import ChangedLine, ChangedLines

MOST_OPTIMIZERS = 8
ASSIGNED = re.compile(r"^[^#(]*?(?=(?<![=!<>])[-+*/]?=(?!=))|\w+(?=\.(?:append|extend|update|add_?|index_add_)\()")
LITERAL = re.compile(r"(?<![\w.])(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
RECURRENCE = re.compile(r"[*/]=|\bnext\(|\biter\(|\bcycle\(|\b(\w+) = (?:m(?:in|ax)\(.*)?\b\1 \*")
GUARD = re.compile(r"\b(?:clamp|clip(?!_grad_norm_)|nan_to_num|isnan|isinf|isfinite)\w*(?=\()|Plateau|EarlyStop")
PICK = re.compile(r"\.argm(?:in|ax)\(\)|\b(?:np|torch)\.argm(?:in|ax)\([^,]*$|\bm(?:in|ax)\(.*\bkey=")
TUNES_SPEED = re.compile(r"worker|thread|prefetch|batch|chunk", re.IGNORECASE)

Doubt = tuple[float, str | None]
"""From which update on it holds, and why."""


def about_training(old: GateRun, new: GateRun, changed: ChangedLines) -> Doubt:
    """Why any difference may be our own doing."""
    doubts = [(each.update, each.reason) for each in (*old.unreached, *new.unreached)]
    reworks_a_schedule = any(RECURRENCE.search(each.code) for each in _edited(changed))
    for a, b in zip(old.skips, new.skips, strict=False):
        if (a.stores, a.random_state) != (b.stores, b.random_state) or not a.is_plain or reworks_a_schedule:
            doubts.append((a.update, f"skipping steps of {b.loop} may not have left the two versions alike"))
    if not new.error:
        doubts += _regrouped(old, new)
    return min(doubts, default=(math.inf, None))


def about_figures(old: GateRun, new: GateRun, changed: ChangedLines) -> Doubt:
    """Why a difference in what is printed or saved may be: the patch keeps a sum in another way."""
    written = _written(_edited(changed))
    found = ((skip.update, name) for run in (old, new) for skip in run.skips for name in skip.moved if name in written)
    update, name = min(found, default=(math.inf, None))
    return update, name and f"the patch changes how `{name}` is kept, and the skipped steps' part in it is made up"


def about_agreement(old: GateRun, new: GateRun, changed: ChangedLines, is_a_rules: bool) -> list[str]:
    """A model that has had few updates may never meet a limit, or take a branch, that the real job does."""
    if not any(skip.kind == "training" or not old.updates for skip in old.skips):
        return []
    reasons = [
        f"the change concerns the condition at {each.file}:{each.line}, which never came out the other way"
        for each in _undecided(old, new, changed)
    ]
    for a, b in zip(old.updates, new.updates, strict=False):
        if len(a.clipping) != len(b.clipping) or not all(map(_is_close, a.clipping, b.clipping)):
            reasons.append(
                "gradients are clipped in another way, though the limit was not met in the steps that were run"
            )
    if not is_a_rules:
        lines = [*_with_other_guards(changed), *_with_other_numbers(changed)]
        reasons += [
            f"a limit or a constant changes at {each.file}:{each.line}, to no effect in the steps that were run"
            for each in lines
        ]
        reasons += [
            f"{each.file}:{each.line} picks the best of several values, which a barely trained model may do by chance"
            for each in _edited(changed)
            if each in changed.added and PICK.search(each.code)
        ]
    return reasons


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=0.02)


def _edited(changed: ChangedLines) -> list[ChangedLine]:
    """Without those that only moved."""
    moved = {each.code for each in changed.added} & {each.code for each in changed.removed}
    return [each for each in (*changed.removed, *changed.added) if each.code not in moved]


def _written(lines: Iterable[ChangedLine]) -> set[str]:
    return {name for line in lines for target in ASSIGNED.finditer(line.code) for name in re.findall(r"\w+", target[0])}


def _undecided(old: GateRun, new: GateRun, changed: ChangedLines) -> list[Undecided]:
    bounds = {each.code: each.bound for each in old.undecided}
    known = {(each.code, each.bound) for each in old.undecided}  # one code may stand at several places
    rebound = [each for each in new.undecided if each.code in bounds and (each.code, each.bound) not in known]
    found = [each for each in rebound if not each.is_measured]
    edited, kept = _edited(changed), bounds.keys() & {each.code for each in new.undecided}
    streaks = _written(line for line in edited if re.search(r"= \d+$", line.code))
    for run, lines in ((old, changed.removed), (new, changed.added)):
        places = {(line.file, line.line) for line in lines if line in edited}
        for each in run.undecided:
            within = any((each.file, line) in places for line in each.guarded)
            if each.is_measured:
                is_rebound = each in rebound and None not in (each.bound, bounds[each.code])
                is_new = each.code not in kept and (each.file, each.line) in places
                found += [each] * (each.varies and (within or is_new or is_rebound))
            elif each.is_unexplored and not streaks.isdisjoint(re.findall(r"\w+", each.code)):
                found.append(each)
    return found


def _with_other_guards(changed: ChangedLines) -> list[ChangedLine]:
    def guards(line: ChangedLine) -> tuple[str | float, ...]:
        names = [name.rstrip("_") for name in GUARD.findall(line.code)]
        return (*names, *map(float, LITERAL.findall(line.code))) if names else ()

    old, new = (Counter(map(guards, lines)) for lines in (changed.removed, changed.added))
    return [line for line in _edited(changed) if guards(line) and old[guards(line)] != new[guards(line)]]


def _with_other_numbers(changed: ChangedLines) -> list[ChangedLine]:
    def form(line: ChangedLine) -> str:
        return LITERAL.sub("#", line.code)

    def figures(line: ChangedLine) -> tuple[str | float, ...]:
        return form(line), *map(float, LITERAL.findall(line.code))

    forms, known = set(map(form, changed.removed)), set(map(figures, changed.removed))
    return [e for e in changed.added if form(e) in forms and figures(e) not in known and not TUNES_SPEED.search(e.code)]


def _regrouped(old: GateRun, new: GateRun) -> list[tuple[int, str]]:
    """Where the same weights are trained in other portions, updates cannot be paired."""
    before, after = ([[run.parameters[n].size for n in each.parameters] for each in run.updates] for run in (old, new))
    index = next((i for i, (a, b) in enumerate(zip(before, after, strict=False)) if sorted(a) != sorted(b)), None)
    if bool(old.optimizers) != bool(new.optimizers):
        return [(0, "one version updates its weights by hand, so the updates cannot be paired")]
    if index is None:
        return []
    if sum(before[index]) == sum(after[index]):
        return [(index, "the weights are split into tensors in another way, so they cannot be paired")]
    for whole, parts in ((before, after), (after, before)):
        following = parts[index : index + MOST_OPTIMIZERS]
        if sum(whole[index]) in accumulate(map(sum, following)) and following[:1] != following[1:2]:
            return [(index, "optimizers were merged or split, so their updates cannot be paired")]
    return []
