"""Turns the mask of a written-out attention into arguments of `scaled_dot_product_attention`."""

import libcst as cst

from advisor.analysis import Place, Program, SetOnce, require
from advisor.analysis.recorded_calls import called_name, operands
from advisor.analysis.variables import definition, number
from advisor.engine import Declined
from advisor.patching import Source, argument, edits, is_constant, literal_key
from advisor_rules.kernels._attention_chain import ChainLink

CREATORS = ("ones", "zeros", "full", "arange", "new_ones", "ones_like")
RESHAPERS = ("tril", "triu", "tril_", "triu_", "view", "reshape", "unsqueeze", "bool", "to", "logical_not", "eq", "abs")


def is_causal(program: Program, source: Source, link: ChainLink) -> bool:
    """It hides exactly the future, is built so that it does at every length, and stays as it was built."""
    if link.kind not in ("fill", "add") or not (link.made and (parts := _fixed_parts(source, link.arguments[0]))):
        return False
    if not _stay(program, source, parts):
        return False
    # A window looks causal for as long as sequences are short, and an offset serves a cache of earlier keys.
    slices = [s for each in parts if isinstance(each, cst.Subscript) for s in source.find(cst.Slice, each)]
    if any(each.lower or each.step for each in slices) or any(isinstance(each, cst.BinaryOperation) for each in parts):
        return False
    calls = [((called_name(source, each) or "").rstrip("_"), each) for each in parts if isinstance(each, cst.Call)]
    diagonals = [(name, _diagonal(source, call)) for name, call in calls if name in ("tril", "triu")]
    if link.kind == "add":
        fills = [operands(source, call)[-1] for name, call in calls if name == "full"]
        is_square = all(each.shape[-2:] == link.made.inputs[0].shape[-1:] * 2 for each in link.made.inputs)
        only_reshaped = all(name in ("triu", "full", "view", "unsqueeze", "to") for name, _ in calls)
        only_reshaped &= not any(isinstance(each, cst.UnaryOperation | cst.Comparison) for each in parts)
        return diagonals == [("triu", 1)] and is_square and only_reshaped and any(_hides(source, f) for f in fills)
    positions = [call for name, call in calls if name == "arange" and len(operands(source, call)) == 1]
    is_triangle = diagonals in ([("tril", 0)], [("triu", 1)], [("triu", 0)]) or (not diagonals and len(positions) == 2)
    return bool(link.made.causal_mask and is_triangle)


def _stay(program: Program, source: Source, parts: list[cst.BaseExpression]) -> bool:
    named = (each for each in parts if isinstance(each, cst.Name | cst.Attribute) and not is_constant(each, "False"))
    return all(SetOnce(Place(source, each), may_be_cropped=True).holds(program) for each in named)


def _diagonal(source: Source, call: cst.Call) -> float | None:
    named = argument(call, "diagonal")
    given = [named.value] if named else operands(source, call)[1:]
    return number(source, given[0]) if given else 0


def _hides(source: Source, value: cst.BaseExpression) -> bool:
    is_negated, size = _signed(value)
    limit = size.attr.value if isinstance(size, cst.Attribute) and called_name(source, size.value) == "finfo" else None
    is_lowest = limit == ("max" if is_negated else "min")
    return _is_minus_infinity(source, value) or is_lowest or (number(source, value) or 0) <= -1e4


def _signed(value: cst.BaseExpression) -> tuple[bool, cst.BaseExpression]:
    if isinstance(value, cst.UnaryOperation) and isinstance(value.operator, cst.Minus):
        return True, value.expression
    return False, value


def _is_minus_infinity(source: Source, value: cst.BaseExpression) -> bool:
    is_negated, size = _signed(value)
    if isinstance(size, cst.Call) and source.qualified(size.func) == "float" and len(size.args) == 1:
        return (literal_key(size.args[0].value) or "").lower() == ("inf" if is_negated else "-inf")
    return is_negated and source.qualified(size) in ("math.inf", "torch.inf", "numpy.inf", "numpy.Inf")


def check_fill(program: Program, source: Source, link: ChainLink) -> None:
    """A finite fill gives a row with nothing left equal weights, and the fused function gives it none."""
    mask, value = link.arguments
    if isinstance(value, cst.Name | cst.Attribute) and len(found := source.assignments(source.code(value))) == 1:
        require(program, [SetOnce(Place(source, value))])
        value = found[0].value or value
    if _is_minus_infinity(source, value):
        return
    if not _hides(source, value):
        raise Declined(f"the mask at {source.site(mask)} fills with `{source.code(value)}`, which may not hide a score")
    shape = next((each.shape for each in link.made.inputs if each.dtype == "bool"), None) if link.made else None
    hides_keys_only = shape is not None and shape[-2:-1] == [1]
    if not (link.made and (hides_keys_only or link.made.causal_mask or _fixed_parts(source, mask))):
        raise Declined(f"the mask at {source.site(mask)} may hide a whole row, for which the fused function differs")


def visible(source: Source, link: ChainLink) -> str:
    """The code of a mask that is true where a score counts."""
    mask = link.arguments[0]
    if link.kind != "fill":
        return source.code(mask)
    if isinstance(mask, cst.UnaryOperation) and isinstance(mask.operator, cst.BitInvert):
        return source.code(mask.expression)
    if isinstance(mask, cst.Comparison) and [type(each.operator) for each in mask.comparisons] == [cst.Equal]:
        return f"{edits.operand(source, mask.left)} != {source.code(mask.comparisons[0].comparator)}"
    return f"~{edits.operand(source, mask)}"


def _fixed_parts(source: Source, node: cst.BaseExpression, depth: int = 12) -> list[cst.BaseExpression] | None:
    """Every expression that makes the mask, if it is made from sizes alone and not from the data."""
    inner: list[cst.BaseExpression] | None = None
    if number(source, node) is not None or called_name(source, node) in CREATORS or source.code(node) == "False":
        inner = []
    elif isinstance(node, cst.Call) and called_name(source, node) in RESHAPERS:
        inner = operands(source, node)[:1]
    elif isinstance(node, cst.Comparison):
        inner = [node.left, *(each.comparator for each in node.comparisons)]
    elif isinstance(node, cst.BinaryOperation):
        inner = [node.left, node.right]
    elif isinstance(node, cst.UnaryOperation | cst.Subscript):
        inner = [node.expression if isinstance(node, cst.UnaryOperation) else node.value]
    elif isinstance(node, cst.Name | cst.Attribute):
        inner = _only_value(source, node)
    if inner is None or not depth:
        return None
    parts = [_fixed_parts(source, each, depth - 1) for each in inner]
    return None if None in parts else [node, *(each for part in parts for each in part or ())]


def _only_value(source: Source, node: cst.Name | cst.Attribute) -> list[cst.BaseExpression] | None:
    if isinstance(node, cst.Name) and (assignment := definition(source, node)):
        return [assignment.value]
    code = source.code(node)
    scope = source.scope(node) if isinstance(node, cst.Name) else source.enclosing(node, cst.ClassDef)
    values = [each.value for each in source.assignments(code, scope) if each.value]
    bindings = [
        m for m in source.mentions(code, scope) if source.is_written(m) or isinstance(source.parent(m), cst.Param)
    ]
    if len(bindings) != len(values):
        return None
    for call in source.calls_to(".register_buffer", within=scope):
        name = call.args[0].value
        if isinstance(name, cst.SimpleString) and code == f"self.{name.raw_value}":
            values.append(call.args[1].value)
    return values if len(values) == 1 else None
