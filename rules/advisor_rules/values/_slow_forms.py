"""Operators that torch runs slowly in one form and quickly in another."""

from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import NotChangedInPlace, Place
from advisor.analysis.recorded_calls import operands
from advisor.analysis.taped import Taped, shape_text
from advisor.analysis.variables import changed_in
from advisor.engine import Declined
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits
from advisor_rules.values._dear import LARGE, NORMS, Dear, Rewritten, axis_of, with_helper

FEWEST_SLICES = 16

NORM = '''def {name}(values, dim):
    """`values.norm(dim=dim)`. A CPU is quick at that only along the last axis."""
    if values.is_cuda or values.dtype not in ({torch}.float32, {torch}.float64):
        return values.norm(dim=dim)
    squares = (values * values).sum(dim)
    is_zero = squares == 0
    return (squares + is_zero).sqrt().masked_fill(is_zero, 0)'''


def norms_across_rows(taped: Taped) -> Iterator[Dear]:
    for call in (each for each in taped.calls if each.name in NORMS and not taped.evidence.settings.gpu):
        given, axis = call.inputs[0], call.options.get("dim", call.options.get("2"))
        if given.size >= LARGE and axis is not None and any(n > 1 for n in given.shape[int(axis) :][1:]):
            yield Dear(
                [call],
                "A norm is taken across rows",
                f"axis {axis:.0f} of {shape_text(given.shape)} values is not the last, for which the CPU has fast code",
                "Add up the squares. Take their root, and keep the gradient at 0 where the sum is 0.",
                partial(_by_squares, taped, call),
            )


def _by_squares(taped: Taped, call: TapedCall) -> Rewritten:
    source, node = taped.expression(call)
    if call.through or not isinstance(node, cst.Call):
        raise Declined(f"the norm at {call.site} is taken by other code")
    axis = axis_of(source, node, call, len(call.inputs[0].shape))
    name, helper = with_helper(source, "norm_along", NORM)
    code = f"{name}({source.code(operands(source, node)[0])}, {axis})"
    return Rewritten([*helper, *edits.replace(source, node, code)], precautions=helper)


def slices_in_a_loop(taped: Taped) -> Iterator[Dear]:
    for call in (each for each in taped.calls if each.name == "__getitem__" and each.steps and not each.through):
        whole, count = call.inputs[0], call.calls_in_steps // call.steps
        is_thin = call.output and FEWEST_SLICES * call.output.size <= whole.size
        if whole.requires_grad and whole.size >= LARGE and is_thin and count >= FEWEST_SLICES and not call.inputs[1:]:
            yield Dear(
                [call],
                "Each slice in a loop gets a gradient as large as its whole tensor",
                f"{count} slices a step are taken, and the backward pass fills {shape_text(whole.shape)} for each",
                "Unbind the tensor once, before the loop. Then take the slices from that tuple.",
                partial(_unbind_once, taped, call),
            )


def _unbind_once(taped: Taped, call: TapedCall) -> Rewritten:
    source, node = taped.expression(call)
    loop = next(iter(source.loops_around(node)), None)
    is_counted = isinstance(loop, cst.For) and "range(" in source.code(loop.iter) and isinstance(loop.target, cst.Name)
    if not (is_counted and isinstance(loop, cst.For) and isinstance(node, cst.Subscript)):
        raise Declined(f"{call.site} is not in a loop over `range`")
    whole, counter = source.code(node.value), source.code(loop.target)
    changed = changed_in(source, [loop.body])
    if not isinstance(node.value, cst.Name) or {whole, counter} & changed or source.is_written(node):
        raise Declined(f"`{whole}` or `{counter}` may change within the loop")
    axis = _indexed_axis(source, node, counter)
    others = [source.code(each.slice) for each in (*node.slice[:axis], *node.slice[axis + 1 :])]
    rest, name = f"[{', '.join(others)}]" * bool(set(others) - {":"}), source.unused_name(f"{whole}_slices")
    changes = [
        *edits.insert_before(source, loop, f"{name} = {whole}.unbind({axis})"),
        *edits.replace(source, node, f"{name}[{source.code(node.slice[axis].slice)}]{rest}"),
    ]
    return Rewritten(changes, [NotChangedInPlace(Place(source, node))])


def _indexed_axis(source: Source, node: cst.Subscript, counter: str) -> int:
    """That of the one index which is no slice."""
    indices = [axis for axis, each in enumerate(node.slice) if isinstance(each.slice, cst.Index)]
    names = {each.value for axis in indices for each in source.find(cst.Name, node.slice[axis])}
    if len(indices) != 1 or names != {counter}:
        raise Declined(f"{source.site(node)} has another index than the loop's counter")
    return indices[0]
