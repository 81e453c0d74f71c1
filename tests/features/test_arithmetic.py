"""The count of a step's arithmetic, on traces that torch records here, against counts worked out by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from advisor.features.arithmetic import arithmetic_of
from advisor.features.kineto import read_marked_traces
from advisor.model.profile import MatrixRate
from advisor.model.recording import Breakdown, Count, Profiling


@pytest.fixture
def count(tmp_path):
    def counted(work):
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
        with profiler, torch.profiler.record_function("ProfilerStep#0"):
            work()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        return read_marked_traces([tmp_path / "trace.json"])[1].count

    return counted


def attention(x, **options):
    return functional.scaled_dot_product_attention(x, x, x, **options)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("layer", "shape", "multiplications"),
    [
        (nn.Linear(16, 32), (4, 5, 16), 20 * 16 * 32),
        (nn.Conv2d(8, 8, 3, padding=1, groups=8), (2, 8, 10, 10), 2 * 8 * 100 * 9),
        (nn.Conv1d(4, 6, 3, stride=2), (2, 4, 11), 2 * 5 * 6 * 4 * 3),
        (nn.ConvTranspose2d(4, 6, 2, stride=2), (2, 4, 5, 5), 2 * 25 * 4 * 6 * 4),
        (attention, (2, 3, 16, 8), 6 * 16 * 16 * 2 * 8),
        (lambda x: attention(x, is_causal=True), (2, 3, 16, 8), 6 * (16 * 17 // 2) * 2 * 8),
    ],
    ids=["linear", "depthwise", "strided", "transposed", "attention", "causal"],
)
def test_a_backward_pass_doubles_a_layers_products(count, layer, shape, multiplications):
    x = torch.randn(shape, requires_grad=True)
    assert count(lambda: layer(x)).flops == {"float": 2 * multiplications}
    assert count(lambda: layer(x).sum().backward()).flops == {"float": 6 * multiplications}


def test_a_recurrent_layer_is_counted(count):
    layer, x = nn.LSTM(8, 16), torch.randn(5, 2, 8)
    assert count(lambda: layer(x)).flops == {"float": 2 * 10 * 4 * 16 * (8 + 16)}


def test_arithmetic_without_a_formula_is_not_taken_for_none(count):
    x = torch.randn(200, 200)
    assert "linalg_" in count(lambda: torch.linalg.inv(x)).doubt
    sparse = x.to_sparse()
    assert count(lambda: sparse @ x).doubt


def profiling(flops, rate_threads=2):
    rate = MatrixRate(precision="fp32", flops_per_second=1e9, threads=rate_threads)
    return Profiling(rates={"float": rate}, threads=2, breakdown=Breakdown(count=Count(flops=flops)))


def test_the_limit_is_the_count_over_the_rate():
    arithmetic = arithmetic_of(profiling({"float": 4e6}), step_ms=10)
    assert (arithmetic.least_ms, arithmetic.share, arithmetic.is_bound) == (4, 0.4, False)
    assert arithmetic_of(profiling({"float": 4e6}, rate_threads=1), step_ms=10).is_bound


@pytest.mark.parametrize(
    ("flops", "reason"), [({}, "no matrix products"), ({"float": 2e7}, "faster than"), ({"int": 1}, "no rate")]
)
def test_a_limit_that_would_mislead_is_not_measured(flops, reason):
    arithmetic = arithmetic_of(profiling(flops), step_ms=10)
    assert arithmetic.share is None and reason in arithmetic.not_measured
