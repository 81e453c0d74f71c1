from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import NeverUses, Place, SetOnce, Unhooked
from advisor.analysis.taped import REPEATABLE, Taped, by_line, shape_text
from advisor.analysis.variables import assigned_name, number, only_part, readers
from advisor.engine import Declined, Edit, Evidence, Fix, NotMeasured, Problem, Site, rule
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits

FEWEST_UNUSED, LEAST_UNUSED_SHARE = 2, 0.4
"""What is still alive when a watched step ends may be read later, so it is not counted."""
READ_OUT_OF_SIGHT = NeverUses(
    ("torch.jit", "torch.nn.DataParallel", "torch.utils.cpp_extension", "threading", "concurrent.futures"),
    "may read tensors where the tape does not see it",
)


@rule("unused-work", "A result is computed and never read", needs=["tape"])
def unused_work(evidence: Evidence) -> Iterator[Problem]:
    """A result that reaches no gradient, no print and no file costs its time for nothing. Examples are logits beside
    a value head, a term whose weight is 0, and a metric that is overwritten before anything reads it.

    **Fix.** If no line reads the variable, its assignment is removed. If a function returns it and the caller drops
    it, the function gets a keyword with which that caller skips it, and every other caller still gets it.
    Class: `exact`.

    **Assumes** that the skipped layers have no hooks.

    **Refused** where the skipped code may draw random numbers or update statistics. A term whose weight is 0 is
    reported without a patch, and only if one line sets that weight.
    """
    taped = Taped(evidence)
    unused = [call for call in taped.calls if _is_unused(call)]
    groups = [(calls, cost) for calls in _groups(taped, unused) if (cost := taped.cost(calls))]
    if groups and (reason := READ_OUT_OF_SIGHT.breach(evidence.program)):
        raise NotMeasured(reason)
    for calls, cost in groups:
        dearest = max(calls, key=lambda call: call.seconds)
        zeroed = next((call.zeroed_at for call in calls if call.zeroed_at), None)
        if zeroed and not (_stays_zero(taped, zeroed)):
            continue
        made = f"`{dearest.name}` gives {shape_text(dearest.output.shape)} values" if dearest.output else "It runs"
        yield Problem(
            site=dearest.site,
            title="This term is multiplied by zero" if zeroed else "This result is computed and then dropped",
            evidence=[
                f"{made}. In {dearest.unused} of {dearest.calls} watched calls the result was freed without reaching "
                "a gradient, a lasting tensor or a Python value.",
                *([f"Its weight at {zeroed} is 0, and no other line sets it."] if zeroed else []),
            ],
            cost=cost,
            fix=None if zeroed else partial(_fix, taped, dearest),
            advice="Skip it, or compute it only where it is read. Keep it if it draws random numbers.",
        )


def _is_unused(call: TapedCall) -> bool:
    return call.unused >= max(FEWEST_UNUSED, LEAST_UNUSED_SHARE * call.calls)


def _groups(taped: Taped, unused: list[TapedCall]) -> list[list[TapedCall]]:
    """Calls that share a line or feed each other are one piece of waste."""
    groups: list[list[TapedCall]] = []
    for calls in by_line(unused):
        near = {id(each) for call in calls for each in (*taped.sources(call), *taped.takers(call))}
        joined = [group for group in groups if any(id(each) in near for each in group)]
        groups = [group for group in groups if not any(group is each for each in joined)]
        groups.append([*calls, *(call for group in joined for call in group)])
    return groups


def _stays_zero(taped: Taped, site: Site) -> bool:
    """A weight that a schedule may raise is no waste."""
    source = taped.evidence.source(site)
    operations = (each for each in source.expressions_at(site) if isinstance(each, cst.BinaryOperation))
    product = next((each for each in operations if isinstance(each.operator, cst.Multiply)), None)
    for side in (product.left, product.right) if product else ():
        is_a_setting = isinstance(side, cst.Name | cst.Attribute) and not _may_be_computed(source, side)
        if number(source, side) == 0 or (is_a_setting and SetOnce(Place(source, side)).holds(taped.evidence.program)):
            return True
    return False


