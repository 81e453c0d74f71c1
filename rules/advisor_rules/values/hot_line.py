from collections.abc import Iterator

from advisor.analysis.line_costs import epoch_share_between_steps
from advisor.analysis.taped import PRODUCTS, Line, Taped, line_of, steps_share
from advisor.engine import Cost, Evidence, Problem, Site, rule

HOT_SHARE = 0.2
LARGE_OPERATORS = ("conv", "scaled_dot_product_attention", "lstm", "gru", "rnn_", "_sparse_mm", "baddbmm", "backward")


@rule("hot-line", "One line takes a fifth of the job outside the model's large operators", needs=["tape"])
def hot_line(evidence: Evidence) -> Iterator[Problem]:
    """A model's matrix products, convolutions and attention are the work that a job is there to do. A line that takes a
    fifth of the job for anything else deserves a look, even if no other rule knows what is wrong with it.

    **Fix.** None is written. The line may be necessary.

    **Left alone** where another finding covers the line, and for lines that call a library's layer, run the backward
    pass, make the update or wait for a loader.
    """
    taped, weight = Taped(evidence), steps_share(evidence)
    survey, loops = evidence.survey, evidence.plan.loops.values()
    stacks = [each.stack for each in survey.forwards] + [each.stack for each in survey.backwards]
    known = {line_of(stack[0]) for stack in stacks if stack} | {line_of(loop.site) for loop in loops if loop.site}
    known |= {line_of(call.site) for call in taped.calls if call.through}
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
