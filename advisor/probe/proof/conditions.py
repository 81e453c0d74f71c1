"""Reads the numbers that the script's conditions compare, without changing its code or running any of it twice."""

import ast
import numbers
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from .accumulators import name_of
from .sketches import is_tensor

COMPARISONS: dict[type, str] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "==",
    ast.In: "in",
    ast.NotIn: "in",
}
ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (int, float, abs, min, max, round, range)}
CALLS = {
    "divmod": ("%", 0, 1),
    "min": (">", 0, 1),
    "max": (">", 0, 1),
    "interp": ("in", 0, 1),
    "digitize": ("in", 0, 1),
    **dict.fromkeys(("bisect", "bisect_left", "bisect_right", "searchsorted"), ("in", 1, 0)),
}
"""Functions that compare: how, and which of their arguments."""
LISTS = (list, tuple, set, frozenset, range, Mapping)
MOST_MEMBERS = 1000
MOST_READINGS = 16
"""Of one condition in one step. More come only from inner loops."""


@dataclass(eq=False)
class Condition:
    file: str
    line: int
    operator: str
    """A comparison, `in`, or `%` for a remainder or a whole quotient."""
    left: ast.expr
    right: ast.expr
    recurs: bool = False
    """Whether it depends on a remainder, and so comes round again."""
    guarded: tuple[int, ...] = ()
    """The lines of the branch that it decides on."""
    counts_stages: bool = False
    """For a quotient, each turn of which may be another stage of the job."""
    is_soft: bool = False
    """For `min` and `max`, where a schedule bends. Such a step is visited only if there is time."""
    readings: int = 0
    readings_were_numbers: bool = False

    def read(self, frame: FrameType) -> tuple[float, Any] | None:
        """Its two sides, if they are plain numbers. For `in`, the right one is the sorted members."""
        self.readings += 1
        if self.readings > MOST_READINGS:
            return None
        try:
            left, right = _number(_value(self.left, frame)), _value(self.right, frame)
            is_listed = isinstance(right, LISTS) or hasattr(right, "_content") or type(right).__name__ == "ndarray"
            if is_listed and not self.readings_were_numbers and self.operator != "%":  # as in `epoch >= milestones`
                self.operator = "in"
            if self.operator != "in":
                self.readings_were_numbers = True
                return left, _number(right)
            return (left, sorted(map(_number, right))) if is_listed and 0 < len(right) <= MOST_MEMBERS else None
        except Exception:  # it is about something else, or its line would not have come to it
            return None

    @property
    def code(self) -> str:
        return f"{ast.unparse(self.left)} {self.operator} {ast.unparse(self.right)}"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def conditions_by_line(file: str, tree: ast.AST) -> dict[int, list[Condition]]:
    found: defaultdict[int, list[Condition]] = defaultdict(list)
    guarded = {
        part: _lines_under(node) for node in ast.walk(tree) if isinstance(node, ast.If) for part in ast.walk(node.test)
    }
    for node in ast.walk(tree):
        for symbol, left, right in _sides(node):
            recurs = symbol == "%" or any(isinstance(part, ast.Mod) for part in ast.walk(left))
            forms = isinstance(getattr(node, "op", None), ast.FloorDiv), isinstance(node, ast.Call) and symbol == ">"
            found[left.lineno].append(
                Condition(file, left.lineno, symbol, left, right, recurs, guarded.get(node, ()), *forms)
            )
    return dict(found)


def _lines_under(branch: ast.If) -> tuple[int, ...]:
    statements = (part for each in branch.body for part in ast.walk(each) if isinstance(part, ast.stmt))
    return tuple(each.lineno for each in statements if isinstance(each, ast.Expr | ast.Assign | ast.AugAssign))


def _sides(node: ast.AST) -> Iterator[tuple[str, ast.expr, ast.expr]]:
    if isinstance(node, ast.Compare):
        for left, op, right in zip([node.left, *node.comparators], node.ops, node.comparators, strict=False):
            is_multiple = isinstance(getattr(left, "op", None), ast.Mod) and getattr(right, "value", None) == 0
            if type(op) in COMPARISONS and not is_multiple:
                yield COMPARISONS[type(op)], left, right
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.FloorDiv):
        yield "%", node.left, node.right
    elif isinstance(node, ast.Call) and name_of(node.func) in CALLS and len(node.args) >= 2:
        symbol, first, second = CALLS[name_of(node.func)]
        yield symbol, node.args[first], node.args[second]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "pop"):
        yield from (("in", key, node.func.value) for key in node.args[:1] if not isinstance(key, ast.Constant))
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name) and isinstance(node.ctx, ast.Load):
        yield "in", node.slice, ast.Call(ast.Name("keys"), [node.value], [])
    elif isinstance(node, ast.Match):
        cases = [
            part.value for case in node.cases for part in ast.walk(case.pattern) if isinstance(part, ast.MatchValue)
        ]
        yield "in", node.subject, ast.Tuple(cases)
    elif isinstance(node, ast.If | ast.IfExp | ast.While):
        test = node.test.operand if isinstance(node.test, ast.UnaryOp) else node.test
        if isinstance(test, ast.Name | ast.Attribute):  # a countdown
            yield "==", test, ast.Constant(0)


def _value(node: ast.expr, frame: FrameType) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            variables = frame.f_locals
            return variables[name] if name in variables else frame.f_globals[name]
        case ast.Attribute(owner, name):
            return getattr(_value(owner, frame), name)
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return [_value(item, frame) for item in items]
        case ast.Dict(keys):
            return [_value(key, frame) for key in keys if key]
        case ast.BinOp(left, op, right):
            return ARITHMETIC[type(op)](_number(_value(left, frame)), _number(_value(right, frame)))
        case ast.UnaryOp(op, operand):
            return ARITHMETIC[type(op)](_number(_value(operand, frame)))
        case ast.Call(ast.Name("len"), [argument]):
            return len(_value(argument, frame))
        case ast.Call(ast.Name("keys"), [argument]):
            table = _value(argument, frame)  # one that is looked up by the epoch, and not a cache
            return table if isinstance(table, dict) and len(table) < MOST_READINGS else None
        case ast.Call(ast.Name(name), arguments):
            return FUNCTIONS[name](*(_number(_value(each, frame)) for each in arguments))
        case ast.Subscript(owner, index):
            holder, key = _value(owner, frame), _value(index, frame)
            if isinstance(holder, list | tuple) or (isinstance(holder, Mapping) and key in holder):
                return holder[key]
    raise TypeError


def _number(value: Any) -> Any:
    if is_tensor(value):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError
    return int(value) if isinstance(value, numbers.Integral) else float(value)
