"""Rewrites a nest of loops, or a comprehension, as one `torch.vmap`."""

from dataclasses import dataclass

import libcst as cst

from advisor.analysis.taped import Taped
from advisor.analysis.variables import assigned_name, contains, number, only_part, readers
from advisor.engine import Declined, Edit, Fix
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits, method_name, receiver
from advisor_rules.values._iterations import Iterations, about_the_calls

TITLE = "Run the loop's iterations in one batch"


@dataclass(frozen=True)
class Output:
    """A statement that hands values out of the loop."""

    holders: list[cst.BaseExpression]
    """The mentions of the variable that collects them."""
    values: list[cst.BaseExpression]
    template: str
    """With `@` for each value of all iterations."""


def vectorize(taped: Taped, source: Source, loop: cst.For | cst.BaseSimpleComp) -> Fix:
    torch, imports = edits.reference(source, "torch")
    bodies: list[cst.CSTNode]
    if isinstance(loop, cst.For):
        changes, bodies = _statements(taped, source, loop, torch)
    else:
        changes, bodies = _comprehension(taped, source, loop, torch), [loop.elt]
    assumes = about_the_calls(taped, source, bodies)
    return Fix(TITLE, "rounding", [*imports, *changes], touches_output=True, assumes=assumes)


def _comprehension(taped: Taped, source: Source, node: cst.BaseSimpleComp, torch: str) -> list[Edit]:
    clause, outer = node.for_in, source.enclosing(node, cst.Call)
    if clause.ifs or clause.inner_for_in or isinstance(source.scope(node), cst.ClassDef):
        raise Declined("the comprehension filters, or has more than one `for`")
    iterations = Iterations(taped, source, [clause], node.elt, torch)
    if len(iterations.tensors) > 1:
        raise Declined("the sequences of the comprehension may differ in length")
    function = f"lambda {', '.join(iterations.names)}: {source.code(node.elt)}"
    mapped = f"{torch}.vmap({function})({', '.join(iterations.wholes)})"
    if outer and [each.value for each in outer.args] == [node] and source.qualified(outer.func) == "torch.stack":
        return edits.replace(source, outer, mapped)
    if not isinstance(node, cst.ListComp) and not (outer and source.code(outer.func) == "sum"):
        raise Declined("the generator may be read later, or in part")
    return edits.replace(source, node, f"list({mapped}.unbind())")


def _statements(taped: Taped, source: Source, outer: cst.For, torch: str) -> tuple[list[Edit], list[cst.CSTNode]]:
    nest = [outer]
    while len(nest[-1].body.body) == 1 and isinstance(inner := nest[-1].body.body[0], cst.For):
        nest.append(inner)
    if any(each.orelse for each in nest):
        raise Declined("the loop has an `else`")
    iterations = Iterations(taped, source, list(nest), nest[-1].body, torch)
    outputs, steps, temporaries = list[Output](), list[cst.CSTNode](), list[str]()
    for part in map(only_part, nest[-1].body.body):
        if output := _output(taped, source, part, iterations):
            outputs.append(output)
        elif part and (name := assigned_name(part)) and not outputs:
            steps.append(part)
            temporaries.append(name)
        else:
            raise Declined("the loop's body does more than compute values and collect them")
    _require_independence(taped, source, outer, outputs, iterations.names, temporaries)
    values = [value for each in outputs for value in each.values]
    function, results = source.unused_name("one_iteration"), source.unused_name("results")
    taken = iter([results] if len(values) == 1 else [f"{results}[{index}]" for index in range(len(values))])
    names = given = ", ".join(iterations.names)
    code = [
        f"def {function}({names}):",
        *(f"    {source.code(each)}" for each in steps),
        f"    return {', '.join(edits.operand(source, each) for each in values)}",
        "",
        f"{names} = {', '.join(iterations.wholes)}",
    ]
    if len(iterations.tensors) > 1:  # `zip` ends with the shortest
        count = source.unused_name("count")
        given = ", ".join(f"{each}[:{count}]" for each in iterations.names)
        code.append(f"if {count} := min({', '.join(f'len({each})' for each in iterations.names)}):")
    else:
        code.append(f"if len({iterations.names[0]}):")
    code.append(f"    {results} = {torch}.vmap({function})({given})")
    for each in outputs:
        first, *rest = each.template.split("@")
        code.append(f"    {first}{''.join(next(taken) + text for text in rest)}")
    return edits.replace_statements(source, outer, outer, "\n".join(code)), [*steps, *values]


def _output(taped: Taped, source: Source, part: cst.CSTNode | None, iterations: Iterations) -> Output | None:
    call = part.value if isinstance(part, cst.Expr) else None
    if isinstance(call, cst.Call) and method_name(call) == "append" and isinstance(receiver(call), cst.Name):
        return Output([receiver(call)], [call.args[0].value], f"{source.code(receiver(call))}.extend(@.unbind())")
    if isinstance(part, cst.AugAssign) and isinstance(part.operator, cst.AddAssign | cst.SubtractAssign):
        if isinstance(part.target, cst.Subscript) and isinstance(part.operator, cst.AddAssign):
            return _added_to_a_cell(taped, source, part.target, part.value)
        if isinstance(part.target, cst.Name):
            sign = source.code(part.operator).strip()
            return Output([part.target], [part.value], f"{part.target.value} {sign} @.sum(0)")
    if not (isinstance(part, cst.Assign) and len(part.targets) == 1):
        return None
    target, value = part.targets[0].target, part.value
    if isinstance(target, cst.Subscript):
        return _cell(taped, source, target, value, iterations)
    is_a_sum = isinstance(value, cst.BinaryOperation) and isinstance(value.operator, cst.Add | cst.Subtract)
    if is_a_sum and isinstance(value, cst.BinaryOperation) and source.code(value.left) == assigned_name(part):
        name, sign = source.code(target), source.code(value.operator).strip()
        return Output([target, value.left], [value.right], f"{name} = {name} {sign} @.sum(0)")
    return _joined(source, target, value)


