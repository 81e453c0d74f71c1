"""Large tensors that are made only to be reduced."""

from collections.abc import Iterator
from functools import partial
from string import ascii_lowercase

import libcst as cst

from advisor.analysis import CallsTorch, Place
from advisor.analysis.recorded_calls import called_name, operands
from advisor.analysis.taped import CASTS, ELEMENTWISE, REDUCTIONS, Taped, shape_text
from advisor.analysis.variables import assigned_name, number
from advisor.engine import Declined
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits, method_name, receiver
from advisor_rules.values._dear import NO_AUTOCAST, Dear, Inlining, Rewritten, axis_of, with_helper

LARGE, MANY_TIMES, LONG_RUN = 100_000, 8, 8
BY_ROW = ("argmax", "argmin", "amax", "amin", "sum", "mean", "logsumexp")

SQUARED_DISTANCES = '''def {name}(a, b):
    """`((a - b) ** 2).sum(-1)`, without the broadcast difference. In float64 nothing cancels."""
    dtype, a, b = {torch}.result_type(a, b), a.double(), b.double()
    products = {torch}.einsum("...d,...d->...", a, b)
    return (a.square().sum(-1) + b.square().sum(-1) - 2 * products).clamp_min(0).to(dtype)'''


def broadcasts(taped: Taped) -> Iterator[Dear]:
    for call in taped.calls:
        size = call.output.size if call.output and call.name in ELEMENTWISE else 0
        if call.output and size >= max(LARGE, MANY_TIMES * max((each.size for each in call.inputs), default=size)):
            inside, ends = taped.onward(call, lambda each: each.name in ELEMENTWISE | CASTS)
            small = [
                each
                for each in ends
                if each.name in REDUCTIONS and each.output and MANY_TIMES * each.output.size <= size
            ]
            is_a_product = {each.name for each in inside} - CASTS <= {"sub", "pow", "square", "mul", "__and__", "abs"}
            if ends and len(small) == len(ends) and is_a_product:
                shapes = " and ".join(shape_text(each.shape) for each in call.inputs)
                yield Dear(
                    [*inside, *ends],
                    "A large broadcast tensor is made and at once reduced",
                    f"{shapes} broadcast to {size:,} values, which only `{ends[0].name}` reads",
                    "Reduce without the broadcast. A matrix product, `einsum` or `cdist` gives the same result.",
                    partial(_without_broadcast, taped, call, ends[0]),
                )


def _without_broadcast(taped: Taped, wide: TapedCall, reduction: TapedCall) -> Rewritten:
    source, node = taped.expression(reduction)
    if reduction.through or reduction.name != "sum" or not isinstance(node, cst.Call) or not wide.output:
        raise Declined(f"only a sum can be written as a matrix product, and {reduction.site} takes `{reduction.name}`")
    inlining, rank = Inlining(source, node), len(wide.output.shape)
    axis, summed = axis_of(source, node, rank), inlining.value(operands(source, node)[0])
    squared = _squared(source, summed)
    pair = inlining.value(squared) if squared else summed
    if not isinstance(pair, cst.BinaryOperation) or not _is(taped, source, pair, wide):
        raise Declined(f"{reduction.site} sums neither a product nor squared differences")
    kept, types = [pair.left, pair.right], {each.dtype for each in wide.inputs}
    is_along_both = axis % rank == rank - 1 and len({each.shape[-1] for each in wide.inputs}) == 1
    if squared and wide.name == "sub" and is_along_both and "float" in wide.output.dtype:
        name, helper = with_helper(source, "squared_distances", SQUARED_DISTANCES)
        rewritten = inlining.replace(f"{name}({', '.join(source.code(each) for each in kept)})", kept)
        return Rewritten([*helper, *rewritten.edits], rewritten.assumes)
    has_ranks = axis < 0 or all(len(each.shape) == rank for each in wide.inputs)
    is_product = wide.name == "mul" or (wide.name == "__and__" and types == {"bool"})
    if squared or not is_product or not has_ranks or len(types) > 1 or min(len(e.shape) for e in wide.inputs) < -axis:
        raise Declined(f"{reduction.site} sums neither a product nor squared differences along the last axis")
    is_counted = "float" not in wide.output.dtype
    if is_counted and types != {"bool"}:
        raise Declined("a matrix product of integers may round")
    einsum, imports = edits.reference(source, "torch.einsum")
    factors = ", ".join(edits.operand(source, each) + ".double()" * is_counted for each in kept)
    rewritten = inlining.replace(
        f"{einsum}({source.quoted(_equation(axis))}, {factors})" + ".long()" * is_counted, kept
    )
    return Rewritten([*imports, *rewritten.edits], [*rewritten.assumes, *[NO_AUTOCAST] * (not is_counted)])


