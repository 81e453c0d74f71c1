"""Matrix products that mostly multiply zeros, or most of whose rows are dropped."""

from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import Unhooked
from advisor.analysis.recorded_calls import called_name, operands
from advisor.analysis.taped import CASTS, Taped, shape_text
from advisor.engine import Declined
from advisor.model.tape import TapedCall
from advisor.patching import edits, receiver
from advisor_rules.values._dear import FEWEST_CLASSES, NO_AUTOCAST, Dear, Inlining, Rewritten, is_made_by
from advisor_rules.values._products import MATRIX_PRODUCTS, SMALLEST_SIDE, factors_of

MOST_KEPT_SHARE = 0.25


def products_with_zeros(taped: Taped) -> Iterator[Dear]:
    for call in (each for each in taped.calls if each.name in ("one_hot", "diag", "diagflat") and each.output):
        inside, ends = taped.onward(call, lambda each: each.name in CASTS)
        shape, is_one_hot = call.output.shape if call.output else [], call.name == "one_hot"
        is_large = len(shape) > 1 and shape[-1] >= (FEWEST_CLASSES if is_one_hot else SMALLEST_SIDE)
        if not (is_large and ends and all(each.name in (*MATRIX_PRODUCTS, "linear") for each in ends)):
            continue
        yield Dear(
            [*ends, *inside],
            f"A matrix product multiplies by a {'one-hot' if is_one_hot else 'diagonal'} matrix",
            f"one in {shape[-1]:,} of the {shape_text(shape)} values that `{call.name}` makes is not zero",
            "Look the rows up. `F.embedding(labels, w)` equals `one_hot(labels) @ w`."
            if is_one_hot
            else "Scale the rows. `v[:, None] * m` equals `diag(v) @ m`, and `m * v` equals `m @ diag(v)`.",
            partial(_without_zeros, taped, call, ends),
        )


def _without_zeros(taped: Taped, sparse: TapedCall, products: list[TapedCall]) -> Rewritten:
    source, node = taped.expression(products[0])
    inlining, factors = Inlining(source, node), None if products[0].through else factors_of(source, node)
    for side, factor in enumerate(factors or ()):
        made = _uncast(Inlining(source, node), factor)
        if not (factors and isinstance(made, cst.Call) and is_made_by(taped, source, made, sparse)):
            continue
        _uncast(inlining, factor)
        given, other = operands(source, made), factors[1 - side]
        if len(products) > 1 or len(products[0].inputs[1 - side].shape) < 2:
            break
        if sparse.name == "one_hot" and side == 0 and len(products[0].inputs[1].shape) == 2:
            embedding, imports = edits.reference(source, "torch.nn.functional.embedding")
            code = f"{embedding}({source.code(given[0])}, {source.code(other)})"
        elif sparse.name == "diag" and len(given) == 1 and not any(each.keyword for each in made.args):
            scales, imports = edits.operand(source, given[0]) + "[:, None]" * (side == 0), []
            code = f"({scales} * {edits.operand(source, other)})"
        else:
            break
        rewritten = inlining.replace(code, [given[0], other])
        return Rewritten([*imports, *rewritten.edits], [*rewritten.assumes, NO_AUTOCAST])
    raise Declined(f"{products[0].site} is no plain product with the matrix from {sparse.site}")


def _uncast(inlining: Inlining, node: cst.BaseExpression) -> cst.BaseExpression:
    node = inlining.value(node)
    while isinstance(node, cst.Call) and called_name(inlining.source, node) == "float" and not node.args:
        node = inlining.value(receiver(node))
    return node


def dropped_rows(taped: Taped) -> Iterator[Dear]:
    for call in (each for each in taped.calls if each.through == "Linear.forward" and each.name == "linear"):
        takers, whole = taped.takers(call), call.output
        kept = takers[0].output if len(takers) == 1 and takers[0].name == "__getitem__" else None
        is_once = kept and takers[0].calls <= call.calls and not takers[0].through
        is_few = whole and kept and kept.shape[-1:] == whole.shape[-1:] and kept.size <= MOST_KEPT_SHARE * whole.size
        if whole and kept and is_once and is_few:
            yield Dear(
                [call, *takers],
                "A layer computes rows that are then dropped",
                f"only {shape_text(kept.shape)} of its {shape_text(whole.shape)} values are taken",
                "Select the rows before the layer. `layer(x[rows])` equals `layer(x)[rows]`.",
                partial(_select_first, taped, call, takers[0]),
            )


def _select_first(taped: Taped, product: TapedCall, selection: TapedCall) -> Rewritten:
    source, node = taped.expression(selection)
    inlining = Inlining(source, node)
    layer = inlining.value(node.value) if isinstance(node, cst.Subscript) else None
    if not (isinstance(node, cst.Subscript) and isinstance(layer, cst.Call) and layer is taped.expression(product)[1]):
        raise Declined(f"other code stands between the layer and the selection at {selection.site}")
    index = [source.code(each.slice) for each in node.slice]
    masked = sum(len(each.shape) - 1 for each in selection.inputs[1:] if each.dtype == "bool")
    spares_the_last = index[-1] == ":" or len(index) + masked < len(selection.inputs[0].shape)
    if not spares_the_last or ("..." in index and index[-1] != ":") or len(layer.args) != 1 or layer.args[0].keyword:
        raise Declined(f"{selection.site} may select among the layer's outputs too")
    siblings = source.siblings(source.statement(node))
    if siblings.index(source.statement(node)) - siblings.index(source.statement(layer)) > 1:
        raise Declined(f"the layer's weights may change before {selection.site}")
    given = layer.args[0].value
    code = f"{source.code(layer.func)}({edits.operand(source, given)}[{', '.join(index)}])"
    rewritten = inlining.replace(code, [layer, *(each.slice for each in node.slice)])
    things = taped.evidence.program.things(layer.func)
    return Rewritten(rewritten.edits, [*rewritten.assumes, Unhooked(source.code(layer.func), things)])
