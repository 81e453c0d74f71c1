"""Finds branches such as `if step % 500 == 0:` in the user's code, and makes them report to `Chores`."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from ...model.base import Site
from ...model.timeline import Chore

DUE_HOOK, BRANCH_HOOK = "_advisor_due", "_advisor_branch"
# As for loops, these need no name in the script's scope, and still run in a process that has no probe.
_DUE = f"__import__('sys').__dict__.get({DUE_HOOK!r}, lambda key, is_due, *_: is_due)()"
_BRANCH = f"with __import__('sys').__dict__.get({BRANCH_HOOK!r}, __import__('contextlib').nullcontext)(): pass"
_GUESSES: dict[Chore, re.Pattern[str]] = {
    "evaluation": re.compile("eval|valid|test|sampl|generat|estimate", re.IGNORECASE),
    "saving": re.compile("save|checkpoint|ckpt|dump", re.IGNORECASE),
}
_TRAINS = re.compile(r"(step|backward|zero_grad|grad|(train|update|learn|optimi[sz]e)_\w+|learn|optimi[sz]e)$")
_IS_BRIEF = re.compile(
    r"(print|len|int|float|str|round|sum|min|max|mean|range|format|join|item|items|detach|cpu|append|write|flush"
    r"|time|perf_counter|info|debug|log|add_scalars?|set_description|set_postfix|get_last_lr|display)$"
)
_COMPILED = re.compile("compile|jit")


@dataclass(frozen=True)
class Branch:
    site: Site
    kind: Chore
    names: frozenset[str]
    """The variables in its counter."""
    has_threshold: bool
    """Whether a condition such as `step > warm_up` may hold it back only for a while."""


class Branches:
    def __init__(self) -> None:
        self.periodic: dict[str, Branch] = {}
        self.breaking_loops: set[tuple[str, int]] = set()
        self.compared_lines: set[tuple[str, int]] = set()
        """Lines under a test such as `if loss < best:`."""

    def mark(self, file: str, tree: ast.AST) -> None:
        """Changes the tree in place. Lines and loops stay as they are."""
        self._visit(file, tree, in_loop=False)

    def _visit(self, file: str, node: ast.AST, in_loop: bool) -> None:
        if isinstance(node, ast.FunctionDef):
            compiled = any(_COMPILED.search(ast.unparse(each)) for each in node.decorator_list)
            if compiled or node.name in ("forward", "__getitem__"):
                return
            in_loop = False
        if isinstance(node, ast.For):
            if any(map(_leaves, node.body)):
                self.breaking_loops.add((file, node.lineno))
            _turn_skips_around(node.body)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                self._visit(file, child, in_loop or isinstance(node, ast.For | ast.While))
        if isinstance(node, ast.If) and not self._mark_periodic(file, node, in_loop) and _compares(node.test):
            self.compared_lines |= {(file, n) for n in range(node.lineno, (node.body[-1].end_lineno or 0) + 1)}

    def _mark_periodic(self, file: str, node: ast.If, in_loop: bool) -> bool:
        found = _schedule_in(node.test)
        kind = _kind_of(node.body) if found else None
        # Outside a loop the function may be one that is compiled, so only a plain case is worth the risk.
        if not found or not kind or (kind == "periodic" and not in_loop):
            return False
        test, counter, every, remainder = found
        key = f"{file}|if|{node.lineno}"
        names = frozenset(each.id for each in ast.walk(counter) if isinstance(each, ast.Name))
        self.periodic[key] = Branch(Site(file=file, line=node.lineno), kind, names, _compares(node.test))
        due, block = _parsed(_DUE, test).value, _parsed(_BRANCH, test)
        name = ast.copy_location(ast.Constant(key), test)
        due.args = [name, test, counter, every, ast.copy_location(remainder, test)]
        block.items[0].context_expr.args, block.body = [name], node.body
        node.test, node.body = _replaced(node.test, test, due), [block]
        return True


def _schedule_in(test: ast.expr) -> tuple[ast.expr, ast.expr, ast.expr, ast.expr] | None:
    """The comparison, the counter, the period and the remainder. They are evaluated twice, so none may have effects."""
    match test:
        case ast.BoolOp(values=values):
            return next(filter(None, map(_schedule_in, values)), None)
        case ast.Compare(left=ast.BinOp(op=ast.Mod()) as rest, ops=[ast.Eq()], comparators=[remainder]):
            pass
        case ast.UnaryOp(op=ast.Not(), operand=ast.BinOp(op=ast.Mod()) as rest):
            remainder = ast.Constant(0)
        case _:
            return None
    calls = (each for each in ast.walk(test) if isinstance(each, ast.Call | ast.NamedExpr | ast.Await | ast.ListComp))
    is_pure = all(
        isinstance(each, ast.Call) and ast.unparse(each.func) in ("len", "int", "max", "min") for each in calls
    )
    return (test, rest.left, rest.right, remainder) if is_pure else None


def _kind_of(body: list[ast.stmt]) -> Chore | None:
    """None for a branch that is a part of training, or only logs."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    calls = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    names = [call.rpartition(".")[2] for call in calls]
    if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in nodes):
        return None
    guess = next((kind for kind, words in _GUESSES.items() if any(map(words.search, calls))), None)
    if "backward" in names or all(map(_IS_BRIEF.match, names)):
        return None
    # An evaluation may well step a scheduler.
    return guess or (None if any(map(_TRAINS.match, names)) else "periodic")


def _turn_skips_around(body: list[ast.stmt]) -> None:
    """`if step % n: continue` makes the rest of the loop's body a periodic branch."""
    for index, statement in enumerate(body[:-1]):
        if not (isinstance(statement, ast.If) and isinstance(statement.body[0], ast.Continue)) or statement.orelse:
            continue
        match statement.test:
            case ast.BinOp(op=ast.Mod()) as rest:
                test: ast.expr = ast.UnaryOp(ast.Not(), rest)
            case ast.Compare(left=ast.BinOp(op=ast.Mod()) as rest, ops=[ast.NotEq()], comparators=remainder):
                test = ast.Compare(rest, [ast.Eq()], remainder)
            case _:
                continue
        statement.test, statement.body = ast.copy_location(test, statement.test), body[index + 1 :]
        del body[index + 1 :]
        return


def _leaves(node: ast.AST) -> bool:
    if isinstance(node, ast.For | ast.While | ast.FunctionDef | ast.expr):
        return False
    return isinstance(node, ast.Break | ast.Return) or any(map(_leaves, ast.iter_child_nodes(node)))


def _compares(test: ast.expr) -> bool:
    """By size, or by a flag such as `is_best`."""
    if isinstance(test, ast.Name):
        return bool(re.search("best|improve", test.id))
    return any(isinstance(node, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for node in ast.walk(test))


def _replaced(test: ast.expr, old: ast.expr, new: ast.expr) -> ast.expr:
    if isinstance(test, ast.BoolOp):
        test.values = [_replaced(value, old, new) for value in test.values]
    return new if test is old else test


def _parsed(text: str, like: ast.expr) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, like)
    return statement
