"""The floating-point operations of one operator call, from its shapes. A multiplication with its addition is two."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import msgspec

from advisor.features.kineto.decode import RawEvent


class Call(NamedTuple):
    """Each list has an entry for each argument."""

    operator: str
    shapes: list[Any]
    strides: list[Any]
    types: list[str]
    values: list[str]


def describe_call(event: RawEvent) -> str:
    """Equal calls get equal texts, so each is decoded once."""
    args = event.args
    return (
        f'["{event.name}",{b",".join((args.shapes, args.strides, args.types, args.values)).decode(errors="replace")}]'
    )


def read_call(text: str) -> Call:
    return Call(*msgspec.json.decode(text))


def flops_of(call: Call) -> float | None:
    """None for a sparse or nested tensor, or where the trace lacks an argument."""
    if any(shape and not strides for shape, strides in zip(call.shapes, call.strides, strict=False)):
        return None
    try:
        return FORMULAS[call.operator](call)
    except (IndexError, TypeError, ValueError):
        return None


def _product(first: int, call: Call) -> float:
    left, right = call.shapes[first : first + 2]
    columns = right[-1] if len(right) != 1 else 1
    return float(2 * prod(left[:-1]) * left[-1] * columns)


def _convolution(call: Call) -> float:
    """The weight's shape already accounts for groups."""
    (batch, _, *size), weight = call.shapes[:2]
    if call.values[6] != "True":  # a transposed one applies the weight once for each place of its input
        stride, padding, dilation = (_numbers(value, len(size)) for value in call.values[3:6])
        sides = zip(size, weight[2:], stride, padding, dilation, strict=True)
        size = [(side + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for side, kernel, step, pad, gap in sides]
    return float(2 * batch * prod(size) * prod(weight))


def _convolution_backward(call: Call) -> float:
    output, given, weight = call.shapes[:3]
    batch, _, *size = given if call.values[7] == "True" else output
    return float(2 * batch * prod(size) * prod(weight) * _flags(call.values[10], 0, 1))


def _attention(query: int, causal: int, passes: int, call: Call) -> float:
    """Without what a causal mask hides, and without the scores that a fused backward pass computes again."""
    (*batch, rows, width), (*_, columns, _), (*_, value_width) = call.shapes[query : query + 3]
    pairs = rows * columns
    if call.values[causal] == "True":
        square = min(rows, columns)
        pairs = square * (square + 1) // 2 + (rows - square) * columns
    return float(2 * passes * prod(batch) * pairs * (width + value_width))


def _recurrent_layer(passes: int, call: Call) -> float:
    given, input_weight, hidden_weight = call.shapes[:3]
    return float(2 * passes * prod(given[:-1]) * (prod(input_weight) + prod(hidden_weight)))


def _recurrent_stack(passes: int, call: Call) -> float:
    """The profiler leaves out a long list of weights. Their buffer also holds the biases, which are few."""
    given, weights, _, buffer = call.shapes[:4]
    values = sum(prod(weight) for weight in weights if len(weight) == 2) or buffer[0]
    return float(2 * passes * prod(given[:-1]) * values)


def _numbers(text: str, count: int) -> list[int]:
    numbers = [int(part) for part in text.strip("[]").split(",")]
    return numbers * count if len(numbers) == 1 else numbers


def _flags(text: str, *positions: int) -> int:
    flags = [part.strip() == "True" for part in text.strip("[]").split(",")]
    return sum(flags[position] for position in positions)


_FUSED_ATTENTION = {
    "flash_attention_for_cpu": (4, 7),
    "flash_attention": (4, 11),
    "efficient_attention": (6, 11),
    "cudnn_attention": (6, 14),
}
"""The position of `is_causal`, forward and backward."""

FORMULAS: dict[str, Callable[[Call], float]] = {
    **{f"aten::{name}": partial(_product, 0) for name in ("mm", "bmm", "mv", "dot")},
    **{
        f"aten::{name}{in_place}": partial(_product, 1)
        for name in ("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation")
        for in_place in ("", "_")
    },
    "aten::convolution": _convolution,
    "aten::_convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **{
        f"aten::_scaled_dot_product_{name}": partial(_attention, 0, at, 1) for name, (at, _) in _FUSED_ATTENTION.items()
    },
    **{
        f"aten::_scaled_dot_product_{name}_backward": partial(_attention, 1, at, 2)
        for name, (_, at) in _FUSED_ATTENTION.items()
    },
    "aten::mkldnn_rnn_layer": partial(_recurrent_layer, 1),
    "aten::mkldnn_rnn_layer_backward": partial(_recurrent_layer, 2),
    **{f"aten::{name}": partial(_recurrent_stack, 1) for name in ("_cudnn_rnn", "miopen_rnn")},
    **{f"aten::{name}_backward": partial(_recurrent_stack, 2) for name in ("_cudnn_rnn", "miopen_rnn")},
}
