"""Compiles the user's code so that its loops report to us. Lines and names stay as they are.

A loop is known by its file, function and last variable, which a patch leaves alone, and not by its line.
"""

import ast
import re
from collections import Counter
from collections.abc import Callable, Container
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from ...model.base import Site
from ...notebook import cells
from ..process import notebook_kernel
from .imports import wrap
from .sites import Sites

HOOK = "_advisor_loop"
# Needs no name in the script's scope, and still runs when a function is pickled into another process.
_CALL = f"__import__('sys').__dict__.get({HOOK!r}, lambda iterable, key: iterable)(None, None)"
_FOR_EVER = "__import__('itertools').repeat(())"
_CONSUMERS = {"sum", "list", "tuple", "max", "min"}
_COMPILES = re.compile("compile|jit")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Compiler:
    def __init__(self, sites: Sites, only: Container[str] | None) -> None:
        self.sites, self.only = sites, only
        self.loops: dict[str, Site] = {}
        self.variables: dict[str, list[str]] = {}
        """Those that each `for` statement sets."""
        self.counts: dict[str, str] = {}
        """For a `while` loop with a counter: an expression for the iterations that remain."""
        self.readers: list[Callable[[str, ast.AST], None]] = []
        """Each is shown every file of the user's, before it is changed."""

    def install(self) -> None:
        @wrap(SourceFileLoader, "get_code")
        def _(get_code: Any, loader: SourceFileLoader, name: str) -> Any:
            return self.compile(loader.path) if self.sites.user_file(loader.path) else get_code(loader, name)

    def compile(self, path: str) -> CodeType:
        tree = self.parse(path)
        for read in self.readers:
            read(self.sites.user_file(path) or path, tree)
        self.mark_loops(path, tree)
        return compile(tree, path, "exec", dont_inherit=True)

    def parse(self, path: str) -> ast.Module:
        with open(path, "rb") as file:
            source = file.read()
        return notebook_kernel.parse(source, path) if path.endswith(cells.SUFFIX) else ast.parse(source, path)

    def mark_loops(self, path: str, tree: ast.Module) -> None:
        _LoopMarker(self, self.sites.user_file(path) or path).visit(tree)


def is_compiled(definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    return any(_COMPILES.search(ast.unparse(decorator)) for decorator in definition.decorator_list)


class _LoopMarker(ast.NodeTransformer):
    def __init__(self, compiler: Compiler, file: str) -> None:
        self.compiler, self.file = compiler, file
        self.scope: list[str] = []
        self.seen: Counter[str] = Counter()

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> ast.AST:
        if node.name in ("forward", "__getitem__") or is_compiled(node):
            return node  # never the loop over steps, and torch.compile must see it unchanged
        self.scope.append(node.name)
        self.generic_visit(node)
        self.scope.pop()
        return node

    visit_ClassDef = visit_FunctionDef

    def visit_For(self, node: ast.For) -> ast.AST:
        key = self._key(node, _last_name(node.target))
        self.generic_visit(node)
        if key:
            self.compiler.variables[key] = [each.id for each in ast.walk(node.target) if isinstance(each, ast.Name)]
            node.iter = _watched(node.iter, key)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        key = self._key(node, "while")
        if key and (remaining := _remaining(node)):
            self.compiler.counts[key] = remaining
        self.generic_visit(node)
        if not key or node.orelse:
            return node
        loop = placed(ast.parse(f"for () in {_FOR_EVER}:\n if not None: break").body[0], node.test)
        loop.body[0].test.operand = node.test
        loop.iter = _watched(loop.iter, key)
        loop.body += node.body
        return ast.copy_location(loop, node)  # type: ignore[no-any-return]

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        first = node.generators[0]
        key = self._key(node, f"[{ast.unparse(first.target)}]")
        self.generic_visit(node)
        if key and not first.is_async:
            first.iter = _watched(first.iter, key)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        consumes = isinstance(node.func, ast.Name) and node.func.id in _CONSUMERS
        if consumes and len(node.args) == 1 and isinstance(node.args[0], ast.GeneratorExp):
            self.visit_ListComp(node.args[0])
            return node
        return self.generic_visit(node)

    def _key(self, node: ast.stmt | ast.expr, target: str) -> str | None:
        if _suspends(node):
            return None  # its passes would interleave with the caller's
        name = f"{self.file}|{'.'.join(self.scope)}|{target}"
        self.seen[name] += 1
        key = f"{name}|{self.seen[name]}"
        self.compiler.loops[key] = Site(file=self.file, line=node.lineno)
        return key if self.compiler.only is None or key in self.compiler.only else None


def _last_name(target: ast.expr) -> str:
    """A patch may turn `for images, labels` into `for features, labels`."""
    return _last_name(target.elts[-1]) if isinstance(target, ast.Tuple) and target.elts else ast.unparse(target)


def _remaining(loop: ast.While) -> str | None:
    """From `while step < last` or `if step >= last: break`, where the loop's own body has `step += 1`."""
    steps = (each for each in loop.body if isinstance(each, ast.AugAssign) and isinstance(each.op, ast.Add))
    counters = {ast.unparse(each.target) for each in steps if ast.unparse(each.value) == "1"}
    exits = [each.test for each in loop.body if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Break)]
    for test in (node for condition in (loop.test, *exits) for node in ast.walk(condition)):
        has_effects = any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(test))
        if isinstance(test, ast.Compare) and ast.unparse(test.left) in counters and not has_effects:
            inclusive = isinstance(test.ops[0], ast.LtE | ast.Gt)
            return f"({ast.unparse(test.comparators[0])}) - {ast.unparse(test.left)} + {inclusive:d}"
    return None


def _suspends(node: ast.AST) -> bool:
    children = (child for child in ast.iter_child_nodes(node) if not isinstance(child, _SCOPES))
    return isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) or any(map(_suspends, children))


def _watched(iterable: ast.expr, key: str) -> ast.expr:
    call: ast.Call = placed(ast.parse(_CALL, mode="eval").body, iterable)
    call.args = [iterable, ast.copy_location(ast.Constant(key), iterable)]
    return call


def placed(tree: ast.AST, like: ast.AST) -> Any:
    for node in ast.walk(tree):
        ast.copy_location(node, like)
        if isinstance(node, ast.expr | ast.stmt):  # an empty span: no call of the user's ends here
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    return tree
