import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import median

import libcst as cst

from advisor.analysis.taped import VIEWS, Taped, cost_of_lines
from advisor.engine import Evidence, Fix, Problem, rule
from advisor.model.tape import TapedCall
from advisor.patching import Source
from advisor_rules.values import _filling, _mapping

FEWEST_ITERATIONS = 16
SMALL_RESULT, SMALL_INPUT = 4096, 65_536
READS = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__")


@rule("batchable-loop", "A Python loop makes many small tensor calls", needs=["tape"])
def batchable_loop(evidence: Evidence) -> Iterator[Problem]:
    """Each torch call costs some microseconds, and as much again in the backward pass, however small its tensors are.
    A loop over rows or cells pays that in every iteration, where one call on the whole tensor would pay it once.

    **Fix.** The loop's body becomes a function, and `torch.vmap` runs it for all iterations at once. That covers
    comprehensions, and loops over `range` or over the rows of tensors that write a cell, count in one, append to a
    list or add to a sum. Class: `rounding`. A loop that sets cells to Python numbers, as in padding a batch of word
    indices, becomes one write for each row. Class: `exact`.

    **Assumes** that the functions in the body are torch's, and that its layers have no hooks.

    **Refused** where the body branches, calls other code of yours, draws random numbers, or reads what it writes.

    **Left alone** where an iteration takes the result of the one before, as in a recurrent network, and where the loop
    reads single values into Python, which is the `host-sync` rule's concern.
    """
    taped = Taped(evidence)
    for (source, loop), calls in _loops(taped).items():
        lines = [(source.file, line) for line in source.lines(loop)]
        under = taped.within(source, loop.body if isinstance(loop, cst.For) else loop.elt)
        if _is_recurrent(taped, under) or any(call.name in READS for call in under):
            continue
        if cost := cost_of_lines(evidence, lines):
            steps = max(call.steps for call in calls)
            count = sum(call.calls_in_steps for call in under) // steps if steps else sum(call.calls for call in under)
            yield Problem(
                site=source.site(loop),
                title="This loop works on one small piece at a time",
                evidence=[
                    f"It makes {count:,} torch calls {'in each step' if steps else 'between the watched steps'}, "
                    f"most of them on {median(map(_size, calls)):,.0f} values or fewer."
                ],
                cost=cost,
                fix=partial(_in_one_call, taped, source, loop),
                advice="Compute all iterations in one call on the whole tensor.",
            )


def _in_one_call(taped: Taped, source: Source, loop: cst.For | cst.BaseSimpleComp) -> Fix:
    filling = _filling.filling_loop(taped, source, loop) if isinstance(loop, cst.For) else None
    return _filling.write_rows(taped, source, filling) if filling else _mapping.vectorize(taped, source, loop)


def _size(call: TapedCall) -> float:
    """Of what it returns or writes."""
    if call.name == "__setitem__":
        return max((each.size for each in call.inputs[1:]), default=1)
    return call.output.size if call.output else math.inf


def _loops(taped: Taped) -> dict[tuple[Source, cst.For | cst.BaseSimpleComp], list[TapedCall]]:
    """The outermost loops within a step or an evaluation batch that make small calls again and again."""
    plan = taped.evidence.plan
    own = {(loop.site.file, loop.site.line) for loop in plan.loops.values() if loop.site and loop.role != "inner"}
    loops: dict[tuple[Source, cst.For | cst.BaseSimpleComp], list[TapedCall]] = defaultdict(list)
    for call in taped.calls:
        repeats = call.calls_in_steps / call.steps if call.steps else call.calls / 4
        takes_little = call.name in (*VIEWS, "__setitem__") or all(each.size <= SMALL_INPUT for each in call.inputs)
        is_small = takes_little and _size(call) <= SMALL_RESULT
        for site in call.stack if repeats >= FEWEST_ITERATIONS and is_small else ():
            source = taped.evidence.source(site)
            around = source.loops_around(source.statement_at(site.line))
            inner = [each for each in around if (site.file, source.site(each).line) not in own]
            if inner and isinstance(inner[-1], cst.For):
                loops[source, inner[-1]].append(call)
                break
            node = next(iter(source.expressions_at(site)[-1:]), None)
            if node and not inner and (comprehension := source.enclosing(node, cst.ListComp, cst.GeneratorExp)):
                loops[source, comprehension].append(call)
                break
    return {key: calls for key, calls in loops.items() if any(call.name not in VIEWS for call in calls)}


def _is_recurrent(taped: Taped, calls: list[TapedCall]) -> bool:
    """Whether a result comes back to the call that made it, other than by being collected."""
    inside = {id(call) for call in calls}
    for call in calls:
        if call.name not in ("add", "add_", "sub", "sub_", "__setitem__", "cat"):
            reached, _ = taped.onward(call, lambda each: id(each) in inside)
            if call.name != "__getitem__" and any(each is call for step in reached for each in taped.takers(step)):
                return True
    return False
