"""Rewrites a loop that writes Python numbers into a tensor cell by cell as one write."""

import libcst as cst

from advisor.analysis.taped import VIEWS, Taped
from advisor.analysis.variables import only_part, readers
from advisor.engine import Declined, Fix
from advisor.patching import Source, edits

TITLE = "Write each row of numbers at once"


def filling_loop(taped: Taped, source: Source, outer: cst.For) -> cst.For | None:
    """The one loop of the nest whose only work on tensors is to set a cell to a number."""
    loops = []
    for loop in source.find(cst.For, outer):
        calls = [call for call in taped.within(source, loop.body) if call.name not in VIEWS]
        sets_cells = calls and all(call.name == "__setitem__" and len(call.inputs) == 1 for call in calls)
        loops += [loop] * bool(sets_cells and len(loop.body.body) == 1 and only_part(loop.body.body[0]))
    return loops[0] if len(loops) == 1 else None


def write_rows(taped: Taped, source: Source, loop: cst.For) -> Fix:
    write, counter = only_part(loop.body.body[0]), _counter(source, loop)
    cell = write.targets[0].target if isinstance(write, cst.Assign) and len(write.targets) == 1 else None
    if not (isinstance(write, cst.Assign) and isinstance(cell, cst.Subscript)) or loop.orelse:
        raise Declined(f"the loop at {source.site(loop)} does more than set one cell")
    calls, tensor = taped.within(source, loop.body), cell.value
    while isinstance(tensor, cst.Subscript):
        tensor = tensor.value
    *leading, last = (each.slice for each in cell.slice)
    is_one_cell = all(len(call.inputs[0].shape) == len(cell.slice) for call in calls if call.name == "__setitem__")
    if source.code(last) != counter or not is_one_cell or any(isinstance(each, cst.Slice) for each in leading):
        raise Declined(f"`{counter}` does not count the cells of one row")
    if any(each.requires_grad for call in calls for each in call.inputs):
        raise Declined(f"`{source.code(tensor)}` has a gradient")
    _require_independent_cells(source, loop, [cell.value, *leading], tensor, write.value)
    row, items = source.unused_name("row_values"), edits.operand(source, loop.iter)
    index = ", ".join([*map(source.code, leading), f":len({row})"])
    code = (
        f"{row} = [{edits.operand(source, write.value)} for {source.code(loop.target)} in {items}]\n"
        f"{source.code(cell.value)}[{index}] = {source.code(cell.value)}.new_tensor({row})"
    )
    return Fix(TITLE, "exact", edits.replace_statements(source, loop, loop, code), touches_output=True)


def _counter(source: Source, loop: cst.For) -> str:
    """The variable that counts from 0."""
    is_plain = isinstance(loop.iter, cst.Call) and len(loop.iter.args) == 1 and not loop.iter.args[0].star
    function = source.qualified(loop.iter.func) if isinstance(loop.iter, cst.Call) and is_plain else None
    if function == "range":
        return source.code(loop.target)
    if function == "enumerate" and isinstance(loop.target, cst.Tuple):
        return source.code(loop.target.elements[0].value)
    raise Declined(f"the loop at {source.site(loop)} does not count from 0")


def _require_independent_cells(
    source: Source, loop: cst.For, row: list[cst.CSTNode], tensor: cst.BaseExpression, value: cst.BaseExpression
) -> None:
    own = {each.value for each in source.find(cst.Name, loop.target)}
    if any(source.find(cst.Call, each) or any(source.has_name(name, within=each) for name in own) for each in row):
        raise Declined("the row may be another in each iteration")
    if source.mentions(source.code(tensor), value) or source.find(cst.NamedExpr, value):
        raise Declined(f"a cell of `{source.code(tensor)}` may depend on those before it")
    if isinstance(source.scope(loop), cst.ClassDef):
        raise Declined("the loop is in the body of a class")
    for name in own:
        if later := readers(source, loop, name):
            raise Declined(f"`{name}` is read after the loop, at {source.site(later[0])}")
