from collections import defaultdict
from collections.abc import Iterator

import libcst as cst

from advisor.analysis.line_costs import epoch_share_between_steps
from advisor.analysis.taped import PRODUCTS, Line, Taped, line_of, steps_share
from advisor.analysis.variables import only_part
from advisor.engine import Cost, Evidence, Problem, Site, rule

HOT_SHARE = 0.2
SLOW_SET_UP_SECONDS = 5
LARGE_OPERATORS = ("conv", "scaled_dot_product_attention", "lstm", "gru", "rnn_", "_sparse_mm", "baddbmm", "backward")


@rule("hot-line", "One line takes a fifth of the job outside the model's large operators", needs=["tape"])
def hot_line(evidence: Evidence) -> Iterator[Problem]:
    """A model's matrix products, convolutions and attention are the work that a job is there to do. A line that takes a
    fifth of the job for anything else deserves a look, even if no other rule knows what is wrong with it.
    In the set-up, a line has to take five seconds as well, and the job's length has to be known.

    **Fix.** None is written. The line may be necessary.

    **Left alone** where another finding covers the line, and for lines that import, call a library's layer, run the
    backward pass, make the update or wait for a loader.
    """
    yield from _in_the_set_up(evidence)
    yield from _in_epochs(evidence)


def _in_the_set_up(evidence: Evidence) -> Iterator[Problem]:
    """The innermost lines that are slow together with what they call."""
    ledger, by_line, callers = (
        evidence.profile.ledger,
        defaultdict[Line, float](float),
        defaultdict[Line, set[Line]](set),
    )
    if not ledger or ledger.scope != "job":
        return
    for stretch in evidence.live.scouting.setup:
        lines = list(dict.fromkeys(map(line_of, stretch.stack)))
        for depth, line in enumerate(lines):
            by_line[line] += stretch.seconds
            callers[line].update(lines[:depth])
    slow = {line for line, spent in by_line.items() if spent >= max(SLOW_SET_UP_SECONDS, HOT_SHARE * ledger.seconds)}
    for line in sorted(slow - {caller for each in slow for caller in callers[each]}):
        site = Site(file=line[0], line=line[1])
        source = evidence.source(site)
        statement = only_part(source.statement_at(site.line))
        if not isinstance(statement, cst.Import | cst.ImportFrom):
            share = by_line[line] / ledger.seconds
            yield Problem(
                site=site,
                title="This line takes much of the job before training starts",
                evidence=[f"With what it calls, it takes {by_line[line]:.0f} s of the set-up."],
                cost=Cost(job_share=share),
                advice="See whether it can work on whole arrays, or whether its result can be saved for later runs.",
                is_last_resort=True,
            )


def _in_epochs(evidence: Evidence) -> Iterator[Problem]:
    taped, weight = Taped(evidence), steps_share(evidence)
    survey, loops = evidence.survey, evidence.plan.loops.values()
    stacks = [each.stack for each in survey.forwards] + [each.stack for each in survey.backwards]
    known = {line_of(stack[0]) for stack in stacks if stack} | {line_of(loop.site) for loop in loops if loop.site}
    known |= {line_of(call.site) for call in taped.calls if call.through and call.through.endswith(".forward")}
    known |= {(each.file, each.line) for each in survey.lines if each.own_by_phase.keys() & {"backward", "update"}}
    known |= set(map(line_of, survey.batch_lines))
    in_steps = {(each.file, each.line): each.share for each in evidence.profile.lines}
    between = {(each.file, each.line): each for each in survey.lines_between_steps}
    for line in (in_steps.keys() | between.keys()) - known:
        timed = between.get(line)
        own = timed.own_seconds / timed.seconds if timed and timed.seconds else 0
        shares = weight * in_steps.get(line, 0), own * epoch_share_between_steps(evidence, [line])
        if sum(shares) >= HOT_SHARE and (share := sum(shares) * (1 - _in_large_operators(taped, line))) >= HOT_SHARE:
            yield Problem(
                site=Site(file=line[0], line=line[1]),
                title="This line takes much of the job, for no reason that a rule knows",
                evidence=[f"It takes {share:.0%} of the job's steady time, outside matrix products and convolutions."],
                cost=evidence.cost(share / weight) if shares[0] >= shares[1] else Cost(epoch_share=share),
                advice="See whether it can be done once, less often, or on whole tensors.",
                is_last_resort=True,
            )


def _in_large_operators(taped: Taped, line: Line) -> float:
    calls = [call for call in taped.calls if line_of(call.site) == line]
    large = sum(call.seconds for call in calls if call.name in PRODUCTS or call.name.startswith(LARGE_OPERATORS))
    return large / (sum(call.seconds for call in calls) or 1)
