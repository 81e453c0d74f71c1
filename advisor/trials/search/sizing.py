"""What the trials are expected to take, the order that this suggests, and the budget of a check that was given none."""

import contextlib
import math
from collections.abc import Sequence

from advisor.engine.definition import Fix
from advisor.patching.source import Declined
from advisor.trials.search.attempts import Attempt
from advisor.trials.search.bench import Bench
from advisor.trials.timing.statistics import CLAIM_PAIRS

SMALL_SCRIPT_SECONDS = 120
USUAL_CHECK_SECONDS, LONGEST_CHECK_SECONDS = 430, 540
"""From the start of a check. It takes the second only where not one fix could be proved otherwise."""
PAIRS_WITH_OVERTIME, MOST_OVERTIME_SECONDS = 6, 60
MARGIN, MARGIN_OF_A_PLAN = 1.5, 3
RACE_PAIRS = 2
LEAST_GAIN = 0.02
LARGEST_SHARE = 0.95
LONG_JOB_SECONDS = 300
SMALL_SCRIPT_LINES, LEAST_PROJECT_SECONDS = 300, 1200
"""A larger project is mostly checked on a part of its data, so its job is taken to last at least this long."""
WON_OF_A_BOUND = 0.3
"""A cost that is only a bound is seldom won back in full."""


def trial_seconds(bench: Bench, attempt: Attempt) -> float:
    """For its race and its gate."""
    fix = attempt.fix
    with contextlib.suppress(Declined):
        race = RACE_PAIRS * bench.pair_seconds([], [fix], for_claim=False)
        return race + bench.gate_seconds([], fix) + fix.compile_seconds
    return math.inf


def likely_gain(attempt: Attempt) -> float:
    return attempt.candidate.expected_gain * (WON_OF_A_BOUND if attempt.candidate.is_bound else 1)


def in_order(bench: Bench, attempts: Sequence[Attempt]) -> list[Attempt]:
    """By gain for each second of proof, the confirmation included. A fix that steadies the timing comes first."""
    confirming = _confirming_seconds(bench)

    def worth(attempt: Attempt) -> float:
        speedup = 1 / (1 - min(LARGEST_SHARE, likely_gain(attempt)))  # nine tenths is far more than twice a half
        return (speedup - 1) / (trial_seconds(bench, attempt) + confirming)

    def rank(attempt: Attempt) -> tuple[bool, float, float]:
        """A lesser fix that was kept would shut out the one that makes it needless."""
        gain = likely_gain(attempt)
        lesser = [each for each in attempts if each.rule in attempt.fix.replaces and likely_gain(each) < gain]
        return not attempt.fix.steadies_timing, -max(map(worth, [attempt, *lesser])), -gain

    return sorted(attempts, key=rank)


def is_worth_trying(bench: Bench, attempt: Attempt) -> bool:
    """Whether it may free memory, or save the job more time than its proof takes."""
    gain = attempt.candidate.expected_gain
    saved = gain * _job_seconds(bench) if bench.probed.plan.job_steps else math.inf
    return attempt.fix.frees_memory or (gain >= LEAST_GAIN and saved > trial_seconds(bench, attempt))


def planned_seconds(bench: Bench, attempts: Sequence[Attempt]) -> float:
    """Each opt-in fix is confirmed by itself, and the others together."""
    claims = any(not each.opt_in_because for each in attempts) + sum(bool(each.opt_in_because) for each in attempts)
    trials = filter(math.isfinite, (trial_seconds(bench, each) for each in attempts))
    return sum(trials) + claims * _confirming_seconds(bench)


def sized_budget(bench: Bench, worthwhile: Sequence[Attempt], spent: float) -> float:
    """The attempts are in order, and `spent` is what the check has taken so far."""
    first = planned_seconds(bench, worthwhile[:1])
    seconds = SMALL_SCRIPT_SECONDS
    if first > SMALL_SCRIPT_SECONDS / 2 or _job_seconds(bench) > LONG_JOB_SECONDS:
        most = max(USUAL_CHECK_SECONDS - spent, MARGIN * first)
        seconds = max(seconds, math.ceil(min(MARGIN_OF_A_PLAN * planned_seconds(bench, worthwhile), most)))
    return max(0, min(seconds, math.floor(LONGEST_CHECK_SECONDS - spent)))


def overtime(bench: Bench, fixes: Sequence[Fix], left: float, planned_end: float) -> float:
    """For a confirmation that the trials have left too few pairs. `planned_end` counts from the start of the check."""
    if bench.claim_pairs < CLAIM_PAIRS:  # each pair would repeat a slow set-up
        return 0
    lacking = PAIRS_WITH_OVERTIME * bench.pair_seconds([], fixes) - left
    return max(0, min(lacking, MOST_OVERTIME_SECONDS, USUAL_CHECK_SECONDS - planned_end))


def announcement(bench: Bench, attempts: Sequence[Attempt], budget: float) -> str:
    rules = ", ".join(dict.fromkeys(each.rule for each in attempts))
    planned = 10 * math.ceil(planned_seconds(bench, attempts) / 10)
    seconds = f"about {planned} s, and at most {budget:.0f} s" if planned < budget else f"at most {budget:.0f} s"
    return f"Planning to try {rules}. That takes {seconds}"


def _job_seconds(bench: Bench) -> float:
    plan, lines = bench.probed.plan, sum(source.text.count("\n") for source in bench.probed.project.sources())
    return max((plan.job_steps or 0) * plan.step_seconds, LEAST_PROJECT_SECONDS * (lines > SMALL_SCRIPT_LINES))


def _confirming_seconds(bench: Bench) -> float:
    return bench.claim_pairs * bench.pair_seconds([], [])
