"""Counts the arithmetic of a step's products, or says why a count would mislead."""

import re
from collections import defaultdict

import numpy as np

from advisor.features.kineto.events import Events
from advisor.features.kineto.flops import flops_of, read_call
from advisor.features.kineto.gpu import ran_compiled_code
from advisor.features.kineto.intervals import Intervals
from advisor.features.kineto.launches import Launches
from advisor.features.kineto.nesting import Nesting, outermost
from advisor.features.kineto.steps import Steps
from advisor.features.kineto.table import NONE, Table, total_by_row
from advisor.model.recording import IN_CUDNN, Count

LARGEST_UNCOUNTED_SHARE = 0.05
_UNCOUNTED = (
    r"(?!aten::|autograd::|torch::|c10d::|_?c10d_functional::|profiler::|prims?::|gloo:|nccl:|torch\.)\w+::"
    r"|aten::(_?linalg_(?!vector_norm|norm|matmul)|_?fft_|_cdist|_pdist|conv_tbc|_\w+_mm\b|_\w+_mm_|_sparse_\w*mm"
    r"|_(flash|efficient|cudnn)_attention|_scaled_dot_product_fused|mkldnn_(linear|conv)|_?cudnn_conv)"
)
"""Arithmetic that no formula covers: that of extensions, and some of torch's own."""
_IN_CUDNN = re.compile("convolution|_cudnn_rnn|miopen_rnn")


def count_arithmetic(events: Events, launches: Launches, steps: Steps) -> Count:
    if ran_compiled_code(events):
        return Count(doubt="compiled code does not show its arithmetic")
    products, on_gpu = outermost(steps.during(events.products)), bool(len(launches.work))
    if operator := _uncounted(events, products, launches, steps):
        return Count(doubt=f"the arithmetic of `{operator}` cannot be counted")
    if on_gpu:  # what stays on the host is no part of the GPU's work
        products = products[np.isin(np.arange(len(products)), Nesting(products).around(launches.calls))]
    flops: defaultdict[str, float] = defaultdict(float)
    for text, calls in zip(products.names, products.total_by_name().tolist(), strict=True):
        if not calls:
            continue
        call = read_call(text)
        if (each := flops_of(call)) is None:
            return Count(
                doubt=f"`{call.operator}` has a sparse or nested tensor, or the profiler gave no shapes for it"
            )
        flops[call.types[0] + IN_CUDNN * bool(on_gpu and _IN_CUDNN.search(call.operator))] += calls * each
    return Count(flops={key: steps.per_step(total) for key, total in flops.items() if total}, on_gpu=on_gpu)


def _uncounted(events: Events, products: Table, launches: Launches, steps: Steps) -> str | None:
    """The dearest of the operators without a formula, if they take a notable part of the operators' time."""
    operators = steps.during(events.operators)
    others = outermost(operators.only(_UNCOUNTED))
    others = others[Nesting(products).at(others.thread, others.start) == NONE]
    if len(launches.work):
        spent = total_by_row(Nesting(others).around(launches.calls), launches.work.duration, len(others))
        total = float(launches.work.duration.sum())
    else:
        spent, total = others.duration, Intervals.of(operators).total
    if spent.sum() <= LARGEST_UNCOUNTED_SHARE * total:
        return None
    return others.names[int(others.total_by_name(spent).argmax())]