def _joined(source: Source, target: cst.BaseExpression, call: cst.BaseExpression) -> Output | None:
    """`rows = torch.cat([rows, more])`"""
    if not (isinstance(call, cst.Call) and source.qualified(call.func) == "torch.cat" and call.args):
        return None
    parts, name = [each.value for each in getattr(call.args[0].value, "elements", ())], source.code(target)
    if len(parts) != 2 or source.code(parts[0]) != name:
        return None
    rest = "".join(f", {source.code(each).rstrip(', ')}" for each in call.args[1:])
    return Output([target, parts[0]], [parts[1]], f"{name} = {source.code(call.func)}([{name}, *@.unbind()]{rest})")


def _cell(
    taped: Taped, source: Source, target: cst.Subscript, value: cst.BaseExpression, iterations: Iterations
) -> Output:
    cell, write = [source.code(each.slice) for each in target.slice], taped.written_as(source, target)
    while cell[-1] == ":" and len(cell) > 1:
        cell.pop()
    indices = iterations.indices
    is_its_own = indices and cell[: len(indices)] == indices and set(cell) <= set(indices)
    if not (isinstance(target.value, cst.Name) and is_its_own):
        raise Declined(f"two iterations may write the same cell at {source.site(target)}")
    if not write or len(write.inputs) != 2 or write.inputs[0].shape[len(cell) :] != write.inputs[1].shape:
        raise Declined(f"the value at {source.site(target)} does not have the shape of its cell")
    if len(iterations.tensors) > 1:
        raise Declined("the loop's sequences may differ in length")
    return Output([target.value], [value], f"{source.code(target)} = @.to({target.value.value})")


def _added_to_a_cell(taped: Taped, source: Source, target: cst.Subscript, value: cst.BaseExpression) -> Output:
    """As in a confusion matrix, where many iterations count in the same cell."""
    indices = [each.slice.value for each in target.slice if isinstance(each.slice, cst.Index)]
    read = next((each for each in taped.made_by(source, target) if each.name == "__getitem__"), None)
    holder = source.code(target.value)
    are_single = read and all(not each.shape and "int" in each.dtype for each in read.inputs[1:])
    if not (read and are_single and len(indices) == len(target.slice) == len(read.inputs[0].shape)):
        raise Declined(f"{source.site(target)} does not add to a single cell of a tensor")
    if any(number(source, each) is not None for each in indices):
        raise Declined(f"{source.site(target)} has a fixed index")
    is_a_number = number(source, value) is not None
    added = f"{holder}.new_tensor({source.code(value)})" if is_a_number else f"@.to({holder})"
    cell = "".join(f"@.to({holder}.device), " for _ in indices).rstrip(", " if indices[1:] else " ")
    template = f"{holder}.index_put_(({cell}), {added}, accumulate=True)"
    return Output([target.value], [*indices, *[value] * (not is_a_number)], template)


def _require_independence(
    taped: Taped, source: Source, outer: cst.For, outputs: list[Output], variables: list[str], temporaries: list[str]
) -> None:
    names = [source.code(each.holders[0]) for each in outputs]
    in_order = [source.code(each.holders[0]) for each in outputs if ".unbind()" in each.template]
    if not outputs or any(names.count(name) > 1 for name in in_order):
        raise Declined("the loop does not collect one value for each iteration")
    holders = [holder for each in outputs for holder in each.holders]
    for name in names:
        if any(each not in holders for each in source.mentions(name, outer)):
            raise Declined(f"an iteration reads `{name}`, which earlier ones write")
    for name in (*variables, *temporaries):
        if later := [each for each in readers(source, outer, name) if not contains(source, outer, each)]:
            raise Declined(f"`{name}` is read after the loop, at {source.site(later[0])}")
        first = min(source.mentions(name, outer), key=source.span)
        is_read_at_once = name not in variables and source.mentions(name, source.statement(first)) != [first]
        if not source.is_written(first) or is_read_at_once:
            raise Declined(f"an iteration takes `{name}` from the one before")
    under = taped.under(source.file, source.lines(outer))
    is_counting = any("index_put_" in each.template for each in outputs) and len(outputs) == 1
    if not is_counting and any(call.name == "__setitem__" and _is_read_in(taped, call, under) for call in under):
        raise Declined("an iteration reads what an earlier one wrote")


def _is_read_in(taped: Taped, write: TapedCall, calls: list[TapedCall]) -> bool:
    return any(taker.name != "__setitem__" and any(taker is each for each in calls) for taker in taped.takers(write))
