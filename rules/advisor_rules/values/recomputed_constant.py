import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis.line_costs import step_share
from advisor.analysis.taped import CASTS, VIEWS, Line, Taped, cost_of_lines, line_of, shape_text
from advisor.engine import Cost, Declined, Evidence, Fix, Problem, Site, rule
from advisor.model.tape import Returned, TapedCall
from advisor_rules.values import _caching, _remembering
from advisor_rules.values._constant_slice import slice_around

FEWEST_STEPS, FEWEST_VALUES = 3, 64
ALLOCATIONS = ("zeros", "ones", "empty", "full", "new_")
ADVICE = "Compute it once, before the loop or in a cache that is keyed on what it reads."


@rule("recomputed-constant", "The same value is computed in every step", needs=["tape"])
def recomputed_constant(evidence: Evidence) -> Iterator[Problem]:
    """A mask, a position table or a frozen encoding of fixed inputs comes out the same in every step, and has to be
    computed only once.

    **Fix.** A function that builds it from plain values gets `functools.lru_cache`, so that other arguments still give
    another value. Any other code that builds it moves into a function of its own, whose arguments are what the code
    reads. Where those are tensors or layers, the cache also looks whether they were written to. Checkpoint keys stay
    as they are. Class: `exact`.

    **Assumes** that nothing writes into the result, that no optimizer trains what it is made from, and that each global
    or attribute which a cached function reads is set by one line.

    **Refused** where the code may draw random numbers, or does anything besides computing its result.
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
            fix=partial(_cache_or_remember, taped, dear),
            advice=ADVICE,
        )
    constant = (c for c in taped.calls if _is_constant(taped, c) and inside.isdisjoint(map(line_of, c.stack)))
    taken, found = set[int](), Counter(each.source.file for each in dear[:1])
    for seed in sorted(constant, key=lambda call: -call.seconds):
        if id(seed) in taken:
            continue
        calls, cost = _extent(taped, seed)
        taken |= {id(seed), *map(id, calls)}
        if cost:
            found[seed.site.file] += 1
            suffix = f"_{found[seed.site.file]}" * (found[seed.site.file] > 1)
            shape = shape_text((seed.output or seed.inputs[0]).shape)
            made = f"`{seed.name}` gave" if seed.output else "It filled in"
            yield Problem(
                site=seed.site,
                title="This code computes the same value in every step",
                evidence=[f"{made} the same {shape} values in all {seed.steps} watched steps."],
                cost=cost,
                fix=partial(_remembering.remember, taped, seed, suffix),
                advice=ADVICE,
            )


def _extent(taped: Taped, seed: TapedCall) -> tuple[list[TapedCall], Cost | None]:
    """Whole statements count with the time of their plain Python too."""
    with contextlib.suppress(Declined):
        cut = slice_around(taped, seed)
        calls = [call for part in cut.parts for call in taped.within(cut.source, part)]
        lines = [(cut.source.file, line) for each in cut.statements for line in cut.source.lines(each)]
        costs = filter(None, (taped.cost(calls), cost_of_lines(taped.evidence, lines) if lines else None))
        return calls, max(costs, key=lambda cost: cost.share or 0, default=None)
    calls = [call for call in taped.calls if line_of(call.site) == line_of(seed.site) and _is_constant(taped, call)]
    return calls, taped.cost(calls)


def _cache_or_remember(taped: Taped, functions: list[_caching.Function]) -> Fix:
    try:
        return _caching.cache_all(taped.evidence, functions)
    except Declined:
        calls = [call for call in taped.within(functions[0].source, functions[0].node) if _is_constant(taped, call)]
        if not calls:
            raise
        return _remembering.remember(taped, max(calls, key=lambda call: call.seconds))


def _is_constant(taped: Taped, call: TapedCall) -> bool:
    """A few numbers may well be equal by chance, and so may a mask that is made from the batch."""
    is_work = call.name not in VIEWS | CASTS and not call.name.startswith(ALLOCATIONS)
    result = call.output or next(iter(call.inputs), None)
    if not (result and result.size >= FEWEST_VALUES and call.is_constant and call.steps >= FEWEST_STEPS and is_work):
        return False
    return (result.dtype != "bool" and call.output is not None) or _is_made_from_nothing(taped, call)


def _is_made_from_nothing(taped: Taped, last: TapedCall) -> bool:
    calls = [last]
    for call in calls:
        calls += [each for each in taped.sources(call) if not any(each is known for known in calls)]
        takes_a_new_tensor = any(not each.is_kept for each in call.inputs) and not call.name.startswith(ALLOCATIONS)
        if call.varies or (takes_a_new_tensor and not call.sources):
            return False
    return True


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
