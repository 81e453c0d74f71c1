"""Lets a caller skip the part of a function's result that it drops."""

import libcst as cst

from advisor.analysis import Unhooked
from advisor.analysis.taped import Taped
from advisor.analysis.variables import assigned_name, number, readers
from advisor.engine import Declined, Edit
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits, literal_key


def skip_for_the_caller(
    taped: Taped, call: TapedCall, source: Source, computed: cst.BaseExpression, returned: cst.BaseExpression
) -> list[Edit]:
    """`returned` is the part of a tuple or dictionary that holds the `computed` value, or that value itself."""
    function, entry = source.scope(computed), source.parent(returned)
    returns = source.find(cst.Return, function)
    elements = list(getattr(returns[0].value, "elements", ())) if len(returns) == 1 else []
    key = literal_key(entry.key) if isinstance(entry, cst.DictElement) else None
    name = returned.value if isinstance(returned, cst.Name) else key if key and key.isidentifier() else "all"
    are_plain = all(isinstance(each, cst.Element | cst.DictElement) for each in elements)
    if not (isinstance(function, cst.FunctionDef) and entry in elements and are_plain and len(call.stack) > 1):
        raise Declined(f"other code may read the result, as at {source.site(returned)}")
    caller = taped.evidence.source(call.stack[1])
    calling = caller.call_at(call.stack[1])
    if not drops(caller, calling, key or elements.index(entry), len(elements)):
        raise Declined(f"{call.stack[1]} keeps `{name}`, and other code may read it")
    program, parameters = taped.evidence.program, function.params
    functions = (each for other in program.sources for each in other.find(cst.FunctionDef))
    if [each for each in functions if any(at.node is calling for at in program.callers(each))] != [function]:
        raise Declined(f"{call.stack[1]} may call another function than `{function.name.value}`")
    if reason := Unhooked("the model", program.things(calling.func)).breach(program):
        raise Declined(reason)
    last = [*parameters.params, *parameters.kwonly_params][-1:]
    if function.decorators or parameters.star_kwarg or isinstance(parameters.star_arg, cst.Param) or not last:
        raise Declined(f"`{function.name.value}` cannot be given another keyword")
    flag = source.unused_name(f"with_{name}")
    end = max(source.span(each)[1] for each in (last[0].name, last[0].annotation, last[0].default) if each)
    is_loose = isinstance(computed, cst.IfExp | cst.Tuple | cst.Lambda)
    return [
        *edits.splice(source, end, end, f", {flag}=True"),
        *edits.surround(source, computed, "(" * is_loose, f"{')' * is_loose} if {flag} else None"),
        *edits.set_keyword(caller, calling, flag, "False"),
    ]


def drops(source: Source, whole: cst.BaseExpression, part: int | str, count: int) -> bool:
    """Whether nothing reads this position or key of a tuple or dictionary with `count` entries."""
    parent = source.parent(whole)
    if isinstance(parent, cst.Subscript) and parent.value is whole and len(parent.slice) == 1:
        index = getattr(parent.slice[0].slice, "value", None)
        if isinstance(part, str):
            return literal_key(index) not in (None, part)
        return (position := number(source, index)) is not None and position % count != part
    if not (isinstance(parent, cst.Assign) and len(parent.targets) == 1 and parent.value is whole):
        return False
    statement, target = source.statement(whole), parent.targets[0].target
    if name := assigned_name(parent):
        reads = readers(source, statement, name)
        return isinstance(whole, cst.Call) and all(drops(source, each, part, count) for each in reads)
    if isinstance(part, str) or not isinstance(target, cst.Tuple) or len(target.elements) != count:
        return False
    dropped, are_plain = target.elements[part].value, all(isinstance(each, cst.Element) for each in target.elements)
    return are_plain and isinstance(dropped, cst.Name) and not readers(source, statement, dropped.value)
