"""The statement after which a snapshot is taken, and the code on either side of it."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ..hooks.instrument import placed
from ..orders import ForkPoint

STOP_HOOK = "_advisor_stop"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_REST = "<rest>"

Block = list[ast.stmt]


@dataclass
class Place:
    scope: ast.Module | ast.FunctionDef
    path: list[tuple[Block, int]]
    """From the scope's body through `if` blocks, down to the statement."""

    @property
    def statement(self) -> ast.stmt:
        block, index = self.path[-1]
        return block[index]

    def take_rest(self) -> Block:
        """Removes what runs after the statement, and returns it."""
        rest: Block = []
        for block, index in reversed(self.path):
            rest += block[index + 1 :]
            del block[index + 1 :]
        return rest


def places_in(tree: ast.Module) -> Iterator[tuple[str, int, Place]]:
    """Where a scope can be cut in two, each with its scope's name and its number among equal statements there."""
    seen: dict[tuple[str, str], int] = {}
    functions = [(name, node) for name, node in outer_functions(tree) if isinstance(node, ast.FunctionDef)]
    scopes: list[tuple[str, ast.Module | ast.FunctionDef]] = [("", tree), *functions]
    for name, scope in scopes:
        for path in _paths(scope.body):
            place = Place(scope, path)
            key = name, ast.unparse(place.statement)
            seen[key] = seen.get(key, -1) + 1
            yield name, seen[key], place


def find(tree: ast.Module, point: ForkPoint) -> Place | None:
    wanted = point.scope, point.number
    candidates = (place for name, number, place in places_in(tree) if (name, number) == wanted)
    return next((place for place in candidates if ast.unparse(place.statement) == point.statement), None)


def outer_functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef]]:
    """Functions and methods that lie in no other function, by their qualified names."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, FUNCTIONS):
            yield prefix + child.name, child
        elif not isinstance(child, ast.expr):
            yield from outer_functions(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)


def stop_at(place: Place) -> None:
    """The script calls our hook there. A function hands over its variables, as the cells of a closure."""
    block, index = place.path[-1]
    hook = f"__import__('sys').{STOP_HOOK}"
    if isinstance(place.scope, ast.Module):
        place.take_rest()
        call = f"{hook}(None)"
    else:  # its rest stays, unreached, so that each name keeps its scope
        call = f"return {hook}(lambda: [{', '.join(_variables(place.scope))}])"
    block.insert(index + 1, placed(ast.parse(call).body[0], place.statement))


def compile_rest(tree: ast.Module, place: Place, path: str) -> CodeType:
    """Of a function, it is code whose free variables are those of the function."""
    scope = place.scope
    if isinstance(scope, ast.Module):
        futures = [each for each in tree.body if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
        return compile(ast.Module([*futures, *place.take_rest()], []), path, "exec", dont_inherit=True)
    names, shared = _variables(scope), [each for each in _own_nodes(scope) if isinstance(each, ast.Global)]
    rest: Any = placed(ast.parse("def rest(): pass").body[0], scope)
    rest.name, rest.body = _REST, [*shared, *(_Unannotated().visit(each) for each in place.take_rest()), *rest.body]
    if names:
        rest.body.insert(0, placed(ast.Nonlocal(names), scope))
        scope.body.append(placed(ast.parse(f"{' = '.join(names)} = None").body[0], scope))
    scope.body.append(rest)
    codes = nested_code(compile(tree, path, "exec", dont_inherit=True))
    return next(code for code in codes if code.co_name == _REST).replace(co_name=scope.name)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _paths(block: Block) -> Iterator[list[tuple[Block, int]]]:
    for index, statement in enumerate(block):
        if isinstance(statement, ast.If):
            for branch in (statement.body, statement.orelse):
                yield from ([(block, index), *inner] for inner in _paths(branch))
        yield [(block, index)]


def _variables(function: ast.FunctionDef) -> list[str]:
    module = compile(ast.Module([function], []), "", "exec", dont_inherit=True)
    code = next(each for each in nested_code(module) if each.co_name == function.name)
    return sorted(name for name in {*code.co_varnames, *code.co_cellvars} if name.isidentifier())


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield from _own_nodes(child)


class _Unannotated(ast.NodeTransformer):
    """Python allows no annotation on a `nonlocal` name, and a second `global` must not follow a use."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)

    def visit_Global(self, node: ast.Global) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef
