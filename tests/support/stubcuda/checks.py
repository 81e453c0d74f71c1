"""What the stand-in card must get right. Run as `./with-stubcuda pytest checks.py`."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

MODELS = {
    "conv": (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8),
                                   nn.ReLU(True), nn.MaxPool2d(2), nn.ConvTranspose2d(8, 4, 2)), (4, 3, 12, 12)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0), (5, 4, 16)),
    "lstm": (lambda: nn.LSTM(8, 8, 2), (5, 4, 8)),
    "rnn": (lambda: nn.RNN(8, 8), (5, 4, 8)),
    "gru": (lambda: nn.GRU(8, 8), (5, 4, 8)),
}  # fmt: skip


def train(model, x, dtype=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cuda", init_scale=256, enabled=dtype == torch.float16)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled=bool(dtype)):
            out = model(x)
            out = out[0] if isinstance(out, tuple) else out
            loss = nn.functional.cross_entropy(out.flatten(1), torch.arange(len(x), device=x.device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    return loss.item()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "fused"), [(None, None), (torch.float16, True), (torch.bfloat16, None)])
def test_training_matches_the_cpu(name, dtype, fused):
    torch.manual_seed(0)
    model, x = MODELS[name][0](), torch.randn(MODELS[name][1])
    on_card = train(copy.deepcopy(model).cuda(), x.cuda(), dtype, fused=fused)
    assert on_card == pytest.approx(train(model, x), rel=2e-2 if dtype else 1e-3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_match_the_cpu(kind):
    model, x = kind(8, 8), nn.utils.rnn.pack_sequence([torch.randn(5, 8), torch.randn(3, 8)])
    expected = model(x)[0].data
    assert torch.allclose(model.cuda()(x.to("cuda"))[0].data.cpu(), expected, atol=1e-5)


def test_a_second_card_has_its_own_memory():
    program = "import torch; x = torch.ones(4, device='cuda:1') * 2; print(x, torch.cuda.memory_allocated(0))"
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"STUBCUDA_CARDS": "2"})
    assert printed == b"tensor([2., 2., 2., 2.], device='cuda:1') 0\n"


def test_memory_is_counted_and_runs_out():
    before = torch.cuda.memory_allocated()
    kept = torch.ones(2**18, device="cuda") * 2
    assert torch.cuda.memory_allocated() - before == kept.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**40, device="cuda")


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_the_card_has_its_own_randomness():
    host = torch.get_rng_state()
    with torch.random.fork_rng([0]):
        first = torch.rand(4, device="cuda")
    assert first.equal(torch.rand(4, device="cuda")) and not first.equal(torch.rand(4, device="cuda"))
    assert host.equal(torch.get_rng_state())


def test_tf32_rounds():
    x = torch.randn(64, 64, device="cuda")
    exact = x @ x
    torch.backends.cuda.matmul.allow_tf32 = True
    rounded = x @ x
    torch.backends.cuda.matmul.allow_tf32 = False
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 1e-3


@pytest.mark.parametrize("wait", ["x.sum().item()", "x.cpu()", "x[x > 0]", "x[[0, 1]]", "torch.ones(2).cuda()"])
def test_sync_debug_mode(wait):
    x = torch.ones(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        x + torch.ones(4).pin_memory().to("cuda", non_blocking=True)
        with pytest.raises(RuntimeError, match="synchronizing"):
            eval(wait)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_profiler_sees_kernels_copies_and_waits(tmp_path):
    with torch.profiler.profile() as profiler:
        x = torch.ones(64, 64).cuda()
        (x @ x).sum().item()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"stub_gemm_f32", "Memcpy HtoD (Pageable -> Device)", "cudaStreamSynchronize"} <= names


def test_no_fork_survives_the_start_of_cuda():
    program = "import os, torch; torch.cuda.init(); os.fork() or torch.ones(1).cuda(); os.wait()"
    assert (
        "re-initialize CUDA" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )
