"""Whether a patched file would have gone through the same set-up, so that a fork may take it over."""

import ast
from collections.abc import Container

from ..orders import ForkPoint
from .point import find, outer_functions

Definition = ast.FunctionDef | ast.ClassDef


def has_same_setup(old: bytes, new: bytes, called: Container[str], point: ForkPoint | None) -> bool:
    """It may differ after the point, in functions that were not `called`, and in the names that it imports or defines.

    A name that comes or goes must be one that the other version never mentions.
    """
    before, after = ast.parse(old), ast.parse(new)
    old_names, new_names = _mentioned(before), _mentioned(after)
    for tree in (before, after) if point else ():
        if not (point and (place := find(tree, point))):
            return False
        place.take_rest()
    had, has = imported(before), imported(after)
    if any(has.get(name) != origin and (name in has or name in new_names) for name, origin in had.items()):
        return False
    if (has.keys() - had.keys()) & old_names:
        return False
    added = new_definitions(ast.parse(old), after)
    after.body = [each for each in after.body if each not in added]
    return _outline(before, called) == _outline(after, called)


def imports_in(tree: ast.Module) -> list[ast.Import | ast.ImportFrom]:
    """Those at the top level that name what they bind."""
    imports = (each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom))
    return [each for each in imports if each.names[0].name != "*" and getattr(each, "module", "") != "__future__"]


def imported(tree: ast.Module) -> dict[str, str]:
    """What each imported name stands for."""
    origins = {}
    for statement in imports_in(tree):
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                origins[alias.asname or alias.name] = f"{'.' * statement.level}{statement.module}:{alias.name}"
            else:
                package = alias.name.partition(".")[0]
                origins[alias.asname or package] = alias.name if alias.asname else package
    return origins


def new_definitions(before: ast.Module, after: ast.Module) -> list[Definition]:
    """Functions and classes that do nothing by being defined."""
    known = _mentioned(before)
    return [each for each in after.body if isinstance(each, Definition) and each.name not in known and _is_inert(each)]


def _is_inert(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef):
        return not node.decorator_list and _is_inert(node.args)
    if isinstance(node, ast.ClassDef):
        members = (each for each in node.body if not isinstance(each, ast.FunctionDef))
        if node.decorator_list or any(not isinstance(each, ast.Expr | ast.Pass) for each in members):
            return False
    return not isinstance(node, ast.Call | ast.NamedExpr) and all(map(_is_inert, ast.iter_child_nodes(node)))


def _mentioned(tree: ast.Module) -> set[str]:
    nodes = list(ast.walk(tree))
    names = {each.id for each in nodes if isinstance(each, ast.Name)}
    return names | {each.name for each in nodes if isinstance(each, Definition)}


def _outline(tree: ast.Module, called: Container[str]) -> str:
    skipped = imports_in(tree)
    tree.body = [each for each in tree.body if each not in skipped]
    for name, function in outer_functions(tree):
        if name not in called:  # with `super()` a method has a closure, which cannot be added later
            uses_super = any(isinstance(each, ast.Name) and each.id == "super" for each in ast.walk(function))
            function.body = [ast.Expr(ast.Constant(uses_super))]
    return ast.dump(tree)
