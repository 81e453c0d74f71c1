"""Large broadcast tensors that are made only to be reduced."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from string import ascii_lowercase

import libcst as cst

from advisor.analysis import Assumption
from advisor.analysis.recorded_calls import called_name, operands
from advisor.analysis.taped import CASTS, ELEMENTWISE, REDUCTIONS, Taped, shape_text
from advisor.analysis.variables import number
from advisor.engine import Declined
from advisor.model.tape import TapedCall, TapedTensor
from advisor.patching import Source, edits
from advisor_rules.values._dear import (
    LARGE,
    MANY_TIMES,
    NO_AUTOCAST,
    NORMS,
    Dear,
    Inlining,
    Rewritten,
    axis_of,
    is_made_by,
    with_helper,
)

WIDENING = ("expand", "expand_as", "repeat", "broadcast_to")
OF_A_PRODUCT = {"sub", "pow", "square", "mul", "__and__", "abs"}

SQUARED_DISTANCES = '''def {name}(a, b):
    """`((a - b) ** 2).sum(-1)`, without the broadcast difference. In float64 nothing cancels."""
    dtype, a, b = {torch}.result_type(a, b), a.double(), b.double()
    products = {torch}.einsum("...d,...d->...", a, b)
    return (a.square().sum(-1) + b.square().sum(-1) - 2 * products).clamp_min(0).to(dtype)'''

DISTANCES = '''def {name}(a, b):
    """`(a - b).norm(dim=-1)`, without the broadcast difference. Equal points give 0, with a gradient of 0."""
    dtype, a, b = {torch}.result_type(a, b), a.double(), b.double()
    sizes = a.square().sum(-1) + b.square().sum(-1)
    squares = sizes - 2 * {torch}.einsum("...d,...d->...", a, b)
    are_equal = squares <= 1e-14 * sizes
    return squares.masked_fill(are_equal, 1).sqrt().masked_fill(are_equal, 0).to(dtype)'''

COSINES = '''def {name}(a, b):
    """`cosine_similarity(a, b, dim=-1)`, without the broadcast product."""
    a, b = (each / each.norm(dim=-1, keepdim=True).clamp_min(1e-8) for each in (a, b))
    return {torch}.einsum("...d,...d->...", a, b)'''


def broadcasts(taped: Taped) -> Iterator[Dear]:
    for place, call in enumerate(taped.calls):
        if call.name not in (*ELEMENTWISE, "cosine_similarity") or not call.output:
            continue
        shapes = _shapes_before_widening(taped, place) if call.output.size >= LARGE else [e.shape for e in call.inputs]
        size = math.prod(map(max, zip_longest(*(each[::-1] for each in shapes), fillvalue=1)))
        if size < max(LARGE, MANY_TIMES * max(map(math.prod, shapes), default=size)):
            continue
        inside, ends = taped.onward(call, lambda each: each.name in ELEMENTWISE | CASTS)
        is_a_product = {each.name for each in inside} - CASTS <= OF_A_PRODUCT
        if call.name == "cosine_similarity":
            inside, ends, is_a_product = [], [call], True
        reduced = [each.output for each in ends if each.name in (*REDUCTIONS, "cosine_similarity") and each.output]
        if is_a_product and 0 < len(ends) == sum(MANY_TIMES * each.size <= size for each in reduced):
            yield Dear(
                [*inside, *ends, *(each for each in taped.sources(call) if each.name in WIDENING)],
                "A large broadcast tensor is made and at once reduced",
                f"{' and '.join(map(shape_text, shapes))} broadcast to {size:,} values, which `{ends[0].name}` reduces",
                "Reduce without the broadcast. A matrix product, `einsum` or `cdist` gives the same result.",
                partial(_without_broadcast, taped, call, ends[0]),
            )


def _shapes_before_widening(taped: Taped, place: int) -> list[list[int]]:
    """A view of a lasting tensor has no source on the tape, so `expand` is also looked for in the same function."""
    call = taped.calls[place]
    before = [each for each in taped.calls[:place] if each.stack[1:] == call.stack[1:]]
    widened = [each for each in before if each.name in WIDENING and each.output and each.inputs]
    shapes = []
    for given in call.inputs:
        found = next((each for each in reversed(widened) if each.output and each.output.shape == given.shape), None)
        widened = [each for each in widened if each is not found]
        shapes.append(found.inputs[0].shape if found else given.shape)
    return shapes


def _without_broadcast(taped: Taped, wide: TapedCall, reduction: TapedCall) -> Rewritten:
    source, node = taped.expression(reduction)
    if reduction.through or not isinstance(node, cst.Call) or not wide.output:
        raise Declined(f"{reduction.site} leaves the reduction to a library's layer")
    inlining, rank = Inlining(source, node), max(len(each.shape) for each in wide.inputs)
    given, axis = operands(source, node), axis_of(source, node, reduction, rank)
    is_along_both = axis % rank == rank - 1 and len({each.shape[-1] for each in wide.inputs}) == 1
    if reduction.name == "cosine_similarity":
        if not is_along_both:
            raise Declined(f"{reduction.site} does not compare along the last axis")
        return _by_helper(inlining, "cosines", COSINES, _narrow(taped, inlining, wide, given[:2]), [NO_AUTOCAST])
    reduced = inlining.value(given[0])
    squared = None if reduction.name in NORMS else _squared(source, reduced)
    pair = inlining.value(squared) if squared else reduced
    sides = [pair.left, pair.right] if isinstance(pair, cst.BinaryOperation) else _two_operands(source, pair)
    if reduction.name not in ("sum", "mean", *NORMS) or not sides or not is_made_by(taped, source, pair, wide):
        raise Declined(f"{reduction.site} adds up neither a product nor squared differences")
    kept = _narrow(taped, inlining, wide, sides)
    if (squared or reduction.name in NORMS) and wide.name == "sub" and is_along_both and "float" in wide.output.dtype:
        if reduction.name in NORMS:
            return _by_helper(inlining, "distances", DISTANCES, kept)
        if reduction.name == "mean":
            mean = SQUARED_DISTANCES.replace(".sum(-1)`", ".mean(-1)`").replace(".to(", ".div(a.size(-1)).to(")
            return _by_helper(inlining, "mean_squared_distances", mean, kept)
        return _by_helper(inlining, "squared_distances", SQUARED_DISTANCES, kept)
    if squared or reduction.name != "sum":
        raise Declined(f"{reduction.site} adds up neither a product nor squared differences along the last axis")
    return _by_einsum(inlining, wide, kept, axis)


def _narrow(
    taped: Taped, inlining: Inlining, wide: TapedCall, sides: list[cst.BaseExpression]
) -> list[cst.BaseExpression]:
    """The operands without their `expand` or `repeat`, which broadcasting makes needless."""
    narrowed = [without_widening(taped, inlining, *each) for each in zip(sides, wide.inputs, strict=False)]
    kept, shapes = [side for side, _ in narrowed], [shape for _, shape in narrowed]
    whole = [max(each) for each in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)][::-1]
    if any(len(each.shape) == len(whole) and math.prod(each.shape) > math.prod(whole) for each in wide.inputs):
        raise Declined(f"both operands at {wide.site} are repeated along one axis")
    if len(kept) != 2 or any(MANY_TIMES * math.prod(each) > math.prod(whole) for each in shapes):
        raise Declined(f"an operand at {wide.site} is widened by other code")
    if len({each[-1] for each in shapes}) > 1 and len({each.shape[-1] for each in wide.inputs}) == 1:
        raise Declined(f"an operand at {wide.site} is repeated along the last axis")
    return kept


def without_widening(
    taped: Taped, inlining: Inlining, side: cst.BaseExpression, given: TapedTensor
) -> tuple[cst.BaseExpression, list[int]]:
    """The operand before its `expand` or `repeat`, if it has one, and the shape that it has there."""
    source = inlining.source
    value = Inlining(source, inlining.root).value(side)
    made = taped.written_as(source, value) if isinstance(value, cst.Call) else None
    if not (made and made.name in WIDENING and isinstance(value, cst.Call)):
        return side, given.shape
    narrow = operands(source, value)[0]
    new_axis = taped.written_as(source, narrow)
    adds_an_axis = new_axis and new_axis.name in ("unsqueeze", "__getitem__")
    lengths = zip(made.inputs[0].shape[::-1], given.shape[::-1], strict=False)
    if any(few not in (1, many) for few, many in lengths) or (made.name == "repeat" and not adds_an_axis):
        raise Declined(f"the `repeat` at {made.site} does more than a broadcast would")
    inlining.value(side)
    return narrow, made.inputs[0].shape


def _by_helper(
    inlining: Inlining, name: str, template: str, kept: list[cst.BaseExpression], assumes: Sequence[Assumption] = ()
) -> Rewritten:
    name, helper = with_helper(inlining.source, name, template)
    rewritten = inlining.replace(f"{name}({', '.join(map(inlining.source.code, kept))})", kept)
    return Rewritten([*helper, *rewritten.edits], [*rewritten.assumes, *assumes])


def _by_einsum(inlining: Inlining, wide: TapedCall, kept: list[cst.BaseExpression], axis: int) -> Rewritten:
    source, types, ranks = inlining.source, {e.dtype for e in wide.inputs}, {len(e.shape) for e in wide.inputs}
    is_product = wide.name == "mul" or (wide.name == "__and__" and types == {"bool"})
    if not is_product or len(types) > 1 or (axis >= 0 and len(ranks) > 1) or min(ranks) < -axis:
        raise Declined(f"{wide.site} is no product of two tensors of one type")
    is_counted = "float" not in wide.inputs[0].dtype
    if is_counted and types != {"bool"}:
        raise Declined("a matrix product of integers may round")
    einsum, imports = edits.reference(source, "torch.einsum")
    factors = ", ".join(edits.operand(source, each) + ".double()" * is_counted for each in kept)
    code = f"{einsum}({source.quoted(_equation(axis))}, {factors})" + ".long()" * is_counted
    rewritten = inlining.replace(code, kept)
    return Rewritten([*imports, *rewritten.edits], [*rewritten.assumes, *[NO_AUTOCAST] * (not is_counted)])


def _two_operands(source: Source, node: cst.BaseExpression) -> list[cst.BaseExpression]:
    given = operands(source, node) if isinstance(node, cst.Call) and not any(e.keyword for e in node.args) else []
    return given if len(given) == 2 else []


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
