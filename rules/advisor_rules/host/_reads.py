"""A read such as `loss.item()`, and the tensor that can stand in for its number."""

import libcst as cst

from advisor.analysis.recorded_calls import RecordedCalls, operands
from advisor.engine import Declined, Evidence
from advisor.patching import Source, edits, method_name, receiver

ON_THE_WAY = ("cpu", "detach")
MOST_FP32_TERMS = 100_000
"""Beyond this, a term is so small beside the sum that its rounding can shift a mean by parts in a thousand."""


def reads_in(source: Source, node: cst.CSTNode) -> list[cst.Call]:
    calls = source.find(cst.Call, node)
    return [c for c in calls if method_name(c) == "item" or (source.code(c.func) in ("float", "int") and c.args)]


def scaled_in(source: Source, node: cst.CSTNode) -> cst.CSTNode:
    """The product or quotient of which the node is a factor, or else the node."""
    parent = source.parent(node)
    scales = isinstance(parent, cst.BinaryOperation) and isinstance(parent.operator, cst.Multiply | cst.Divide)
    return scaled_in(source, parent) if parent and scales else node


def tensor_of(source: Source, read: cst.Call) -> cst.BaseExpression:
    """The `loss` of `loss.detach().cpu().item()`."""
    tensor = operands(source, read)[0]
    while True:
        if isinstance(tensor, cst.Call) and method_name(tensor) in ON_THE_WAY:
            tensor = receiver(tensor)
        elif isinstance(tensor, cst.Attribute) and tensor.attr.value == "data":
            tensor = tensor.value
        else:
            return tensor


def left_on_device(calls: RecordedCalls, read: cst.Call) -> tuple[str, bool]:
    """Code for a tensor with the value that the read gives, and whether that is a whole number."""
    source, made = calls.source, calls.of(read)
    if not made:
        raise Declined(f"the read at {source.site(read)} was not seen to get a tensor")
    dtype, function = made.inputs[0].dtype, source.code(read.func)
    if function == "int" and "float" in dtype:
        raise Declined(f"{source.site(read)} rounds the value as it reads it")
    is_count = "float" not in dtype and function != "float" and scaled_in(source, read) is read
    # A sum in half precision stops growing, and the type may differ on another machine.
    is_wide = dtype == "float64" or (dtype == "int64" and function != "float")
    widened = "" if is_wide else ".long()" if is_count else _sum_type(calls.evidence)
    steps = ".detach()" * ("float" in dtype) + ".squeeze()" * bool(made.inputs[0].shape) + widened
    return edits.operand(source, tensor_of(source, read)) + steps, is_count


def _sum_type(evidence: Evidence) -> str:
    """A Mac's GPU has no fp64."""
    program, steps = evidence.program, evidence.plan.job_steps
    may_be_on_a_mac = evidence.framework or program.strings("mps") or program.mentions(".mps", "torch.accelerator")
    return ".float()" if may_be_on_a_mac or (steps and steps <= MOST_FP32_TERMS) else ".double()"
