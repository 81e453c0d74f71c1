"""Reads from the code which names carry a sum, a product or an iterator from one step to the next."""

import ast
from collections.abc import Iterator

KINDS = {ast.Add: "sum", ast.Sub: "sum", ast.Mult: "product", ast.Div: "product"}


def accumulators(tree: ast.AST) -> dict[str, str]:
    """By the last part of their names. A streak, which another branch resets, is of no kind."""
    kinds = dict(found for node in ast.walk(tree) for found in _accumulated(node))
    for branch in (node for node in ast.walk(tree) if isinstance(node, ast.If) and node.orelse):
        parts = [*branch.body, *branch.orelse]
        resets = (pair for part in parts if isinstance(part, ast.Assign) for pair in _assigned(part))
        reset = {name_of(target) for target, value in resets if isinstance(value, ast.Constant)}
        kinds |= dict.fromkeys(reset & {name_of(p.target) for p in parts if isinstance(p, ast.AugAssign)}, "")
    return kinds


def fetches(tree: ast.AST) -> dict[int, str]:
    """The lines that call `next`, each with the name of its iterator."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "next")
    return {call.lineno: name for call in calls if call.args and (name := name_of(call.args[0]))}


def _accumulated(node: ast.AST) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.AugAssign) and type(node.op) in KINDS and not _is_within(node.target, node.value):
        yield name_of(node.target), KINDS[type(node.op)]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "add_":
        yield name_of(node.func.value), "sum"
    for target, value in _assigned(node) if isinstance(node, ast.Assign) else ():
        is_bounded = isinstance(value, ast.Call) and getattr(value.func, "id", "") in ("min", "max")
        for each in value.args if isinstance(value, ast.Call) and is_bounded else [value]:
            if isinstance(each, ast.BinOp) and type(each.op) in KINDS:
                sides = [each.left, each.right] if isinstance(each.op, ast.Add | ast.Mult) else [each.left]
                if sum(_is_itself(target, side) for side in sides) == 1:
                    yield name_of(target), KINDS[type(each.op)]


def _assigned(node: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    target, value = node.targets[0], node.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(target.elts, value.elts, strict=False))
    return [(target, value)]


def _is_itself(target: ast.expr, side: ast.expr) -> bool:
    if isinstance(target, ast.Subscript) and isinstance(side, ast.Call):
        return ast.unparse(side.func) == f"{ast.unparse(target.value)}.get"
    return ast.unparse(side) == ast.unparse(target)


def _is_within(target: ast.expr, value: ast.expr) -> bool:
    """As in a moving average, which does not grow."""
    return any(isinstance(part, type(target)) and ast.unparse(part) == ast.unparse(target) for part in ast.walk(value))


def name_of(target: ast.expr) -> str:
    if isinstance(target, ast.Subscript):
        key = getattr(target.slice, "value", None)
        return key if isinstance(key, str) else name_of(target.value)
    return str(getattr(target, "attr", None) or getattr(target, "id", ""))
