from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import variables
from advisor.analysis.memory import NOTABLE_SHARE, Relief, in_words, part_sizes
from advisor.engine import Cost, Declined, Evidence, Fix, Problem, rule
from advisor.model.weighing import WeighedCall
from advisor.patching import Source, argument, edits, method_name
from advisor_rules.memory._heap import with_a_tight_heap
from advisor_rules.memory._side_effects import refuse_side_effects

MOST_PARTS = 1024
FEWEST_PARTS = 8
"""Parts cost next to nothing here, so there is no reason to stay near the limit."""


@rule("evaluation-in-chunks", "Evaluation takes too many samples at once")
def evaluation_in_chunks(evidence: Evidence) -> Iterator[Problem]:
    """A model that is given a whole validation set in one call holds every layer's output for all of it at once. That
    can take more memory than training does.

    **Found** in a job that is over its memory limit, as a model call outside training that holds much of the peak.

    **Fix.** Call the model on parts, and join the results. An `argmax` that follows is applied to each part. Class:
    `rounding`.

    **Assumes** that each row's result depends on that row alone. The probe tests that with a few rows by themselves.

    **Refused** where that test fails, as with BatchNorm or dropout in train mode, where the same line also trains, and
    where the call returns anything but a tensor or a tuple of them.
    """
    overweight = evidence.overweight
    working = overweight.working_bytes(["evaluation"])
    for call in overweight.weighing.calls if overweight.is_tight(["evaluation"]) else ():
        if call.rows_are_independent is not None and call.working_bytes > NOTABLE_SHARE * working:
            shape, size = next(filter(None, call.shapes), None), round(call.working_bytes * overweight.evaluation_scale)
            yield Problem(
                site=call.site,
                title=f"One call of the model in evaluation takes about {in_words(size)}",
                evidence=[f"It is given a tensor of shape {shape}." if shape else "It is given all its input at once."],
                cost=Cost(bytes=size),
                fix=partial(_in_parts, evidence, call),
                advice="Evaluate in smaller batches, and keep only what the metric needs of each.",
            )


def _in_parts(evidence: Evidence, seen: WeighedCall) -> list[Fix]:
    if seen.builds_a_graph and any(each.used and seen.site in each.stack for each in evidence.survey.forwards):
        raise Declined("the same line also trains the model")
    if not (rows := seen.output_shape[0] if seen.output_shape else seen.tuple_rows):
        raise Declined("the call returns neither a tensor nor a tuple of tensors of one length")
    if not seen.rows_are_independent:
        raise Declined("a few rows by themselves give another result than they do in the whole")
    refuse_side_effects(evidence, evidence.overweight.weighing.blocks)
    source = evidence.source(seen.site)
    call = source.call_at(seen.site)
    given = [arg.value for arg in call.args if not arg.keyword]
    split = [each for each, shape in zip(given, seen.shapes, strict=False) if shape and shape[0] == rows]
    repeated = [call.func, *(arg.value for arg in call.args if arg.value not in split)]
    if not split or any(arg.star for arg in call.args) or any(source.find(cst.Call, each) for each in repeated):
        raise Declined("the call's arguments cannot be told apart")
    if isinstance(source.scope(call), cst.ClassDef):
        raise Declined("the call is in the body of a class")
    names = ["part"] if len(split) == 1 else [f"part{number + 1}" for number in range(len(split))]
    parts = {node: source.unused_name(name) for node, name in zip(split, names, strict=True)}
    words = (
        f"{a.keyword.value}={source.code(a.value)}" if a.keyword else parts.get(a.value) or source.code(a.value)
        for a in call.args
    )
    whole = _with_reduction(source, call, len(seen.output_shape)) if seen.output_shape else call
    each = f"{source.code(call.func)}({', '.join(words)}){source.text[source.span(call)[1] : source.span(whole)[1]]}"
    cat, imports = edits.reference(source, "torch.cat")

    def at(size: int) -> Fix:
        pieces = [f"{edits.operand(source, node)}.split({size})" for node in split]
        items = pieces[0] if len(pieces) == 1 else f"zip({', '.join(pieces)})"
        results = f"[{each} for {', '.join(parts.values())} in {items}]"
        joined = f"{cat}({results})" if seen.output_shape else f"tuple(map({cat}, zip(*{results})))"
        return Fix(
            title=f"Evaluate {size} samples at a time",
            effect="rounding",
            edits=[*imports, *edits.replace(source, whole, joined)],
            relief=Relief(["evaluation"], share=1 - size / rows, slows=rows / size / MOST_PARTS / 100),
        )

    sizes = [size for size in part_sizes(rows) if size == 1 or FEWEST_PARTS <= rows / size <= MOST_PARTS]
    if not sizes:
        raise Declined("the call has only one row")
    return with_a_tight_heap(evidence, [at(size) for size in sizes[::2]])


def _with_reduction(source: Source, call: cst.Call, dimensions: int) -> cst.Call:
    outer = source.parent(source.parent(call) or call)
    if isinstance(outer, cst.Call) and method_name(outer) == "argmax" and outer.func is source.parent(call):
        given = argument(outer, "dim", 0)
        axis = variables.number(source, given.value) if given else None
        if axis and axis % dimensions and not call.rpar:
            return outer
    return call
