"""Evaluates tensor code with NumPy, so that a formula is known by its values and not by its spelling."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import libcst as cst
import numpy as np

from advisor.analysis import index_key
from advisor.analysis.recorded_calls import called_name, operands
from advisor.analysis.variables import contains, definition, number
from advisor.patching import Source, argument

OPERATORS: dict[type, Callable[..., Any]] = {
    cst.Add: operator.add,
    cst.Subtract: operator.sub,
    cst.Multiply: operator.mul,
    cst.Divide: operator.truediv,
    cst.Power: operator.pow,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "square": lambda x: x * x,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: 1 / x,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "unsqueeze": lambda x, axis: np.expand_dims(x, int(axis)),
}
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "amax": np.max,
    "max": np.max,
    "var": np.var,
    "std": np.std,
    "logsumexp": lambda x, **options: np.log(np.exp(x).sum(**options)),
}
CONSTANTS = {"math.pi": math.pi, "numpy.pi": math.pi, "torch.pi": math.pi, "math.e": math.e}

Key = tuple[str, cst.Assign | None]
"""A value: its code and, for a variable, the assignment that set it."""


class NotAFormula(Exception):
    pass


def softmax(x: Any, axis: int) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@dataclass
class Formula:
    """One expression, with the local variables that it is built from."""

    source: Source
    root: cst.BaseExpression
    inlined: dict[cst.Assign, set[cst.CSTNode]] = field(default_factory=dict)
    """From the last evaluation: the assignments that were followed, with the mentions that led to each."""
    constants: list[cst.BaseExpression] = field(default_factory=list)
    """From the last evaluation: the globals and attributes whose values were taken from their definitions."""
    _keys: dict[cst.CSTNode, Key] = field(default_factory=dict)

    def key(self, node: cst.BaseExpression) -> Key:
        if node not in self._keys:
            self._keys[node] = (
                self.source.code(node),
                definition(self.source, node) if isinstance(node, cst.Name) else None,
            )
        return self._keys[node]

    def parts(
        self, node: cst.BaseExpression, stop: Key | None = None, depth: int = 4
    ) -> Iterator[tuple[cst.BaseExpression, bool]]:
        """Every value that goes in, and whether it cannot be taken apart further."""
        assignment = self.key(node)[1]
        inner = (
            [assignment.value]
            if assignment and depth and self._inputs(assignment.value) is not None
            else self._inputs(node)
        )
        if self.key(node) == stop:
            return
        yield node, inner is None
        for each in inner or ():
            yield from self.parts(each, stop, depth - bool(assignment))

    def value(self, given: dict[Key, Any]) -> Any:
        self.inlined, self.constants = {}, []
        try:
            with np.errstate(all="ignore"):
                return self._value(self.root, given)
        except (ValueError, TypeError, ArithmeticError, IndexError) as error:
            raise NotAFormula from error

    def _inputs(self, node: cst.BaseExpression) -> list[cst.BaseExpression] | None:
        source = self.source
        if number(source, node) is not None or source.qualified(node) in CONSTANTS:
            return []
        if isinstance(node, cst.BinaryOperation) and type(node.operator) in OPERATORS:
            return [node.left, node.right]
        if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
            return [node.expression]
        if isinstance(node, cst.Attribute | cst.Subscript) and called_name(source, node.value) == "max":
            taken = node.attr.value if isinstance(node, cst.Attribute) else index_key(node)
            return [node.value] if taken in ("values", "0") else None
        if (
            isinstance(node, cst.Call)
            and (source.qualified(node.func) or "").partition(".")[0] != "self"
            and not any(a.star for a in node.args)
        ):
            name, given = called_name(source, node), operands(source, node)
            if name in (*REDUCTIONS, "softmax"):
                return given[:1]
            if name in FUNCTIONS and not any(arg.keyword for arg in node.args):
                return given
            if name == "detach" and source.has_name("max", "amax", within=node):  # a shift that has no gradient anyway
                return given
        return None

    def _value(self, node: cst.BaseExpression, given: dict[Key, Any]) -> Any:
        source, key = self.source, self.key(node)
        if key in given:
            return given[key]
        if (literal := number(source, node)) is not None:
            return np.float64(literal)
        if assignment := key[1]:
            self.inlined.setdefault(assignment, set()).add(node)
            return self._value(assignment.value, given)
        inputs = self._inputs(node)
        if inputs is None:
            return self.constant(node)
        values = [self._value(each, given) for each in inputs]
        if isinstance(node, cst.BinaryOperation):
            return OPERATORS[type(node.operator)](*values)
        if isinstance(node, cst.UnaryOperation):
            return -values[0]
        if isinstance(node, cst.Call) and (name := called_name(source, node) or "") != "detach":
            return FUNCTIONS[name](*values) if name in FUNCTIONS else self._reduced(node, name, values[0])
        return values[0] if values else CONSTANTS[source.qualified(node) or ""]

    def constant(self, node: cst.BaseExpression) -> Any:
        """A global or an attribute that the file sets once, from numbers alone."""
        source = self.source
        writes = [
            each
            for each in source.mentions(source.code(node))
            if source.is_written(each) or isinstance(source.parent(each), cst.Param)
        ]
        assignments = source.assignments(source.code(node))
        if (
            len(writes) != 1
            or len(assignments) != 1
            or not assignments[0].value
            or contains(source, assignments[0], node)
        ):
            raise NotAFormula
        definition = Formula(source, assignments[0].value)
        value = definition.value({})
        self.constants += [node, *definition.constants]
        return value

    def _reduced(self, call: cst.Call, name: str, x: Any) -> Any:
        source = self.source
        options = {arg.keyword.value: source.code(arg.value) for arg in call.args if arg.keyword}
        positional = operands(source, call)[1:]
        named = argument(call, "dim") or argument(call, "axis")
        axis = number(source, named.value if named else next(iter(positional), None))
        if not named:
            positional = positional[1:]
        order = ("unbiased", "keepdim") if name in ("var", "std") else ("keepdim",)
        options |= {option: source.code(each) for option, each in zip(order, positional, strict=False)}
        known = {"dim", "axis", "keepdim", "keepdims", "unbiased", "correction"}
        flags = [value for option, value in options.items() if option not in ("dim", "axis")]
        if not isinstance(axis, int) or set(options) - known or set(flags) - {"True", "False", "0", "1"}:
            raise NotAFormula
        if name == "softmax":
            return softmax(x, axis)
        keeps = "True" in (options.get("keepdim"), options.get("keepdims"))
        corrected = options.get("unbiased", options.get("correction", "1")) in ("True", "1")
        return REDUCTIONS[name](
            x, axis=axis, keepdims=keeps, **({"ddof": int(corrected)} if name in ("var", "std") else {})
        )
