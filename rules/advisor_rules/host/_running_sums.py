"""Keeps a running sum on the device, and reads it only where it is used."""

import libcst as cst

from advisor.analysis import Place, readers_elsewhere
from advisor.analysis.recorded_calls import RecordedCalls, operands
from advisor.analysis.variables import contains, number, readers
from advisor.engine import Declined, Edit
from advisor.patching import Source, edits, method_name


def defer_read(calls: RecordedCalls, line: int) -> list[Edit]:
    """For a line such as `total += loss.item()`."""
    source = calls.source
    statement = source.statement_at(line)
    if isinstance(statement, cst.If | cst.While) or source.find(cst.Assert, statement):
        raise Declined(f"the value read at {source.site(statement)} steers control flow")
    sums = [each for each in source.find(cst.AugAssign, statement) if isinstance(each.operator, cst.AddAssign)]
    reads = [call for call in source.find(cst.Call, statement) if _is_read(source, call)]
    loops = source.loops_around(statement)
    if not (len(sums) == len(reads) == 1 and loops and isinstance(sums[0].target, cst.Name)):
        raise Declined(f"the value read at {source.site(statement)} is not just added to a variable")
    made, name = calls.of(reads[0]), sums[0].target.value
    if not made or made.inputs[0].shape or not _is_a_factor(source, reads[0], sums[0]):
        raise Declined(f"the read at {source.site(statement)} was not seen to give a plain term of the sum")

    if shared := readers_elsewhere(calls.program, Place(source, statement)):
        raise Declined(f"`{name}` is also read at {shared[0].site}")

    tensor, dtype = operands(source, reads[0])[0], made.inputs[0].dtype
    is_count = "float" not in dtype and source.code(reads[0].func) != "float" and sums[0].value is reads[0]
    if source.code(reads[0].func) == "int" and "float" in dtype:
        raise Declined(f"{source.site(statement)} rounds the value as it reads it")
    # A sum in half precision stops growing, and the type may differ on another machine.
    widened = "" if dtype in ("int64", "float64") else ".long()" if is_count else ".float()"
    term = edits.operand(source, tensor) + ".detach()" * ("float" in dtype) + widened
    read = "int" if all(isinstance(start, int) for start in _starts(source, sums[0], name)) and is_count else "float"
    return [
        *edits.replace(source, reads[0], term),
        *_read_where_used(source, loops[0], sums[0], name, read),
    ]


def _is_read(source: Source, call: cst.Call) -> bool:
    return method_name(call) == "item" or (source.code(call.func) in ("float", "int") and len(call.args) == 1)


def _is_a_factor(source: Source, node: cst.CSTNode, addition: cst.AugAssign) -> bool:
    parent = source.parent(node)
    scales = isinstance(parent, cst.BinaryOperation) and isinstance(parent.operator, cst.Multiply | cst.Divide)
    return parent is addition or bool(parent and scales and _is_a_factor(source, parent, addition))


def _starts(source: Source, addition: cst.AugAssign, name: str) -> list[float]:
    """The numbers that the sum is started from, which decide its Python type."""
    starts = []
    for mention in source.mentions(name, source.scope(addition)):
        parent = source.parent(mention)
        if isinstance(parent, cst.Global | cst.Nonlocal | cst.NameItem | cst.Param):
            raise Declined(f"`{name}` is shared with other code")
        assignment = source.enclosing(mention, cst.Assign)
        if assignment and source.is_written(mention) and source.scope(mention) is source.scope(addition):
            value, target = assignment.value, assignment.targets[0].target
            if isinstance(value, cst.Tuple) and isinstance(target, cst.Tuple) and parent in target.elements:
                value = value.elements[list(target.elements).index(parent)].value  # type: ignore[arg-type]
            if (start := number(source, value)) is None:
                raise Declined(f"`{name}` does not start from a plain number at {source.site(mention)}")
            starts.append(start)
    return starts


def _read_where_used(
    source: Source, loop: cst.For | cst.While, addition: cst.AugAssign, name: str, read: str
) -> list[Edit]:
    changes: list[Edit] = []
    uses = [each for each in readers(source, source.statement(addition), name) if each is not addition.target]
    for use in uses:
        if source.scope(use) is not source.scope(loop) or loop.orelse:
            raise Declined(f"`{name}` is also read at {source.site(use)}")
        if not contains(source, loop, use):
            continue
        statement, branch = source.statement(use), source.enclosing(use, cst.If)
        if isinstance(statement, cst.If | cst.While) or isinstance(source.parent(use), cst.AugAssign):
            raise Declined(f"`{name}` steers control flow or is changed at {source.site(use)}")
        if not (branch and contains(source, loop, branch)):
            raise Declined(f"`{name}` is read in every step, at {source.site(use)}")
        changes += edits.surround(source, use, f"{read}(", ")")
    if any(not contains(source, loop, use) for use in uses):
        changes += edits.insert_after(source, loop, f"{name} = {read}({name})")
    return changes
