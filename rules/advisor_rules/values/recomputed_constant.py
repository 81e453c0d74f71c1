from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis.line_costs import step_share
from advisor.analysis.taped import CASTS, VIEWS, Line, Taped, by_line, cost_of_lines, line_of, shape_text
from advisor.engine import Evidence, Problem, Site, rule
from advisor.model.tape import Returned, TapedCall
from advisor_rules.values import _caching

FEWEST_STEPS = 3
ALLOCATIONS = ("zeros", "ones", "empty", "full", "new_")
ADVICE = "Compute it once, before the loop or in a cache that is keyed on what it reads."


@rule("recomputed-constant", "The same value is computed in every step", needs=["tape"])
def recomputed_constant(evidence: Evidence) -> Iterator[Problem]:
    """A mask, a position table or a frozen encoding of fixed inputs comes out the same in every step, and has to be
    computed only once.

    **Fix.** `functools.lru_cache` on the function that builds it, so that other arguments still give another value.
    Checkpoint keys stay as they are. Class: `exact`.

    **Assumes** that nothing writes into the result, and that each global or attribute which the function reads is set
    by one line.

    **Refused** where the function takes a tensor or another object that can change, may draw random numbers, or does
    anything besides computing its result. A value that is built in the middle of other code gets no patch.
    """
    taped, functions = Taped(evidence), _constant_functions(evidence)
    inside = {line for function in functions for line in function.lines}
    outermost = [each for each in functions if not all(line_of(call.caller) in inside for call in each.calls)]
    dear = sorted(outermost, key=lambda each: -_share(evidence, each))
    dear = [each for each in dear if _share(evidence, each) >= 0.01]
    share = min(1.0, sum(_share(evidence, each) for each in dear))
    if dear and cost_of_lines(evidence, [line for each in dear for line in each.lines]):
        file, line = max(dear[0].lines, key=lambda each: step_share(evidence, [each]))
        yield Problem(
            site=Site(file=file, line=line),
            title=f"{', '.join(f'`{each.name}`' for each in dear)} computed anew in every step",
            evidence=[
                f"`{each.name}`, called at {each.calls[0].caller}, returned the same value in all "
                f"{each.calls[0].steps} watched steps."
                for each in dear
            ],
            cost=evidence.cost(share),
            fix=partial(_caching.cache_all, evidence, dear),
            advice=ADVICE,
        )
    constant = (call for call in taped.calls if _is_constant(call) and inside.isdisjoint(map(line_of, call.stack)))
    for calls in by_line(constant):
        dearest = max(calls, key=lambda call: call.seconds)
        if (cost := taped.cost(calls)) and dearest.output:
            shape = shape_text(dearest.output.shape)
            yield Problem(
                site=dearest.site,
                title="This line computes the same value in every step",
                evidence=[f"`{dearest.name}` gave the same {shape} values in all {dearest.steps} watched steps."],
                cost=cost,
                advice=ADVICE,
            )


def _is_constant(call: TapedCall) -> bool:
    """A few numbers may well be equal by chance."""
    is_work = call.name not in VIEWS | CASTS and not call.name.startswith(ALLOCATIONS)
    is_large = call.output is not None and call.output.size >= 64 and call.output.dtype != "bool"
    return call.is_constant and call.steps >= FEWEST_STEPS and is_work and is_large


def _constant_functions(evidence: Evidence) -> list[_caching.Function]:
    calls: dict[Line, list[Returned]] = {}
    for each in evidence.survey.tape.returns:
        if each.steps >= FEWEST_STEPS:
            calls.setdefault(line_of(each.function), []).append(each)
    found = []
    for (file, line), returns in calls.items():
        source = evidence.project.source(file)
        for node in source.find(cst.FunctionDef):
            if source.lines(next(iter(node.decorators), node.name)).start == line:
                found.append(_caching.Function(source, node, returns))
    return found


def _share(evidence: Evidence, function: _caching.Function) -> float:
    return min(step_share(evidence, function.lines), step_share(evidence, (line_of(c.caller) for c in function.calls)))
