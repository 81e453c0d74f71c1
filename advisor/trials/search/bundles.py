"""Fixes that are timed as one patch, where the budget does not reach to time each."""

import contextlib
from itertools import groupby

from advisor.engine.definition import Fix
from advisor.model.base import weakest
from advisor.patching.source import Declined
from advisor.trials.search.attempts import Attempt, Budget
from advisor.trials.search.bench import Bench

GATE_ORDER = ("exact", "rounding", "random-stream", "precision")


def likely(attempts: list[Attempt], kept: list[Attempt], bench: Bench, budget: Budget) -> list[Attempt]:
    """Those that go together, and are too likely to help for a race of their own to be needed."""
    chosen: list[Attempt] = []
    for attempt in sorted(attempts, key=lambda each: -each.candidate.expected_gain):
        starts_quickly = attempt.fix.start_seconds < 0.05 * budget.seconds and not attempt.fix.compile_seconds
        may_lose = attempt.candidate.is_bound and not bench.on_gpu
        if attempt.candidate.expected_gain >= _least_gain(attempt, bench.on_gpu) and starts_quickly and not may_lose:
            with contextlib.suppress(Declined):
                bench.job([each.fix for each in (*kept, *chosen, attempt)])
                chosen += [attempt] * (not attempt.clash_with([*kept, *chosen]))
    return chosen


def _least_gain(attempt: Attempt, on_gpu: bool) -> float:
    if attempt.fix.effect == "precision":  # casts cost time too, and bits are not given up for nothing
        return 0.15
    if on_gpu:  # what is small beside fp32 kernels is not small once they are fast
        return 0.01
    return 0.3 if len(attempt.candidate.alternatives) > 1 else 0.02


def gated_together(attempts: list[Attempt]) -> list[list[Attempt]]:
    """One group for each class, so that a wide tolerance hides no other fix's fault."""
    in_order = sorted(attempts, key=lambda attempt: GATE_ORDER.index(attempt.fix.effect))
    return [list(group) for _, group in groupby(in_order, key=lambda attempt: attempt.fix.effect)]


def as_one_fix(fixes: list[Fix]) -> Fix:
    return Fix(
        title="; ".join(fix.title for fix in fixes),
        effect=weakest([fix.effect for fix in fixes]),
        edits=[edit for fix in fixes for edit in fix.edits],
        options={flag: value for fix in fixes for flag, value in fix.options.items()},
        took_effect=lambda run: all(fix.took_effect(run) for fix in fixes if fix.took_effect),
        touches_output=any(fix.touches_output for fix in fixes),
        precautions=[edit for fix in fixes for edit in fix.precautions],
        workers=max(fix.workers for fix in fixes),
        start_seconds=sum(fix.start_seconds for fix in fixes),
    )
