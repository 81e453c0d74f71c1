"""Large tensors that are collected only to be reduced, or joined again and again."""

from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import CallsTorch, NotChangedInPlace, Place
from advisor.analysis.recorded_calls import operands
from advisor.analysis.taped import Taped, shape_text
from advisor.analysis.variables import assigned_name, number, only_part, readers
from advisor.engine import Declined
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits, method_name, receiver
from advisor_rules.values._dear import LARGE, MANY_TIMES, Dear, Inlining, Rewritten, axis_of, is_made_by

LONG_RUN, WORTH_FREEING_VALUES = 8, 16_000_000
BY_ROW = ("argmax", "argmin", "amax", "amin", "sum", "mean", "logsumexp")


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
    axis, joined = axis_of(source, node, reduction, rank), inlining.value(operands(source, node)[0])
    if not (isinstance(joined, cst.Call) and is_made_by(taped, source, joined, joining)) or axis % rank == 0:
        raise Declined(f"{reduction.site} does not reduce the rows of the joined outputs")
    held, others = joined.args[0].value, [number(source, each.value) for each in joined.args[1:]]
    if not isinstance(held, cst.Name) or others not in ([], [0]):
        raise Declined(f"{joining.site} does not join a list along its first axis")
    appends = _appends(taped, source, held)
    rewritten = inlining.replace(source.code(joined), [joined])
    for call in appends:
        rewritten.edits += edits.call_method(source, call.args[0].value, f"{reduction.name}(dim={axis})")
    assumes = [*rewritten.assumes, CallsTorch(Place(source, joined))]
    return Rewritten(rewritten.edits, assumes, frees_memory=joining.output.size > WORTH_FREEING_VALUES)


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
                partial(_join_once, taped, call),
            )


def _join_once(taped: Taped, call: TapedCall) -> Rewritten:
    source, node = taped.expression(call)
    statement, loops = source.statement(node), source.loops_around(node)
    assignment, given = only_part(statement), getattr(node, "args", ())
    parts = [each.value for each in getattr(given[0].value, "elements", ())] if given else []
    name = assigned_name(assignment)
    if not (name and isinstance(node, cst.Call) and getattr(assignment, "value", None) is node and loops):
        raise Declined(f"{call.site} does not assign what it joins to a variable")
    if len(parts) != 2 or source.code(parts[0]) != name or len(source.mentions(name, loops[0])) != 2:
        raise Declined(f"the loop does more with `{name}` than join one part to its end")
    is_left_early = any(source.find(kind, loops[0]) for kind in (cst.Return, cst.Yield))
    is_shared = any(source.scope(each) is not source.scope(node) for each in readers(source, statement, name))
    if loops[0].orelse or is_left_early or is_shared or source.enclosing(node, cst.Try):
        raise Declined(f"`{name}` may be read before the loop has ended")
    if any(number(source, each.value) is None for each in given[1:]):
        raise Declined(f"the axis at {call.site} is not fixed")
    held, rest = source.unused_name(f"{name}_parts"), "".join(f", {source.code(e).rstrip(', ')}" for e in given[1:])
    changes = [
        *edits.insert_before(source, loops[0], f"{held} = [{name}]"),
        *edits.replace_statements(source, statement, statement, f"{held}.append({source.code(parts[1])})"),
        *edits.insert_after(source, loops[0], f"{name} = {source.code(node.func)}({held}{rest})"),
    ]
    return Rewritten(changes, [NotChangedInPlace(Place(source, parts[1]))])
