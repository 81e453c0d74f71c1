"""Keeps a running sum on the device, and reads it only where it is used."""

import libcst as cst

from advisor.analysis import Place, readers_elsewhere
from advisor.analysis.recorded_calls import RecordedCalls
from advisor.analysis.variables import contains, number, readers
from advisor.engine import Declined, Edit
from advisor.patching import Source, edits
from advisor_rules.host._reads import left_on_device, reads_in, scaled_in


def defer_read(calls: RecordedCalls, line: int) -> list[Edit]:
    """For a line such as `total += loss.item()`."""
    source = calls.source
    statement = source.statement_at(line)
    if isinstance(statement, cst.If | cst.While) or source.find(cst.Assert, statement):
        raise Declined(f"the value read at {source.site(statement)} steers control flow")
    sums = [each for each in source.find(cst.AugAssign, statement) if isinstance(each.operator, cst.AddAssign)]
    reads = reads_in(source, statement)
    loops = source.loops_around(statement)
    if not (len(sums) == len(reads) == 1 and loops and isinstance(sums[0].target, cst.Name)):
        raise Declined(f"the value read at {source.site(statement)} is not just added to a variable")
    name = sums[0].target.value
    if source.parent(scaled_in(source, reads[0])) is not sums[0]:
        raise Declined(f"the read at {source.site(statement)} does not give a plain term of the sum")
    if shared := readers_elsewhere(calls.program, Place(source, statement)):
        raise Declined(f"`{name}` is also read at {shared[0].site}")
    term, is_count = left_on_device(calls, reads[0])
    read = "int" if all(isinstance(start, int) for start in _starts(source, sums[0], name)) and is_count else "float"
    return [*edits.replace(source, reads[0], term), *_read_where_used(source, loops[0], sums[0], name, read)]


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


def _follows_an_exception(source: Source, loop: cst.CSTNode, use: cst.CSTNode) -> bool:
    attempts = (each for each in source.ancestors(loop) if isinstance(each, cst.Try))
    return any(contains(source, each.body, loop) and not contains(source, each.body, use) for each in attempts)


def _read_where_used(
    source: Source, loop: cst.For | cst.While, addition: cst.AugAssign, name: str, read: str
) -> list[Edit]:
    changes: list[Edit] = []
    uses = [each for each in readers(source, source.statement(addition), name) if each is not addition.target]
    for use in uses:
        if source.scope(use) is not source.scope(loop) or loop.orelse:
            raise Declined(f"`{name}` is also read at {source.site(use)}")
        if not contains(source, loop, use):
            if _follows_an_exception(source, loop, use):
                raise Declined(f"{source.site(use)} may read `{name}` before its loop has ended")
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
