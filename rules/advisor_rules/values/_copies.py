"""Products whose input is mostly copies of a much smaller tensor."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest

import libcst as cst

from advisor.analysis import CallsTorch, Place, Unhooked
from advisor.analysis.recorded_calls import operands
from advisor.analysis.taped import PRODUCTS, VIEWS, Taped, shape_text
from advisor.analysis.variables import number
from advisor.engine import Declined
from advisor.model.tape import TapedCall
from advisor_rules.values._broadcasts import WIDENING, without_widening
from advisor_rules.values._dear import LARGE, MANY_TIMES, NO_AUTOCAST, Dear, Inlining, Rewritten, with_helper

COPYING = (*WIDENING, "repeat_interleave", "tile")
PASSING = VIEWS | {"cat", "clone"}

LINEAR_OF_PARTS = '''def {name}(layer, *parts):
    """`layer` on the parts, broadcast and joined along the last axis. Each part meets its weights only once."""
    if type(layer) is not {torch}.nn.Linear or layer._forward_pre_hooks:
        rows = {torch}.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return layer({torch}.cat([part.expand(*rows, -1) for part in parts], -1))
    weights = layer.weight.split([part.size(-1) for part in parts], dim=1)
    found = {torch}.nn.functional.linear(parts[0], weights[0], layer.bias)
    for part, weight in zip(parts[1:], weights[1:]):
        found = found + part @ weight.T
    return found'''


def repeated_rows(taped: Taped) -> Iterator[Dear]:
    for call in (each for each in taped.calls if each.name == "linear" and each.inputs[0].size >= LARGE):
        passed, copies = _origin(taped, call)
        copied = sum(each.output.size for each in copies if each.output)
        is_joined = any(each.name == "cat" for each in passed)
        if is_joined and call.inputs[0].size <= 2 * copied and all(e.name != "__getitem__" for e in passed):
            few, many = copies[0].inputs[0], call.inputs[0]
            yield Dear(
                [call, *passed, *copies],
                "A layer is applied to many copies of the same rows",
                f"{shape_text(few.shape)} values are repeated at {copies[0].site} to fill {shape_text(many.shape)}",
                "Apply the layer to each part before it is repeated. With its weights split by columns, "
                "`layer(cat([a, b], -1))` is `a @ wa.T + b @ wb.T + bias`, and that sum broadcasts.",
                partial(_by_parts, taped, call),
            )


def gathered_copies(taped: Taped) -> Iterator[Dear]:
    for call in (each for each in taped.calls if each.name in PRODUCTS - {"linear"} and each.output):
        passed, copies = _origin(taped, call)
        picks = [e for e in passed if e.name == "__getitem__" and e.inputs[1:] and e.output and e.output.size >= LARGE]
        size = picks[0].output.size if picks and picks[0].output else 0
        if size and copies and call.output and MANY_TIMES * max(copies[0].inputs[0].size, call.output.size) <= size:
            yield Dear(
                [*picks, call],
                "Rows are copied many times over for one product",
                f"{size:,} values are gathered from {shape_text(copies[0].inputs[0].shape)}, "
                f"and {call.site} reduces them to {shape_text(call.output.shape)}",
                "Multiply first, and gather afterwards. That pays unless each row meets only very few of the others.",
            )


def _origin(taped: Taped, product: TapedCall) -> tuple[list[TapedCall], list[TapedCall]]:
    """The calls that only pass values on to the product, and the copying ones at which those start."""
    passed, copies = [product], list[TapedCall]()
    for call in passed:
        for each in (e for e in taped.sources(call) if not any(e is known for known in (*passed, *copies))):
            if each.name in COPYING and each.output and MANY_TIMES * each.inputs[0].size <= each.output.size:
                copies.append(each)
            elif each.name in PASSING:
                passed.append(each)
    return passed[1:], copies


def _by_parts(taped: Taped, product: TapedCall) -> Rewritten:
    source, node = taped.expression(product)
    is_the_layer = product.through == "Linear.forward" and isinstance(node, cst.Call) and len(node.args) == 1
    inlining = Inlining(source, node)
    joined = inlining.value(node.args[0].value) if isinstance(node, cst.Call) and is_the_layer else None
    made = taped.written_as(source, joined) if joined else None
    if not (isinstance(node, cst.Call) and isinstance(joined, cst.Call) and made and made.name == "cat"):
        raise Declined(f"the rows are not joined just before {product.site}")
    listed, shape = operands(source, joined)[0], product.inputs[0].shape
    given = [each.value for each in getattr(listed, "elements", ()) if isinstance(each, cst.Element)]
    axes = [number(source, each.value) for each in joined.args[1:]]
    if len(given) != len(made.inputs) or axes not in ([-1], [len(shape) - 1]):
        raise Declined(f"{made.site} does not join a few parts along the last axis")
    parts = [without_widening(taped, inlining, part, seen) for part, seen in zip(given, made.inputs, strict=True)]
    whole = [max(each) for each in zip_longest(*(own[-2::-1] for _, own in parts), fillvalue=1)][::-1]
    widths = [own[-1] for _, own in parts]
    if (
        whole != shape[:-1]
        or sum(widths) != shape[-1]
        or all(math.prod(own[:-1]) == math.prod(whole) for _, own in parts)
    ):
        raise Declined(f"the parts at {made.site} are repeated in a way that a broadcast would not give")
    name, helper = with_helper(source, "linear_of_parts", LINEAR_OF_PARTS)
    kept = [node.func, *(part for part, _ in parts)]
    rewritten = inlining.replace(f"{name}({', '.join(map(source.code, kept))})", kept)
    rewritten.assumes = [each for each in rewritten.assumes if each != CallsTorch(Place(source, node))]
    unhooked = Unhooked(source.code(node.func), taped.evidence.program.things(node.func))
    return Rewritten([*helper, *rewritten.edits], [*rewritten.assumes, unhooked, NO_AUTOCAST], helper)
