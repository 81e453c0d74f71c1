"""Who reads and who writes a variable. When in doubt, a mention counts."""

import ast
from collections.abc import Iterable, Iterator

import libcst as cst

from advisor.patching.source import Source, Statement, method_name, receiver

TARGETS: tuple[type[cst.BaseExpression], ...] = (cst.Name, cst.Attribute, cst.Subscript)


def number(source: Source, node: cst.CSTNode | None) -> int | float | None:
    """The value of a numeric literal."""
    if not isinstance(node, cst.Integer | cst.Float | cst.UnaryOperation):
        return None
    try:
        value = ast.literal_eval(source.code(node))
    except (ValueError, SyntaxError):
        return None
    return value if isinstance(value, int | float) else None


def contains(source: Source, outer: cst.CSTNode, inner: cst.CSTNode) -> bool:
    return outer is inner or any(ancestor is outer for ancestor in source.ancestors(inner))


def names_in(source: Source, node: cst.CSTNode) -> set[str]:
    """Variables and dotted names."""
    tree = ast.parse(f"({source.code(node)})")
    return {ast.unparse(each) for each in ast.walk(tree) if isinstance(each, ast.Name | ast.Attribute)}


def changed_in(source: Source, nodes: Iterable[cst.CSTNode]) -> set[str]:
    """What is assigned to, also by item, or changed by an in-place tensor method."""
    changed: list[cst.BaseExpression] = []
    for node in nodes:
        changed += [each for kind in TARGETS for each in source.find(kind, node) if source.is_written(each)]
        changed += [receiver(call) for call in source.find(cst.Call, node) if (method_name(call) or "").endswith("_")]
    return {source.code(each).partition("[")[0] for each in changed}


def only_part(statement: cst.CSTNode | None) -> cst.BaseSmallStatement | None:
    is_single = isinstance(statement, cst.SimpleStatementLine) and len(statement.body) == 1
    return statement.body[0] if isinstance(statement, cst.SimpleStatementLine) and is_single else None


def assigned_name(node: cst.CSTNode | None) -> str | None:
    """The `x` of `x = ...`."""
    target = node.targets[0].target if isinstance(node, cst.Assign) and len(node.targets) == 1 else None
    return target.value if isinstance(target, cst.Name) else None


def definition(source: Source, name: cst.Name) -> cst.Assign | None:
    """The plain assignment, earlier in the same block, that is sure to have given the variable its value."""
    statement = source.statement(name)
    siblings = source.siblings(statement)
    for earlier in reversed(siblings[: siblings.index(statement)]):
        if source.has_name(name.value, within=earlier) and name.value in changed_in(source, [earlier]):
            part = only_part(earlier)
            return part if isinstance(part, cst.Assign) and assigned_name(part) == name.value else None
    return None


def readers(source: Source, statement: Statement, name: str) -> list[cst.BaseExpression]:
    """The mentions that may see the value which a variable has once the statement has run."""
    scope, end, siblings = source.scope(statement), source.span(statement)[1], source.siblings(statement)
    overwrite = next((each for each in siblings[siblings.index(statement) + 1 :] if _binds(source, each, name)), None)

    def sees_it(mention: cst.BaseExpression) -> bool:
        start, binders = source.span(mention)[0], list(_binders(source, mention, name))
        if (inner := source.enclosing(mention, cst.FunctionDef)) and inner is not scope:
            is_its_own = contains(source, inner.body, mention) and _is_local(source, inner, name)
            return not (is_its_own or any(contains(source, inner, binder) for binder in binders))
        if start >= end:
            overwritten = overwrite is not None and start >= source.span(overwrite)[1]
            return not overwritten and all(source.span(binder)[0] < end for binder in binders)
        loop = next((each for each in source.loops_around(statement) if contains(source, each, mention)), None)
        return bool(loop and not overwrite and not any(contains(source, loop, binder) for binder in binders))

    mentions = sorted(source.mentions(name, scope), key=source.span)
    return [mention for mention in mentions if _is_read(source, mention) and sees_it(mention)]


def _is_local(source: Source, function: cst.FunctionDef, name: str) -> bool:
    """An assignment anywhere in a function makes the name its own."""
    declared = source.find(cst.NameItem, function)  # by `global` or `nonlocal`
    lines = (each for each in source.find(cst.SimpleStatementLine, function.body) if source.scope(each) is function)
    is_shared = any(each.name.value == name for each in declared)
    return not is_shared and any(_binds(source, each, name) for each in lines)


def _is_read(source: Source, mention: cst.BaseExpression) -> bool:
    parent = source.parent(mention)
    is_parameter = isinstance(parent, cst.Param) and parent.name is mention
    return isinstance(parent, cst.AugAssign) or not (source.is_written(mention) or is_parameter)


def _binds(source: Source, statement: cst.CSTNode, name: str) -> bool:
    part = only_part(statement)
    return isinstance(part, cst.Assign) and any(_is_target(source, each.target, name) for each in part.targets)


def _is_target(source: Source, target: cst.CSTNode, name: str) -> bool:
    if isinstance(target, cst.Tuple | cst.List):
        return any(_is_target(source, element.value, name) for element in target.elements)
    return isinstance(target, cst.Name) and target.value == name


def _binders(source: Source, mention: cst.CSTNode, name: str) -> Iterator[cst.CSTNode]:
    """The code that gives the variable a value on every path to the mention."""
    child = mention
    for parent in source.ancestors(mention):
        if isinstance(parent, cst.IndentedBlock | cst.Module):
            before = parent.body[: next((i for i, each in enumerate(parent.body) if each is child), 0)]
            yield from (statement for statement in before if _binds(source, statement, name))
        elif isinstance(parent, cst.For) and child is parent.body and _is_target(source, parent.target, name):
            yield parent.target
        elif isinstance(parent, cst.BaseComp):
            yield from (each for each in source.find(cst.CompFor, parent) if _is_target(source, each.target, name))
        elif isinstance(parent, cst.FunctionDef | cst.Lambda):
            yield from (
                each for each in (*parent.params.params, *parent.params.kwonly_params) if each.name.value == name
            )
        child = parent
