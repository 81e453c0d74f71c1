"""When the GPU rules speak and when they keep silent. test_on_gpu.py proves their fixes."""

from dataclasses import replace

import pytest

from advisor.testing import Lab
from cards import HAS_GPU
from cuda_scripts import FAST_CARD, PRODUCTS, SLOW_BUS, script

pytestmark = pytest.mark.slow

SCRIPT = """
    import argparse

    import torch
    from torch import nn
    from torch.backends import cudnn
    from torch.utils.data import DataLoader, TensorDataset

    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=4)
    args = parser.parse_args()
    {setting}
    device = torch.device("{device}")
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 1024)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(48, 1, 8, 8)), args.size)
    for epoch in range(3):
        for (x,) in loader:
            optimizer.zero_grad()
            model(x.to(device)).square().mean().backward()
            optimizer.step()
"""
CUDA_RULES = ("tf32", "cudnn-benchmark", "pin-memory", "idle-accelerator", "batch-size", "amp")


@pytest.fixture(scope="module")
def on_cpu(launcher, tmp_path_factory):
    if HAS_GPU:
        pytest.skip("this is about a machine without a GPU")
    text = SCRIPT.format(setting="cudnn.enabled = False", device="cpu")
    return Lab(launcher, tmp_path_factory.mktemp("cpu")).probe(text)


@pytest.fixture(scope="module")
def on_gpu(stand_in, gpu_launcher, tmp_path_factory):
    return Lab(gpu_launcher, tmp_path_factory.mktemp("gpu")).probe(SCRIPT.format(setting=FAST_CARD, device="cuda"))


@pytest.fixture
def any_kernel_counts(monkeypatch):
    for rule in ("tf32", "cudnn_benchmark"):
        monkeypatch.setattr(f"advisor_rules.kernels.{rule}.SMALLEST_SHARE", 1e-9)


@pytest.mark.parametrize("rule", CUDA_RULES)
def test_without_a_gpu_a_rule_says_so(on_cpu, rule):
    (outcome,) = on_cpu.pretending({"cudnn_enabled": True, "cpu_bf16": False}).diagnose(rule).outcomes
    assert outcome.state == "not measured"
    assert "GPU" in outcome.reason


def test_tf32(on_gpu, any_kernel_counts):
    assert "\ntorch.backends.cuda.matmul.allow_tf32 = True\n" in on_gpu.patched(on_gpu.fix("tf32"))
    assert on_gpu.pretending({"tf32": True}).state("tf32") == "passed"
    turing = on_gpu.evidence.gpu.model_copy(update={"capability": (7, 5)})
    assert on_gpu.pretending({"gpu": turing}).state("tf32") == "not applicable"


def test_cudnn_benchmark(on_gpu, any_kernel_counts):
    assert "\ncudnn.benchmark = True\n" in on_gpu.patched(on_gpu.fix("cudnn-benchmark"))
    assert on_gpu.pretending({"deterministic": True}).state("cudnn-benchmark") == "not applicable"
    varied = on_gpu.evidence.survey.models[0].model_copy(update={"input_shapes": [[4, 1, n, n] for n in (8, 9, 10)]})
    assert on_gpu.pretending(models=[varied]).state("cudnn-benchmark") == "not applicable"


def test_cudnn_disabled_is_found_from_the_flag_alone(on_cpu):
    assert [finding.line for finding in on_cpu.findings("cudnn-disabled")] == [11]
    fix = on_cpu.fix("cudnn-disabled")
    assert fix.unmeasurable
    assert "cudnn" not in on_cpu.patched(fix)
    assert on_cpu.gate(fix).passed


def test_an_rnn_that_is_differentiated_twice_keeps_cudnn_off(on_cpu):
    survey = on_cpu.evidence.survey
    twice = on_cpu.pretending(
        models=[survey.models[0].model_copy(update={"layers": ["LSTM"]})],
        backwards=[survey.backwards[0].model_copy(update={"create_graph": True})],
    )
    assert "twice" in twice.findings("cudnn-disabled")[0].declined


def test_pin_memory_leaves_a_copy_to_the_host_alone(gpu_lab):
    probe = gpu_lab.probe(script(PRODUCTS, card=SLOW_BUS, batches=6, after="seen = loss.to('cpu')"))
    patched = probe.patched(probe.fix("pin-memory"))
    assert "x.to(device, non_blocking=True)" in patched and "loss.to('cpu')" in patched


def test_an_unused_gpu(on_cpu, on_gpu):
    patched = on_cpu.patched(on_cpu.pretending({"gpu_available": True}).fix("idle-accelerator"))
    assert 'torch.device("cuda" if torch.cuda.is_available() else "cpu")' in patched
    assert on_gpu.state("idle-accelerator") == "passed"


def with_a_peak_of(share, probe):
    host, card = probe.evidence.profile.memory
    memory = [host, card.model_copy(update={"peak_bytes": int(share * probe.evidence.gpu.bytes)})]
    profile = probe.evidence.profile.model_copy(update={"memory": memory})
    return replace(probe, evidence=replace(probe.evidence, profile=profile))


def test_batch_size_grows_as_far_as_memory_allows(on_gpu):
    fix = on_gpu.fix("batch-size")
    assert fix.effect == "training"
    assert "default=16" in on_gpu.patched(fix)
    assert "default=8" in on_gpu.patched(with_a_peak_of(0.31, on_gpu).fix("batch-size"))
    assert with_a_peak_of(0.62, on_gpu).state("batch-size") == "passed"


def test_a_larger_batch_is_measured_by_whole_epochs(on_gpu):
    bench, fix = on_gpu.bench(), on_gpu.fix("batch-size")
    result = bench.check([], fix)
    assert (result.passed, result.effect) == (True, "training"), result.checks
    comparison = bench.comparison([], [fix])
    comparison.add_pair()
    assert comparison.measurement().unit == "epoch" and not comparison.alternate