def _is(taped: Taped, source: Source, node: cst.CSTNode, call: TapedCall) -> bool:
    """One expression makes a call for each stack that leads to it."""
    made = taped.written_as(source, node)
    return made is not None and (made.site, made.name) == (call.site, call.name)


def _squared(source: Source, node: cst.BaseExpression) -> cst.BaseExpression | None:
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Power):
        return node.left if number(source, node.right) == 2 else None
    given = operands(source, node) if isinstance(node, cst.Call) else []
    form = called_name(source, node), [number(source, each) for each in given[1:]]
    return given[0] if given and form in (("square", []), ("pow", [2])) else None


def _equation(axis: int) -> str:
    letters = ascii_lowercase[: axis + 1 if axis >= 0 else -axis]
    if axis >= 0:
        return f"{letters}...,{letters}...->{letters[:-1]}..."
    return f"...{letters},...{letters}->...{letters[1:]}"


def collected_outputs(taped: Taped) -> Iterator[Dear]:
    for call in taped.calls:
        takers = taped.takers(call)
        if call.name == "cat" and call.output and call.output.size >= LARGE and not call.calls_in_steps and takers:
            rows, size = call.output.shape[0], call.output.size
            results = [each.output for each in takers if each.name in (*BY_ROW, "max", "topk") and each.output]
            if len(results) == len(takers) and all(
                e.shape[:1] == [rows] and MANY_TIMES * e.size <= size for e in results
            ):
                yield Dear(
                    [call, *takers],
                    "Whole outputs are collected, and then only reduced",
                    f"{shape_text(call.output.shape)} values are joined, which only `{takers[0].name}` reads",
                    "Reduce each batch before it is collected. That also saves the memory of all the outputs.",
                    partial(_reduce_each, taped, call, takers[0]),
                )


def _reduce_each(taped: Taped, joining: TapedCall, reduction: TapedCall) -> Rewritten:
    source, node = taped.expression(reduction)
    if reduction.through or reduction.name not in BY_ROW or not isinstance(node, cst.Call) or not joining.output:
        raise Declined(f"`{reduction.name}` at {reduction.site} cannot be moved")
    inlining, rank = Inlining(source, node), len(joining.output.shape)
    axis, joined = axis_of(source, node, rank), inlining.value(operands(source, node)[0])
    if not (isinstance(joined, cst.Call) and _is(taped, source, joined, joining)) or axis % rank == 0:
        raise Declined(f"{reduction.site} does not reduce the rows of the joined outputs")
    held, others = joined.args[0].value, [number(source, each.value) for each in joined.args[1:]]
    if not isinstance(held, cst.Name) or others not in ([], [0]):
        raise Declined(f"{joining.site} does not join a list along its first axis")
    appends = _appends(taped, source, held)
    rewritten = inlining.replace(source.code(joined), [joined])
    for call in appends:
        rewritten.edits += edits.call_method(source, call.args[0].value, f"{reduction.name}(dim={axis})")
    return Rewritten(rewritten.edits, [*rewritten.assumes, CallsTorch(Place(source, joined))])


def _appends(taped: Taped, source: Source, held: cst.Name) -> list[cst.Call]:
    """Of a list that is only begun, appended to and joined."""
    appends, scope = [], source.scope(held)
    for mention in source.mentions(held.value, scope):
        call, assignment = source.enclosing(mention, cst.Call), source.enclosing(mention, cst.Assign)
        if call and method_name(call) == "append" and receiver(call) is mention:
            appends.append(call)
        elif mention is not held and not (assignment and source.is_written(mention) and _begins(source, assignment)):
            raise Declined(f"`{held.value}` is also used at {source.site(mention)}")
    elsewhere = (each for each in taped.evidence.program.sources if each is not source and scope is source.module)
    if not appends or any(each.has_name(held.value) for each in elsewhere):
        raise Declined(f"other code may fill or read `{held.value}`")
    if not any(source.is_written(each) for each in source.mentions(held.value, scope)):
        raise Declined(f"other code may fill or read `{held.value}`")
    return appends


def _begins(source: Source, assignment: cst.Assign) -> bool:
    value = assignment.value
    lists = [value] if assigned_name(assignment) else [each.value for each in getattr(value, "elements", ())]
    return len(assignment.targets) == 1 and bool(lists) and all(source.code(each) == "[]" for each in lists)


def growing_concatenations(taped: Taped) -> Iterator[Dear]:
    for call in taped.calls:
        takers = taped.takers(call)
        if call.name == "cat" and call.grows >= LONG_RUN and all(e is call or e.calls < call.calls / 2 for e in takers):
            yield Dear(
                [call],
                "`cat` in a loop copies all that it has collected",
                f"a tensor was joined to its own result {call.grows} times in a row",
                "Collect the parts in a list. Join them once, after the loop.",
            )
