"""A run on the CPU, replayed with the settings and kernels that a GPU would have given."""

from dataclasses import replace

import pytest
import torch

from advisor.model.profile import MemoryTrend
from advisor.model.recording import Gpu
from advisor.model.trace import GpuProfile, IdleTime, MathTime
from advisor.testing import Lab

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these replay a machine without a GPU")

SCRIPT = """
    import argparse

    import torch
    from torch import nn
    from torch.backends import cudnn
    from torch.utils.data import DataLoader, TensorDataset

    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=4)
    args = parser.parse_args()
    cudnn.enabled = False
    device = torch.device("cpu")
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
def probe(launcher, tmp_path_factory):
    return Lab(launcher, tmp_path_factory.mktemp("gpu")).probe(SCRIPT)


def on_gpu(probe, capability=(8, 0), peak_bytes=10**9, **settings):
    step = probe.evidence.step_ms
    math = [MathTime(kind=kind, precision="fp32", device_ms=step / 5, share=0.4) for kind in ("matmul", "conv")]
    gpu = GpuProfile(
        **dict.fromkeys(("busy_ms", "compute_ms", "idle_ms", "kernel_ms"), step / 2),
        idle=IdleTime(loader_ms=0, sync_ms=0, communication_ms=0, launch_ms=step / 2, other_ms=0),
        kernel_launches=100,
        median_kernel_us=5,
        math=math,
        blocked_ms=0,
        pageable_upload_ms=step / 20,
        pinned_upload_ms=0,
    )
    card = {"gpu": Gpu(name="Card", capability=capability, bytes=16 * 10**9), "gpu_available": True}
    trace = probe.evidence.trace.model_copy(update={"gpu": gpu})
    pretended = probe.pretending({"cudnn_enabled": True} | card | settings, trace)
    unknown = dict.fromkeys(("capacity_bytes", "growth_bytes_per_step", "steps_until_full"))
    memory = [MemoryTrend(device="cuda:0", samples=[], peak_bytes=peak_bytes, **unknown)]
    profile = pretended.evidence.profile.model_copy(update={"memory": memory})
    return replace(pretended, evidence=replace(pretended.evidence, profile=profile))


@pytest.mark.parametrize("rule", CUDA_RULES)
def test_without_a_gpu_a_rule_says_so(probe, rule):
    (outcome,) = probe.pretending({"cudnn_enabled": True, "cpu_bf16": False}).diagnose(rule).outcomes
    assert outcome.state == "not measured"
    assert "GPU" in outcome.reason


def test_missing_cupti_is_not_measured(probe):
    blind = on_gpu(probe).pretending(trace=probe.evidence.trace)
    assert all("CUPTI" in blind.diagnose(rule).outcomes[0].reason for rule in CUDA_RULES)


def test_tf32(probe):
    fix = on_gpu(probe).fix("tf32")
    assert "\ntorch.backends.cuda.matmul.allow_tf32 = True\n" in probe.patched(fix)
    assert probe.gate(fix).passed
    assert on_gpu(probe, tf32=True).state("tf32") == "passed"
    assert on_gpu(probe, capability=(7, 5)).state("tf32") == "not applicable"


def test_cudnn_benchmark(probe):
    fix = on_gpu(probe).fix("cudnn-benchmark")
    assert "\ncudnn.benchmark = True\n" in probe.patched(fix)
    assert probe.gate(fix).passed
    assert on_gpu(probe, deterministic=True).state("cudnn-benchmark") == "not applicable"
    varied = probe.evidence.survey.models[0].model_copy(update={"input_shapes": [[4, 1, n, n] for n in (8, 9, 10)]})
    assert on_gpu(probe).pretending(models=[varied]).state("cudnn-benchmark") == "not applicable"


def test_cudnn_disabled_is_found_from_the_flag_alone(probe):
    assert [finding.line for finding in probe.findings("cudnn-disabled")] == [11]
    fix = probe.fix("cudnn-disabled")
    assert fix.unmeasurable
    assert "cudnn" not in probe.patched(fix)
    assert probe.gate(fix).passed


def test_an_rnn_that_is_differentiated_twice_keeps_cudnn_off(probe):
    survey = probe.evidence.survey
    twice = probe.pretending(
        models=[survey.models[0].model_copy(update={"layers": ["LSTM"]})],
        backwards=[survey.backwards[0].model_copy(update={"create_graph": True})],
    )
    assert "twice" in twice.findings("cudnn-disabled")[0].declined


def test_pin_memory_does_not_touch_a_move_that_was_no_upload(probe):
    fix = on_gpu(probe).fix("pin-memory")
    assert "args.size, pin_memory=True)" in probe.patched(fix)
    assert "non_blocking" not in probe.patched(fix)
    assert probe.gate(fix).passed


def test_an_unused_gpu(probe):
    patched = probe.patched(probe.pretending({"gpu_available": True}).fix("idle-accelerator"))
    assert 'torch.device("cuda" if torch.cuda.is_available() else "cpu")' in patched
    assert on_gpu(probe).state("idle-accelerator") == "passed"


def test_batch_size_grows_as_far_as_memory_allows(probe):
    fix = on_gpu(probe).fix("batch-size")
    assert fix.effect == "training"
    assert "default=16" in probe.patched(fix)
    assert "default=8" in probe.patched(on_gpu(probe, peak_bytes=5 * 10**9).fix("batch-size"))
    assert on_gpu(probe, peak_bytes=10**10).state("batch-size") == "passed"


def test_a_larger_batch_is_measured_by_whole_epochs(probe):
    bench, fix = probe.bench(), on_gpu(probe).fix("batch-size")
    result = bench.check([], fix)
    assert (result.passed, result.effect) == (True, "training"), result.checks
    comparison = bench.comparison([], [fix])
    comparison.add_pair()
    assert comparison.measurement().unit == "epoch" and not comparison.alternate