def _may_be_computed(source: Source, name: cst.BaseExpression) -> bool:
    settings = source.assignments(source.code(name))
    if isinstance(name, cst.Name) and not settings:
        return True
    return any(number(source, each.value) != 0 for each in settings)


def _fix(taped: Taped, call: TapedCall) -> Fix:
    source = taped.evidence.source(call.site)
    statement = source.statement_at(call.site.line)
    assignment = only_part(statement)
    if not (isinstance(assignment, cst.Assign) and (name := assigned_name(assignment))):
        raise Declined("the result is not kept in a variable of its own")
    made = [each for each in taped.under(source.file, source.lines(statement)) if each.stack[-1] == call.stack[-1]]
    if odd := next((each for each in made if each.name not in REPEATABLE), None):
        raise Declined(f"`{odd.name}` at {odd.site} may draw random numbers or change something")
    if any(each.site.file != source.file or each.site.line not in source.lines(statement) for each in made):
        raise Declined("it calls other code of the project's, which may do more than compute the result")
    called = source.find(cst.Call, assignment.value)
    ends = {each for call in made for each in source.expressions_at(call.site)}
    if source.find(cst.NamedExpr, statement) or not ends.issuperset(called):
        raise Declined("its line also makes calls that are not torch's")
    layers = [each.func for each in called if not taped.written_as(source, each)]
    program = taped.evidence.program
    unhooked = [Unhooked(source.code(each), program.things(each)) for each in layers]
    reads = readers(source, statement, name)
    if not reads and not program.mentions(".locals", "locals", "eval") and not _is_shared(taped, source, assignment):
        return Fix(f"Remove `{name}`", "exact", edits.remove_statements(source, [statement]), assumes=[*unhooked])
    changes = _skip_for_the_caller(taped, call, source, assignment, reads)
    return Fix(f"Compute `{name}` only for callers that read it", "exact", changes, assumes=[*unhooked])


def _is_shared(taped: Taped, source: Source, assignment: cst.Assign) -> bool:
    """Whether another file or function may read the variable."""
    name, scope = assigned_name(assignment) or "", source.scope(assignment)
    others = (each for each in taped.evidence.program.sources if each is not source)
    declared = [*source.find(cst.Global, scope), *source.find(cst.Nonlocal, scope)]
    return bool(declared) or (scope is source.module and any(each.has_name(name) for each in others))


def _skip_for_the_caller(
    taped: Taped, call: TapedCall, source: Source, assignment: cst.Assign, reads: list[cst.BaseExpression]
) -> list[Edit]:
    name, function = assigned_name(assignment), source.scope(assignment)
    returns = source.find(cst.Return, function)
    returned = returns[0].value if len(returns) == 1 else None
    values = [each.value for each in returned.elements] if isinstance(returned, cst.Tuple) else []
    if not (isinstance(function, cst.FunctionDef) and len(reads) == 1 and reads[0] in values and len(call.stack) > 1):
        raise Declined(f"other code may read `{name}`" + (f", as at {source.site(reads[0])}" if reads else ""))
    caller = taped.evidence.source(call.stack[1])
    calling = caller.call_at(call.stack[1])
    if not _drops(caller, calling, values.index(reads[0]), len(values)):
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
    is_loose = isinstance(assignment.value, cst.IfExp | cst.Tuple | cst.Lambda)
    return [
        *edits.splice(source, end, end, f", {flag}=True"),
        *edits.surround(source, assignment.value, "(" * is_loose, f"{')' * is_loose} if {flag} else None"),
        *edits.set_keyword(caller, calling, flag, "False"),
    ]


def _drops(source: Source, calling: cst.Call, position: int, count: int) -> bool:
    parent = source.parent(calling)
    if isinstance(parent, cst.Subscript) and parent.value is calling and len(parent.slice) == 1:
        index = number(source, getattr(parent.slice[0].slice, "value", None))
        return index is not None and index % count != position
    target = parent.targets[0].target if isinstance(parent, cst.Assign) and len(parent.targets) == 1 else None
    if not isinstance(target, cst.Tuple) or any(not isinstance(each, cst.Element) for each in target.elements):
        return False
    dropped = target.elements[position].value
    return isinstance(dropped, cst.Name) and not readers(source, source.statement(calling), dropped.value)
