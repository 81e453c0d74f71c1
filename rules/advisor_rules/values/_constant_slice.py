"""Finds the code around a constant call that computes nothing but constants."""

from dataclasses import dataclass

import libcst as cst

from advisor.analysis.taped import Taped
from advisor.analysis.variables import changed_in, contains, readers
from advisor.engine import Declined
from advisor.model.tape import TapedCall
from advisor.patching import Source, Statement, method_name, receiver

LEAVING = (cst.Return, cst.Yield, cst.Await, cst.NamedExpr, cst.Raise, cst.Del, cst.Global, cst.Nonlocal, cst.Lambda)
OTHER_BLOCKS = (cst.With, cst.Try, cst.While, cst.FunctionDef, cst.ClassDef, cst.Import, cst.ImportFrom, cst.Match)
FILLING = ("append", "extend")


@dataclass(frozen=True)
class ConstantSlice:
    """Statements of one block, and perhaps the part of a later statement that they lead to."""

    source: Source
    statements: list[Statement]
    expression: cst.BaseExpression | None

    @property
    def parts(self) -> list[cst.CSTNode]:
        return [*self.statements, *filter(None, [self.expression])]

    @property
    def last(self) -> Statement:
        return self.source.statement(self.expression) if self.expression else self.statements[-1]

    def holds(self, node: cst.CSTNode) -> bool:
        return any(contains(self.source, part, node) for part in self.parts)

    @property
    def own_names(self) -> list[str]:
        names = (name for part in self.parts for name in self.source.find(cst.Name, part))
        return list(dict.fromkeys(name.value for name in names if self.source.is_written(name)))

    @property
    def outputs(self) -> list[str]:
        """The variables that other code reads."""
        found = []
        for statement in self.statements:
            for name in (each for each in self.own_names if each in bound_in(self.source, statement)):
                found += [name] * any(not self.holds(each) for each in readers(self.source, statement, name))
        return list(dict.fromkeys(found))


def slice_around(taped: Taped, call: TapedCall) -> ConstantSlice:
    """In the innermost function of the user's that makes the call."""
    source = taped.evidence.source(call.site)
    own_loops = {each.site.line for each in taped.evidence.plan.loops.values() if each.site and each.role != "inner"}
    statement = source.statement_at(call.site.line)
    for loop in source.loops_around(statement):
        if source.site(loop).line not in own_loops and _is_constant(taped, source, loop):
            statement = loop
    siblings = source.siblings(statement)
    constant = [each for each in siblings if _is_constant(taped, source, each) and _does_work(taped, source, each)]
    if statement in constant:
        return ConstantSlice(source, _connected(source, [statement], constant), None)
    expression = _widest(taped, source, call)
    before = [each for each in constant if siblings.index(each) < siblings.index(statement)]
    return ConstantSlice(source, _connected(source, [expression], before), expression)


def require_movable(cut: ConstantSlice) -> None:
    """All of it will run where its last part stands."""
    source, siblings = cut.source, cut.source.siblings(cut.last)
    for index, statement in enumerate(cut.statements):
        passed = [e for e in siblings[siblings.index(statement) : siblings.index(cut.last)] if e not in cut.statements]
        if clash := _changed(source, *passed) & _mentioned(source, statement):
            raise Declined(f"`{min(clash)}` changes in the middle of the constant code")
        if clash := _changed(source, statement) & _mentioned(source, *passed):
            raise Declined(f"`{min(clash)}` is read before the constant code has ended")
        bound = {name for each in cut.statements[: index + 1] for name in bound_in(source, each)}
        if lasting := _changed(source, statement) - bound:
            raise Declined(f"{source.site(statement)} changes `{min(lasting)}`, which it did not make")
    if cut.expression and cut.outputs:
        raise Declined(f"other code reads `{cut.outputs[0]}`")
    if cut.expression and source.enclosing(cut.expression, cst.BaseComp, cst.Lambda):
        raise Declined("the constant is built inside a comprehension")


def _is_constant(taped: Taped, source: Source, node: cst.CSTNode) -> bool:
    is_plain = not any(source.find(kind, node) for kind in (*LEAVING, *OTHER_BLOCKS))
    jumps = [*source.find(cst.Break, node), *source.find(cst.Continue, node)]
    is_plain = is_plain and not jumps and not any(map(source.is_written, source.find(cst.Attribute, node)))
    return is_plain and not any(call.varies for call in taped.within(source, node))


def _does_work(taped: Taped, source: Source, statement: Statement) -> bool:
    """One that only reads a size stays where it is, and its result becomes a key of the cache."""
    builds = any(source.find(kind, statement) for kind in (cst.BaseComp, cst.For, cst.List))
    calls_numpy = any((source.qualified(e.func) or "").startswith("numpy.") for e in source.find(cst.Call, statement))
    return bool(_changed(source, statement)) and (builds or calls_numpy or bool(taped.within(source, statement)))


def _widest(taped: Taped, source: Source, call: TapedCall) -> cst.BaseExpression:
    node = taped.expression(call)[1]
    if not _is_constant(taped, source, node) or source.is_written(node):
        raise Declined(f"the value at {call.site} is built from values that may change")
    for outer in source.ancestors(node):
        if isinstance(outer, cst.BaseSmallStatement | Statement) or not _is_constant(taped, source, outer):
            break
        if isinstance(outer, cst.Call | cst.BinaryOperation | cst.Subscript) and taped.made_by(source, outer):
            node = outer
    return node


def _connected(source: Source, first: list[cst.CSTNode], among: list[Statement]) -> list[Statement]:
    """The statements that feed these, or are fed by them."""
    found = list(first)
    for node in found:
        for other in (each for each in among if each not in found):
            earlier, later = sorted((node, other), key=source.span)
            if _changed(source, earlier) & _mentioned(source, later):
                found.append(other)
    return [each for each in among if each in found]


def bound_in(source: Source, node: cst.CSTNode) -> set[str]:
    """Without a comprehension's own variables."""
    names = (each for each in source.find(cst.Name, node) if source.is_written(each))
    return {each.value for each in names if not source.enclosing(each, cst.BaseComp)}


def _changed(source: Source, *nodes: cst.CSTNode) -> set[str]:
    calls = (call for node in nodes for call in source.find(cst.Call, node) if method_name(call) in FILLING)
    names = (each for node in nodes for each in source.find(cst.Name, node) if source.is_written(each))
    in_comprehensions = {each.value for each in names} - {name for node in nodes for name in bound_in(source, node)}
    changed = changed_in(source, nodes) | {source.code(receiver(call)) for call in calls}
    return {each for each in changed - in_comprehensions if "(" not in each}


def _mentioned(source: Source, *nodes: cst.CSTNode) -> set[str]:
    dotted = {source.code(each) for node in nodes for each in source.find(cst.Attribute, node)}
    return dotted | {each.value for node in nodes for each in variables_in(source, node)}


def variables_in(source: Source, node: cst.CSTNode) -> list[cst.Name]:
    """Without the names of attributes and keywords."""
    return [each for each in source.find(cst.Name, node) if source.mentions(each.value, each)]
