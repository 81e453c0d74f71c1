from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis.gradient_flow import flow_from
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, Problem, rule
from advisor.model.recording import Variable
from advisor.patching import Source, edits, method_name, receiver
from advisor_rules.autograd._carried import feeds_a_model, growing, loop_of, stopped_growing

Store = tuple[Source, cst.BaseExpression, Variable]


@rule("retained-graph", "A running total keeps every step's graph alive")
def retained_graph(evidence: Evidence) -> Iterator[Problem]:
    """`total += loss` adds more than a number: the sum keeps the graph behind each loss. Memory then grows with
    every step, by whole activations where no backward pass has freed them.

    **Fix.** `.detach()` on what is stored. It is recommended even at equal speed. Class: `exact`.

    **Assumes** that the sum or list is never backpropagated. It is left alone when code that ran or not may do so,
    also by another name or in another function.
    """
    piling = [variable for variable in growing(evidence) if _piles_up(evidence, variable)]
    stores = [(*store, variable) for variable in piling for store in _stores(evidence, variable)]
    if not stores:
        return
    source, value, worst = max(stores, key=lambda store: store[2].saved_bytes)
    yield Problem(
        site=source.site(value),
        title=f"`{worst.name}` keeps the graph of everything put into it",
        evidence=[
            f"`{each.name}` held {each.nodes[0]} graph nodes after one iteration, and up to {max(each.nodes)} later."
            for each in {id(store[2]): store[2] for store in stores}.values()
        ],
        cost=Cost(bytes=worst.saved_bytes or None),
        fix=partial(_fix, evidence, stores),
        expected_gain=0.05 if worst.saved_bytes else 0.005,
    )


def _piles_up(evidence: Evidence, variable: Variable) -> bool:
    if variable.backpropagated or variable.carried_into or feeds_a_model(evidence, variable):
        return False
    source, loop = loop_of(evidence, variable)
    starts = [source.statement(value) for other, value in _stores(evidence, variable) if other is source]
    inside = [start for start in starts if loop in source.ancestors(start)]
    flows = [flow_from(evidence, source, start, {variable.name}) for start in inside]
    helpers = [(s, s.statement(value)) for s, value in _stores(evidence, variable) if s.statement(value) not in inside]
    flows += [flow_from(evidence, other, statement) for other, statement in helpers]
    return not any(flow.backwards for flow in flows)


def _stores(evidence: Evidence, variable: Variable) -> list[tuple[Source, cst.BaseExpression]]:
    """The expressions that go into the variable, or into the object that holds it."""
    source, loop = loop_of(evidence, variable)
    holder = variable.name.rpartition(".")[0]
    found = _stored_in(source, loop, variable.name)
    if holder and not found:
        calls = (call for call in source.find(cst.Call, loop) if method_name(call))
        found = [arg.value for call in calls if source.code(receiver(call)) == holder for arg in call.args]
        found = [value for value in found if _graph_holders(evidence, source, value, variable)]
    stores = [(source, value) for value in found]
    if not stores:  # a helper function or a method stores it
        code = f"self.{variable.name.rpartition('.')[2]}" if holder else variable.name
        functions = ((s, f) for s in evidence.project.sources() for f in s.find(cst.FunctionDef))
        stores = [(s, value) for s, f in functions if holder or s is source for value in _stored_in(s, f, code)]
    return [(s, value) for s, value in stores if evidence.ran(s.file, s.lines(value))]


def _stored_in(source: Source, within: cst.CSTNode, code: str) -> list[cst.BaseExpression]:
    def is_it(target: cst.CSTNode) -> bool:
        return source.code(target).partition("[")[0] == code

    added = [each.value for each in source.find(cst.AugAssign, within) if is_it(each.target)]
    calls = source.calls_to(".append", ".extend", ".appendleft", within=within)
    appended = [call.args[0].value for call in calls if is_it(receiver(call)) and call.args]
    assigned = [
        each.value
        for each in source.find(cst.Assign, within)
        for target in each.targets
        if is_it(target.target) and (isinstance(target.target, cst.Subscript) or source.mentions(code, each.value))
    ]
    return [value for value in (*added, *appended, *assigned) if method_name(value) not in ("item", "detach")]


def _graph_holders(
    evidence: Evidence, source: Source, value: cst.CSTNode, variable: Variable
) -> list[cst.BaseExpression]:
    others = (each for each in evidence.survey.variables if each.loop == variable.loop and each.name != variable.name)
    mentions = [m for each in others if each.form == "tensor" for m in source.mentions(each.name, value)]
    cut = ("item", "detach", "data", "size", "shape")
    return [m for m in mentions if not (isinstance(p := source.parent(m), cst.Attribute) and p.attr.value in cut)]


def _fix(evidence: Evidence, stores: list[Store]) -> Fix:
    changes: list[Edit] = []
    for source, value, variable in {store[1]: store for store in stores}.values():
        holders = _graph_holders(evidence, source, value, variable)
        is_tensor = variable.form.endswith("tensor") and not isinstance(value, cst.Tuple | cst.List | cst.Dict)
        if not holders and not is_tensor:
            raise Declined(f"what {source.site(value)} stores is more than a tensor")
        for part in (
            [value]
            if is_tensor and (source.find(cst.Call, value) or not holders) and not _is_scaled(value, holders)
            else holders
        ):
            changes += edits.call_method(source, part, "detach()")
    return Fix(
        title="Detach what is stored",
        effect="exact",
        edits=changes,
        took_effect=partial(stopped_growing, [variable for _, _, variable in stores]),
        frees_memory=True,
    )


def _is_scaled(value: cst.BaseExpression, holders: list[cst.BaseExpression]) -> bool:
    """As in `loss * len(batch)`, which reads better with the loss detached."""
    return (
        isinstance(value, cst.BinaryOperation) and isinstance(value.operator, cst.Multiply) and holders == [value.left]
    )
