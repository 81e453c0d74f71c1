"""A target that has a value for every class, although one class and two numbers say it all."""

import ast
from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis.recorded_calls import called_name, operands
from advisor.analysis.taped import CASTS, ELEMENTWISE, Taped, shape_text
from advisor.analysis.variables import definition, number
from advisor.engine import Declined
from advisor.model.tape import TapedCall
from advisor.patching import edits, receiver
from advisor_rules.values._dear import FEWEST_CLASSES, Dear, Inlining, Rewritten, axis_of, with_helper

SCATTERS = ("scatter", "scatter_")
WRITES = {"index_fill_", "masked_fill_", "__setitem__", "fill_", "mul_", "add_", "detach"}

WEIGHTED_SUM = '''def {name}(values, labels, at_label, elsewhere):
    """The sum over the last axis, where each row's label has one weight and every other class another."""
    picked = values.gather(-1, labels.reshape(*values.shape[:-1], 1)).squeeze(-1)
    return (at_label - elsewhere) * picked + elsewhere * values.sum(-1)'''


def dense_targets(taped: Taped) -> Iterator[Dear]:
    for call in taped.calls:
        dense = call.output
        if call.name not in (*SCATTERS, "one_hot") or not dense or dense.requires_grad or len(dense.shape) < 2:
            continue
        inside, ends = taped.onward(call, lambda each: each.name in ELEMENTWISE | CASTS | WRITES)
        is_one_hot = call.name == "one_hot" or call.inputs[1].size * dense.shape[-1] == dense.size
        if dense.shape[-1] >= FEWEST_CLASSES and is_one_hot and ends and all(e.name in ("sum", "kl_div") for e in ends):
            made = [each for each in taped.sources(call) if each.output and each.output.shape == dense.shape]
            yield Dear(
                [*inside, *made, *ends],
                "A dense target is built for every class",
                f"labels are spread into {shape_text(dense.shape)} values that only `{ends[0].name}` reads",
                "Pick each label's value with `gather`. `cross_entropy` also has `label_smoothing`.",
                partial(_gather, taped, ends[0]),
            )


def _gather(taped: Taped, total: TapedCall) -> Rewritten:
    source, node = taped.expression(total)
    if total.through or total.name != "sum" or not isinstance(node, cst.Call):
        raise Declined(f"the target is read by `{total.name}`, and not by a plain sum")
    rank, summed = len(total.inputs[0].shape), operands(source, node)[0]
    for side in (0, 1) if axis_of(source, node, total, rank) % rank == rank - 1 else ():
        target = _Target(taped, Inlining(source, node), rank)
        product = target.inlining.value(summed)
        made = taped.written_as(source, product)
        if isinstance(product, cst.BinaryOperation) and made and made.name == "mul" and len(made.inputs) == 2:
            weights, values = (product.left, product.right)[:: 1 - 2 * side]
            if made.inputs[side].requires_grad or made.inputs[0].shape != made.inputs[1].shape:
                continue
            at_label, elsewhere = (_folded(target.weight(weights, is_label)) for is_label in (True, False))
            if len({source.code(each) for each in target.labels}) == 1:
                name, helper = with_helper(source, "sum_by_label", WEIGHTED_SUM)
                code = f"{name}({source.code(values)}, {source.code(target.labels[0])}, {at_label}, {elsewhere})"
                rewritten = target.inlining.replace(code, [values, *target.labels, *target.numbers])
                return Rewritten([*helper, *rewritten.edits], rewritten.assumes)
    raise Declined(f"{total.site} does not sum a target times values along the last axis")


class _Target:
    """Reads a dense target as two numbers."""

    def __init__(self, taped: Taped, inlining: Inlining, rank: int) -> None:
        self.taped, self.inlining, self.source, self.rank = taped, inlining, inlining.source, rank
        self.labels: list[cst.BaseExpression] = []
        self.numbers: list[cst.BaseExpression] = []

    def weight(self, node: cst.BaseExpression, is_label: bool) -> str:
        """The code for its value at the label, or at any other class."""
        source = self.source
        if not self._is_taped(node):
            return self._number(node)
        node = self.inlining.value(node)
        made = self.taped.written_as(source, node)
        if made and isinstance(node, cst.BinaryOperation) and made.name in ELEMENTWISE:
            if len(made.inputs) != sum(map(self._is_taped, (node.left, node.right))):
                raise Declined(f"the target at {source.site(node)} depends on another tensor")
            left, right = (self.weight(each, is_label) for each in (node.left, node.right))
            return f"({left}) {source.code(node.operator).strip()} ({right})"
        if made and isinstance(node, cst.Call):
            return self._called(node, made, is_label)
        raise Declined(f"the target at {source.site(node)} is more than a label and two numbers")

    def _called(self, call: cst.Call, made: TapedCall, is_label: bool) -> str:
        name, given = called_name(self.source, call), operands(self.source, call)
        if name == "float":
            return self.weight(receiver(call), is_label)
        if name in ("zeros_like", "zeros", "new_zeros"):
            return "0"
        if name == "full_like" and len(given) == 2 and len(made.inputs) == 1:
            return self._number(given[1])
        if name == "one_hot" and given:
            self.labels.append(given[0])
            return str(int(is_label))
        is_of_a_number = name in SCATTERS and len(given) == len(call.args) + 1 == 4 and len(made.inputs) == 2
        if is_of_a_number and number(self.source, given[1]) in (-1, self.rank - 1):
            self.labels.append(given[2])
            elsewhere = self.weight(given[0], is_label)
            return self._number(given[3]) if is_label else elsewhere
        raise Declined(f"the target at {self.source.site(call)} is more than a label and two numbers")

    def _number(self, node: cst.BaseExpression) -> str:
        self.numbers.append(node)
        return edits.operand(self.source, node)

    def _is_taped(self, node: cst.BaseExpression) -> bool:
        while isinstance(node, cst.Name) and (assignment := definition(self.source, node)):
            node = assignment.value
        return self.taped.written_as(self.source, node) is not None


def _folded(code: str) -> str:
    return ast.unparse(_Folding().visit(ast.parse(code, mode="eval")))


class _Folding(ast.NodeTransformer):
    """Takes out the products with 0 and 1 that stood for the one-hot tensor."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        left, right = (each.value if isinstance(each, ast.Constant) else None for each in (node.left, node.right))
        kind = type(node.op)
        if kind is ast.Sub and isinstance(left, int) and isinstance(right, int):
            return ast.Constant(left - right)
        if (kind is ast.Mult and 0 in (left, right)) or (kind is ast.Div and left == 0):
            return ast.Constant(0)
        if (kind, left) in ((ast.Mult, 1), (ast.Add, 0)):
            return node.right
        return node.left if (kind, right) in ((ast.Mult, 1), (ast.Add, 0), (ast.Sub, 0)) else node
