"""Ordinary things that CUDA scripts do, which must not mislead the probe or the gate."""

import pytest

from cuda_scripts import PRODUCTS, SMALL, script
from harness import compared, planted

pytestmark = pytest.mark.slow


@pytest.mark.thorough
def test_a_pass_on_the_cpu_before_cuda_starts_keeps_the_amp_patch(gpu_lab):
    sizes_a_head = "with torch.no_grad():\n    width = nn.Linear(4, 4)(torch.zeros(1, 4)).shape[1]"
    assert 'torch.autocast("cuda"' in gpu_lab.probe(script(PRODUCTS, setup=sizes_a_head)).proven("amp")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.thorough
def test_a_model_called_through_checkpoint_gets_autocast(gpu_lab, reentrant):
    call = f"checkpoint(model, x.requires_grad_(), use_reentrant={reentrant})"
    text = script(PRODUCTS, setup="from torch.utils.checkpoint import checkpoint")
    patched = gpu_lab.probe(text.replace("loss = model(x)", f"out = {call}\n        loss = out")).proven("amp")
    assert f"bfloat16):\n            out = {call}.float()" in patched


@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_the_peak_outlives_a_reset(gpu_lab, module):
    tail = f"    torch.empty(10**9, dtype=torch.uint8, device=device)\n    torch.{module}.reset_peak_memory_stats()\n"
    if module == "accelerator":
        pytest.importorskip("torch.accelerator.memory")
    assert gpu_lab.probe(script(SMALL, batches=6) + tail).summary.peak_gpu_memory_bytes > 10**9


def test_the_gates_control_runs_under_a_default_device(gpu_lab):
    text = script(SMALL, batches=6, setup="torch.set_default_device('cuda')")
    text = text.replace("batch_size=8", "batch_size=8, shuffle=True, generator=torch.Generator('cuda')")
    autocast = "torch.autocast('cuda', torch.bfloat16)(model)(x).float()"
    assert compared(gpu_lab, text, "model(x)", autocast, allow=["precision"]).passed
    wrong = compared(gpu_lab, text, "mean()", "mean() * 1.01")
    assert wrong.verdict == "different"


def test_a_control_that_crashes_is_reported(gpu_lab):
    minds_a_rounding = "assert epoch or total or first.equal(model.body[0].weight), 'moved'; total = 1"
    text = script(SMALL, batches=6, between=minds_a_rounding)
    text = text.replace("optimizer = ", "first = model.body[0].weight.clone()\noptimizer = ")
    result = compared(gpu_lab, text, "mean()", "mean() * 1.001")
    assert result.verdict == "unproved" and "it crashed with `AssertionError: moved`" in result.first_difference.what


@pytest.mark.parametrize("seeding", ["torch.cuda.manual_seed_all", "torch.cuda.manual_seed"])
def test_a_seed_from_the_clock_lets_a_harmless_patch_through(gpu_lab, seeding):
    setup = f"import time\ntorch.manual_seed(time.time_ns() % 2**31)\n{seeding}(time.time_ns() % 2**31)"
    text = script(SMALL, batches=6, setup=setup, forward="self.body(nn.functional.dropout(x))")
    assert compared(gpu_lab, text, "optimizer.zero_grad()", "model.zero_grad()").verdict == "same"


def test_workers_that_start_in_each_epoch_survive_a_timing_run(gpu_lab):
    probe = gpu_lab.probe(script(SMALL, batches=6, epochs=8).replace("batch_size=8", "batch_size=8, num_workers=1"))
    comparison = probe.bench().comparison([], [planted(probe, "exact", "optimizer.zero_grad()", "model.zero_grad()")])
    comparison.add_pair()
    assert comparison.measurement().unit == "epoch"


def test_starting_cuda_does_not_make_a_gpu_job(gpu_lab):
    text = script(SMALL, device="cpu", batches=12, setup="torch.cuda.init()").replace("optim.SGD", "optim.Adam")
    probe = gpu_lab.probe(text)
    assert probe.evidence.on_cpu and probe.summary.peak_gpu_memory_bytes is None
    assert probe.findings("idle-accelerator")


def test_adam_on_a_gpu_is_not_said_to_go_tensor_by_tensor(gpu_lab):
    probe = gpu_lab.probe(script(SMALL, batches=12).replace("optim.SGD", "optim.Adam"))
    (finding,) = probe.findings("unfused-optimizer")
    assert "one tensor" not in finding.title
    probe.proven("unfused-optimizer")
