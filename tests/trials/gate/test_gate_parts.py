"""The gate's arithmetic, on seeded random cases."""

import ast
import random
from types import SimpleNamespace

import pytest
import torch

from advisor.model.gating import Sketch
from advisor.probe.proof.conditions import conditions_by_line
from advisor.probe.proof.forecast import Forecast, Reading, Trends
from advisor.probe.proof.sketches import sketch
from advisor.probe.proof.tape import pack, unpack
from advisor.trials.gate import judging
from advisor.trials.gate.comparing import RunComparison
from advisor.trials.gate.deviations import Deviation, apart
from advisor.trials.gate.gate import _agreement
from advisor.trials.gate.outputs import Said, compare_lines


@pytest.mark.parametrize("seed", range(40))
def test_the_first_flip_of_a_condition_is_foreseen(seed):
    rng = random.Random(seed)
    symbol, slope, start = (
        rng.choice(["<", "<=", ">", ">=", "=="]),
        rng.choice([-3, -1, 1, 2, 7]),
        rng.randrange(-50, 50),
    )
    bound = start + slope * rng.randrange(5, 10_000)
    ((condition,),) = conditions_by_line("train.py", ast.parse(f"value {symbol} bound")).values()
    forecast, trends = Forecast(lambda _: False), Trends("loop")
    for step in range(2):
        for key in forecast.note(condition, start + slope * step, bound):
            trends.in_this_step[key] = Reading(step, start + slope * step, bound)
        forecast.end_step(trends, 1)
    test = compile(f"value {symbol} {bound}", "", "eval")
    flip = next(
        step for step in range(10_002) if eval(test, {"value": start + slope * step}) != eval(test, {"value": start})
    )
    assert flip in [stop.iteration for stop in forecast.stops(trends, 2, 1)]


@pytest.mark.parametrize("seed", range(10))
def test_a_sketch_tells_how_far_apart_two_tensors_are_in_any_layout(seed):
    torch.manual_seed(seed)
    tensor = torch.randn(seed + 2, 3, 5, 26)
    other = tensor + 1e-3 * torch.randn_like(tensor)
    first, moved, strided = (
        Sketch(*sketch(each)) for each in (tensor, other, tensor.to(memory_format=torch.channels_last))
    )
    assert apart(first, strided) == 0 and 2e-4 < apart(first, moved) < 3e-3


def test_a_gradient_comes_off_the_tape_whole_or_as_its_signs():
    gradient = torch.tensor([[0.0, -1.0, 3.0], [2.0, 0.0, -2.0], [0.0, 0.0, 2.0]])
    for each in (gradient, gradient.t(), gradient.bfloat16(), gradient.to_sparse(1)):
        assert torch.equal(unpack(pack(each), "cpu").to_dense(), each.to_dense())
    assert torch.equal(unpack(pack(gradient, coarsely=True), "cpu"), 2 * gradient.sign())


@pytest.mark.parametrize(
    ("old", "new", "agree"),
    [
        ("epoch 3 loss 0.4125 (1.32s)", "epoch 3 loss 0.4126 (0.2s)", True),
        ("2025-03-01 10:11:12,345 train.py:40 loss=1.5", "2025-03-01 10:11:19,001 train.py:44 loss=1.5", True),
        ("Time 0.310 ( 0.402) Acc@1 71.20", "Time 0.110 ( 0.120) Acc@1 71.20", True),
        ("iter 10: loss 2.5, time 31.2ms, 1,204 tok/s", "iter 10: loss 2.5, time 9.9ms, 5,110 tok/s", True),
        ("Namespace(lr=0.1, num_workers=0)", "Namespace(lr=0.1, num_workers=4)", True),
        ("loss 1.5", "loss: 1.5, lr 0.1", True),
        ("epoch 3 loss 0.4125", "epoch 3 loss 0.4131", False),
        ("lr 0.1", "lr 0.2", False),
        ("lr 1e-05", "lr 2e-05", False),
        ("loss 0.5", "loss -0.5", False),
        ("loss 0.5", "loss nan", False),
        ("120 samples", "112 samples", False),
        ("sample: to be or not", "sample: to be or to", False),
    ],
)
def test_printed_figures_are_compared_and_times_are_not(old, new, agree):
    assert agree != any(compare_lines("printed", "It prints", [Said(old, 0)], [Said(new, 0)]))


@pytest.mark.parametrize(
    ("kind", "size", "tolerances", "expected"),
    [
        ("loss", 1e-6, judging.ROUNDING, "loss 1.0e-06 (tolerance 2.0e-05)"),
        ("loss", 1e-2, judging.PRECISION, "loss 1.0e-02 (tolerance 3.0e-02)"),
        ("gradient", 2e-2, judging.ROUNDING, "gradient 2.0e-02 (tolerance 3.0e-02)"),
        ("outputs", 0.7, judging.ROUNDING, "outputs 7.0e-01 (not held to a tolerance, since the gradients agree)"),
    ],
)
def test_a_difference_that_passes_stands_beside_its_own_tolerance(kind, size, tolerances, expected):
    # In this one update the control moved far more than it usually does.
    noise = judging.Noise(controls=1, _at={("gradient", "", 3): 1e-2}, _usual={("gradient", ""): 1e-6})
    run = [SimpleNamespace(updates=range(5))]
    comparison = RunComparison(run, run, [Deviation(kind, 3, size, "")], noise=noise, tolerances=tolerances)
    assert expected in _agreement(comparison, "rounding")
