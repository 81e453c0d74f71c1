"""Rewrites a nest of loops over `range` as one `torch.vmap`."""

from dataclasses import dataclass

import libcst as cst

from advisor.analysis import CallsTorch, Place
from advisor.analysis.taped import REPEATABLE, Taped
from advisor.analysis.variables import assigned_name, contains, only_part, readers
from advisor.engine import Declined, Fix
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits, method_name, receiver

BRANCHES = (cst.IfExp, cst.BooleanOperation, cst.Lambda, cst.BaseComp, cst.NamedExpr, cst.Yield, cst.Await)
MOST_GATHERED_VALUES = 50_000_000


@dataclass(frozen=True)
class Output:
    """A statement that hands a value out of the loop."""

    holder: cst.BaseExpression
    value: cst.BaseExpression
    template: str


def vectorize(taped: Taped, source: Source, outer: cst.For) -> Fix:
    nest = _nest(source, outer)
    indices, body = [source.code(each.target) for each in nest], list(nest[-1].body.body)
    outputs, lines, temporaries = list[Output](), list[str](), list[str]()
    for part in map(only_part, body):
        if part and (name := assigned_name(part)) and not outputs:
            lines.append(source.code(part))
            temporaries.append(name)
        else:
            outputs.append(_output(taped, source, part, indices))
    _require_independence(taped, source, nest, outputs, [*indices, *temporaries])
    calls = _torch_calls(taped, source, nest[-1], outputs)
    torch, imports = edits.reference(source, "torch")
    function, results = source.unused_name("one_iteration"), source.unused_name("results")
    ranges = [f"{torch}.arange({', '.join(source.code(arg.value) for arg in _range(each).args)})" for each in nest]
    grid = ranges[0] if len(nest) == 1 else f"{torch}.cartesian_prod({', '.join(ranges)}).unbind(1)"
    taken = [results] if len(outputs) == 1 else [f"{results}[{number}]" for number in range(len(outputs))]
    names = ", ".join(indices)
    code = [
        f"def {function}({names}):",
        *(f"    {line}" for line in lines),
        f"    return {', '.join(edits.operand(source, each.value) for each in outputs)}",
        "",
        f"{names} = {grid}",
        f"if len({indices[0]}):",
        f"    {results} = {torch}.vmap({function})({names})",
        *(f"    {each.template.replace('@', value)}" for each, value in zip(outputs, taken, strict=True)),
    ]
    changes = [*imports, *edits.replace_statements(source, outer, outer, "\n".join(code))]
    assumes = [CallsTorch(Place(source, call)) for call in calls]
    return Fix("Run the loop's iterations in one batch", "rounding", changes, touches_output=True, assumes=[*assumes])


def _range(loop: cst.For) -> cst.Call:
    return cst.ensure_type(loop.iter, cst.Call)


def _nest(source: Source, outer: cst.For) -> list[cst.For]:
    nest = [outer]
    while len(nest[-1].body.body) == 1 and isinstance(inner := nest[-1].body.body[0], cst.For):
        nest.append(inner)
    for loop in nest:
        is_a_range = isinstance(loop.iter, cst.Call) and source.code(loop.iter.func) == "range"
        if not (is_a_range and isinstance(loop.target, cst.Name)) or loop.orelse or _range(loop).args[0].star:
            raise Declined(f"the loop at {source.site(loop)} is not a plain loop over `range`")
        if len(_range(loop).args) > 1 and source.code(_range(loop).args[0].value) != "0":
            raise Declined(f"the loop at {source.site(loop)} does not start at 0")
        if any(source.has_name(source.code(each.target), within=loop.iter) for each in nest):
            raise Declined(f"the length of the loop at {source.site(loop)} depends on the loop around it")
    return nest


