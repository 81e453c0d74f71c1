"""Joins an expression in the source to the torch call that it was seen to make."""

from collections import defaultdict

import libcst as cst

from advisor.analysis.evidence import Evidence
from advisor.model.recording import Operation
from advisor.patching.source import Source, method_name

OPERATORS: dict[type, tuple[str, ...]] = {
    cst.Add: ("add",),
    cst.Subtract: ("sub", "__rsub__"),
    cst.Multiply: ("mul",),
    cst.Divide: ("div", "__rdiv__"),
    cst.Power: ("pow", "__rpow__"),
    cst.MatrixMultiply: ("matmul",),
    cst.AddAssign: ("add_", "add"),
    cst.MultiplyAssign: ("mul_", "mul"),
    cst.DivideAssign: ("div_", "div"),
}


class RecordedCalls:
    def __init__(self, evidence: Evidence, source: Source) -> None:
        self.evidence, self.source, self.program = evidence, source, evidence.program
        self.all = [op for op in evidence.survey.operations if op.site.file == source.file]
        self._by_end: dict[tuple[int, int] | None, list[Operation]] = defaultdict(list)
        for operation in self.all:
            self._by_end[operation.site.call_end].append(operation)

    def of(self, node: cst.CSTNode, *names: str) -> Operation | None:
        """Nested expressions may end together, so the name must match too. By default it is the node's own."""
        line = self.source.lines(node)[-1]
        column = len(self.source.text[self.source.line_start(line) : self.source.span(node)[1]].encode())
        wanted = names or self._names(node)
        return next((op for op in self._by_end.get((line, column), ()) if op.name in wanted), None)

    def within(self, node: cst.CSTNode) -> list[Operation]:
        lines = self.source.lines(node)
        return [op for op in self.all if op.site.line in lines]

    def _names(self, node: cst.CSTNode) -> tuple[str, ...]:
        if isinstance(node, cst.BinaryOperation | cst.AugAssign):
            return OPERATORS.get(type(node.operator), ())
        if isinstance(node, cst.Subscript):
            return ("__getitem__",)
        name = called_name(self.source, node)
        return (name, f"__{name}__") if name else ()


def called_name(source: Source, node: cst.CSTNode | None) -> str | None:
    """The last part of what a call calls, with import aliases resolved."""
    if not isinstance(node, cst.Call):
        return None
    return method_name(node) or (source.qualified(node.func) or "").rpartition(".")[2] or None


def operands(source: Source, call: cst.Call) -> list[cst.BaseExpression]:
    """Positional arguments, such that `x.f(y)` and `torch.f(x, y)` give the same."""
    given = [arg.value for arg in call.args if not arg.keyword]
    is_function = (source.qualified(call.func) or "").startswith(("torch.", "math.", "numpy."))
    return [call.func.value, *given] if isinstance(call.func, cst.Attribute) and not is_function else given
