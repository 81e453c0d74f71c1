"""A step's time by line and by module, and its arithmetic, from real runs."""

import subprocess
import sys

import pytest

import sample_reports as samples
from advisor.testing import Lab
from advisor_reports import formats, modules, scale, trace_charts
from cuda_scripts import PRODUCTS, ROWS, WIDTH, script, sized

SCRIPT = """
    import time
    import torch
    from torch import nn

    class Pause(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: time.sleep(0.05) or gradient)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(32, 32, bias=False)

        def forward(self, x):
            x = self.linear(x)
            return Pause.apply(x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(32, 1)

        def score(self, x):
            time.sleep(0.02)
            return self.head(self.blocks[1](self.blocks[0](x)))

    torch.set_num_threads(1)
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(10):
        loss = net.score(torch.randn(8, 32, requires_grad=True)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
CROWDED = """
    import torch

    class Net(torch.nn.Linear):
        def forward(self, x):
            for _ in range(21_000):
                x.dim()
            return super().forward(x).tanh()

    net = Net(4, 4)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for epoch in range(3):
        for step in range(8):
            optimizer.zero_grad(); net(torch.ones(4)).sum().backward(); optimizer.step()
            if epoch:
                late = step
        print(net.weight.norm())
"""
DEEP_GRAPH = """
import torch
from advisor.probe.collectors.graphs import nodes_behind

x = torch.ones(1, requires_grad=True)
for _ in range(90_000):
    x = x.tanh()
print(len(nodes_behind([x.grad_fn])))
del x
"""


def report_of(probe):
    return samples.report(summary=probe.summary, profile=probe.evidence.profile)


@pytest.fixture(scope="module")
def probe(launcher, tmp_path_factory):
    return Lab(launcher, tmp_path_factory.mktemp("script")).probe(SCRIPT)


def test_backward_time_goes_to_the_line_that_caused_it(probe):
    profile = probe.evidence.profile
    dearest = profile.lines[0]
    assert dearest.code == "return Pause.apply(x)"
    assert dearest.backward_ms > profile.phases.backward_ms / 2
    steps = next(row for row in profile.ledger.rows if row.part == "steps")
    assert steps.lines[0].line == dearest.line


def test_a_model_called_through_a_method_has_its_modules_by_phase(probe):
    by_name = {module.name: module for module in probe.evidence.profile.modules}
    assert by_name["net"].method == "score"
    pause = next(line for line in probe.evidence.profile.lines if line.code == "time.sleep(0.02)")
    assert min(pause.ms, by_name["net"].forward_ms) > 2 * by_name["net.head"].forward_ms
    assert pause.ms > probe.evidence.profile.phases.forward_ms / 2
    assert by_name["net.blocks.0"].backward_ms > by_name["net.blocks.0.linear"].backward_ms > 0
    dearest = modules.parts_of(report_of(probe))[0]
    assert (dearest.name, dearest.kind) == ("net.blocks.*", f"2 {formats.TIMES} Block")


def test_phases_lines_modules_and_operators_are_on_one_scale(probe):
    report, phases, step_ms = report_of(probe), probe.evidence.profile.phases, probe.summary.step_ms
    assert sum(ms for _, ms in phases) == pytest.approx(step_ms)
    assert 0.8 * step_ms < sum(line.ms for line in report.profile.lines) < 1.001 * step_ms
    parts = modules.parts_of(report)
    assert sum(part.forward_ms for part in parts) == pytest.approx(phases.forward_ms)
    assert sum(part.backward_ms for part in parts) == pytest.approx(phases.backward_ms)
    assert max(module.forward_ms for module in report.profile.modules) <= 1.001 * phases.forward_ms
    assert sum(operator.host_self_ms for operator in scale.trace_of(report).operators) <= 1.001 * step_ms


def test_the_arithmetic_is_set_against_a_measured_rate(probe):
    arithmetic = probe.evidence.profile.arithmetic
    (products,) = arithmetic.products
    assert (products.precision, products.threads, products.flops) == ("fp32", 1, 6 * 8 * (2 * 32 * 32 + 32))
    assert arithmetic.share == pytest.approx(1000 * products.flops / products.flops_per_second / probe.summary.step_ms)


@pytest.mark.slow
def test_on_a_gpu(gpu_lab):
    probe = gpu_lab.probe(script(PRODUCTS, epochs=2, setup="torch.backends.cuda.matmul.allow_tf32 = False"))
    report, layers = report_of(probe), sized(8, 3)
    assert not probe.evidence.survey.faults
    (products,) = report.profile.arithmetic.products
    assert (products.precision, products.threads) == ("fp32", None)
    assert products.flops == 2 * (3 * layers - 1) * 8 * ROWS * WIDTH**2
    assert next(line for line in report.profile.lines if "self.body(x)" in line.code).backward_ms
    assert next(module for module in report.profile.modules if module.name == "model.body.1").backward_ms
    assert trace_charts.busy_share(scale.trace_of(report).gpu) == pytest.approx(probe.summary.gpu_busy_share)


def test_a_step_with_very_many_calls_is_surveyed_briefly(lab):
    evidence = lab.probe(CROWDED).evidence
    survey, calls = evidence.survey, {op.name: op.calls for op in evidence.survey.operations}
    assert (survey.steps, survey.timed_steps, evidence.trace.steps) == (6, 1, 1)
    assert (calls["dim"], calls["norm"]) == (21_000, 2)
    assert {7, 15, 16} <= set(survey.executed["train.py"])
    assert next(line for line in evidence.profile.lines if line.line == 7).backward_ms


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a running process widen its stack")
def test_a_deep_graph_can_be_freed_after_it_was_walked():
    result = subprocess.run([sys.executable, "-c", DEEP_GRAPH], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (0, ["90000"])