def _output(taped: Taped, source: Source, part: cst.CSTNode | None, indices: list[str]) -> Output:
    if (
        isinstance(part, cst.AugAssign)
        and isinstance(part.operator, cst.AddAssign)
        and isinstance(part.target, cst.Name)
    ):
        return Output(part.target, part.value, f"{part.target.value} += @.sum(0)")
    call = part.value if isinstance(part, cst.Expr) else None
    if isinstance(call, cst.Call) and method_name(call) == "append" and isinstance(receiver(call), cst.Name):
        return Output(receiver(call), call.args[0].value, f"{source.code(receiver(call))}.extend(@.unbind())")
    target = part.targets[0].target if isinstance(part, cst.Assign) and len(part.targets) == 1 else None
    if not (isinstance(part, cst.Assign) and isinstance(target, cst.Subscript) and isinstance(target.value, cst.Name)):
        raise Declined("the loop's body does more than compute values and collect them")
    cell, write = [source.code(each.slice) for each in target.slice], taped.written_as(source, target)
    if cell[: len(indices)] != indices or not set(cell) <= set(indices):
        raise Declined(f"two iterations may write the same cell at {source.site(target)}")
    if not write or len(write.inputs) != 2 or write.inputs[0].shape[len(cell) :] != write.inputs[1].shape:
        raise Declined(f"the value at {source.site(target)} does not have the shape of its cell")
    return Output(target.value, part.value, f"{source.code(target)} = @.to({target.value.value})")


def _require_independence(
    taped: Taped, source: Source, nest: list[cst.For], outputs: list[Output], own: list[str]
) -> None:
    outer, holders = nest[0], [each.holder for each in outputs]
    collected = [source.code(each.holder) for each in outputs if "extend" in each.template]
    if not outputs or len(set(collected)) < len(collected):
        raise Declined("the loop does not collect one value for each iteration")
    for holder in holders:
        if any(each not in holders for each in source.mentions(source.code(holder), outer)):
            raise Declined(f"an iteration reads `{source.code(holder)}`, which earlier ones write")
    for name in own:
        if later := [each for each in readers(source, outer, name) if not contains(source, outer, each)]:
            raise Declined(f"`{name}` is read after the loop, at {source.site(later[0])}")
        first = min(source.mentions(name, outer), key=source.span)
        if not source.is_written(first) or (
            source.mentions(name, source.statement(first)) != [first] and name in own[len(nest) :]
        ):
            raise Declined(f"an iteration takes `{name}` from the one before")
    for index in (each for name in own[: len(nest)] for each in source.mentions(name, nest[-1].body)):
        subscript = source.enclosing(index, cst.Subscript)
        if not (isinstance(source.parent(index), cst.Index) and subscript and taped.written_as(source, subscript)):
            raise Declined(f"`{source.code(index)}` at {source.site(index)} is more than an index into a tensor")
    under = taped.under(source.file, source.lines(outer))
    if any(call.name == "__setitem__" and _is_read_in(taped, call, under) for call in under):
        raise Declined("an iteration reads what an earlier one wrote")


def _is_read_in(taped: Taped, write: TapedCall, calls: list[TapedCall]) -> bool:
    return any(taker.name != "__setitem__" and any(taker is each for each in calls) for taker in taped.takers(write))


def _torch_calls(taped: Taped, source: Source, loop: cst.For, outputs: list[Output]) -> list[cst.Call]:
    if any(source.find(kind, loop.body) for kind in BRANCHES):
        raise Declined("the loop's body branches")
    calls = [each for each in source.find(cst.Call, loop.body) if method_name(each) != "append"]
    for call in calls:
        made = taped.written_as(source, call)
        if not made or made.name not in REPEATABLE:
            raise Declined(
                f"`{source.code(call.func)}` at {source.site(call)} cannot be run for all iterations at once"
            )
    under = taped.under(source.file, source.lines(loop.body))
    if any(each.dtype == "bool" for call in under if call.name == "__getitem__" for each in call.inputs[1:]):
        raise Declined("a mask gives each iteration another number of values")
    if sum(call.output.size * call.calls / max(1, call.steps) for call in under if call.output) > MOST_GATHERED_VALUES:
        raise Declined("all iterations at once would take too much memory")
    return calls
