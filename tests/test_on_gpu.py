"""The CUDA paths, live: on the machine's GPU, or else on the stand-in card.

With ADVISOR_RECORD set to a folder, the tests of the fixes save their evidence.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from advisor.testing import Lab, write
from cards import HAS_GPU, STUBCUDA, launcher_in, needs_a_real_gpu
from cuda_scripts import PRODUCTS, ROWS, RUNNING_SUM, SCRIPTS, SMALL, WIDTH, card_with, save_recording, script, sized
from harness import advisor, snapshot

pytestmark = pytest.mark.slow


def checked(folder, environment, *options):
    result = advisor("check", "--out", folder / "out", *options, "train.py", cwd=folder / "project", env=environment)
    if "isolation is not available here" in " ".join(result.stderr.split()):
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    report = json.loads((folder / "out" / "report.json").read_text())
    assert not [rule for rule in report["rules"] if rule["state"] == "error"]
    return report


@pytest.mark.thorough
def test_the_stand_in_passes_its_own_checks(stand_in):
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", STUBCUDA / "checks.py"]
    result = subprocess.run(command, env=stand_in, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("products", ["amp", "tf32"]),
        ("recurrent", ["amp"]),
        ("convolutions", ["cudnn-benchmark"]),
        ("cudnn-off", ["cudnn-disabled"]),
        ("uploads", ["pin-memory"]),
        ("reads", ["host-sync"]),
        ("made-on-cpu", ["idle-accelerator"]),
        ("round-trip", ["idle-accelerator"]),
        ("unused-gpu", ["idle-accelerator"]),
        ("launch-bound", ["batch-size"]),
        pytest.param("launch-bound", ["compile"], marks=needs_a_real_gpu),
    ],
    ids=lambda each: "+".join(each) if isinstance(each, list) else each,
)
def test_the_patch_is_proven(gpu_lab, name, rules, monkeypatch):
    if not HAS_GPU:  # how long the stand-in idles after a wait is up to the machine's load
        monkeypatch.setattr("advisor_rules.host.host_sync.SMALLEST_SHARE", 1e-9)
    probe = gpu_lab.probe(SCRIPTS[name])
    if folder := os.environ.get("ADVISOR_RECORD"):
        save_recording(probe.evidence, Path(folder, f"{name}.json.gz"))
    assert not probe.evidence.survey.faults
    for rule in rules:
        if rule in ("amp", "tf32") and HAS_GPU and torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("needs a GPU from Ampere on")
        write(gpu_lab.folder, SCRIPTS[name])
        probe.proven(rule)


def test_a_sum_that_keeps_each_steps_graph_is_detached(gpu_lab):
    text = script(SMALL, after="total += loss", batches=12).replace("print(epoch, total)", "print(f'{total:.4f}')")
    assert "total += loss.detach()" in gpu_lab.probe(text).proven("retained-graph")


@pytest.mark.parametrize("tier", ["overlay", "landlock", "mirror"])
@pytest.mark.thorough(after=1)
def test_cuda_and_its_profiler_work_in_each_isolation(card, tmp_path, tier):
    project = write(tmp_path / "project", SCRIPTS["products"], model_pt=b"trained for a week")
    before = snapshot(project)
    report = checked(tmp_path, card, "--budget", 0, "--isolation", tier)
    assert snapshot(project) == before
    assert report["summary"]["gpu_busy_share"] > 0 and report["summary"]["peak_gpu_memory_bytes"] > 4 * WIDTH**2


def with_its_batch_on_the_gpu(setup="", **changes):
    setup += f"\nkept = torch.randn(16, {ROWS}, {WIDTH}, device='cuda')"
    return script(PRODUCTS, shape=1, before="x = kept", setup=setup, **changes).replace("x = x.to(device)", "")


@pytest.mark.thorough
def test_a_gpu_that_the_host_never_waits_for_is_busy_and_not_launch_bound(gpu_lab):
    """The host is far ahead, so most of the profiled steps' kernels run after the host has left those steps."""
    probe = gpu_lab.probe(with_its_batch_on_the_gpu(card=card_with(slowdown=12), epochs=2))
    gpu = probe.evidence.gpu_profile
    assert gpu.busy_ms > 0.99 * gpu.kernel_ms > 4 * gpu.idle_ms
    assert not HAS_GPU or probe.summary.step_ms > 0.8 * gpu.kernel_ms


@pytest.mark.thorough
def test_a_model_that_fills_the_card_is_timed_in_turn_and_its_patch_proved(gpu_lab):
    ballast = "ballast = torch.empty(int(0.6 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device='cuda')"
    probe = gpu_lab.probe(with_its_batch_on_the_gpu(ballast, **sized({}, {"batches": 4})))
    comparison = probe.bench().comparison([], [probe.fix("tf32")])
    comparison.add_pair()
    assert comparison.logs and not comparison.alternate
    assert "allow_tf32 = True" in probe.proven("tf32")


def test_without_cupti_kernel_rules_are_not_measured(gpu_lab):
    taken = """
import ctypes
cupti = ctypes.CDLL(next(line.split()[-1] for line in open("/proc/self/maps") if "libcupti" in line))
callback = ctypes.CFUNCTYPE(None)(lambda: None)
assert not cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), callback, None)  # it serves one client
"""
    probe = gpu_lab.probe(script(PRODUCTS, setup=sized(taken, ""), card=card_with(cupti=0)))
    assert probe.summary.gpu_busy_share is None
    for rule in ("amp", "tf32", "pin-memory", "batch-size", "compile"):
        assert probe.state(rule) == "not measured", rule


WAITS = """
        kept = x[x[:, 0] > -9]
        if loss > 1e9:
            break
        text = f"{loss:.3f}"
        best = x.argmax(1).tolist()
        rows = x[[0, 1]]
        found = x.nonzero()
        kinds = x[0].unique()
        array = x.cpu().numpy()
        made = torch.tensor([1.0, 2.0], device=device)
        same = torch.equal(x, x)
        free = x.masked_fill(x < 0, 0).sum().detach() * 2
        shape = x.shape[0] + len(x)
        ahead = torch.ones(2).pin_memory().to(device, non_blocking=True)
        chosen = torch.where(x > 0, x, 0)
"""
WITH_SYNC_WARNINGS = """
import runpy, traceback, warnings, torch

def show(message, *_):
    lines = [frame.lineno for frame in traceback.extract_stack() if frame.filename == "train.py"]
    if lines and "called a synchronizing" in str(message):
        print("waits at", lines[-1])

warnings.simplefilter("always")
warnings.showwarning = show
torch.cuda.set_sync_debug_mode("warn")
runpy.run_path("train.py")
"""


@pytest.mark.thorough
def test_the_preview_names_the_lines_that_a_gpu_waits_at(card, gpu_lab):
    """Three witnesses: torch's sync debug mode, the profile of a run on the card, and a preview without the card."""
    text = script(SMALL, after=RUNNING_SUM + WAITS, batches=8)
    on_card = gpu_lab.probe(text)
    said = subprocess.check_output([sys.executable, "-c", WITH_SYNC_WARNINGS], cwd=gpu_lab.folder, env=card, text=True)
    warned = {int(line) for line in re.findall(r"^waits at (\d+)$", said, re.MULTILINE)}
    in_steps = range(text.count("\n", 0, text.index("x = x.to(device)")) + 1, text.count("\n", 0, text.index("print(")))
    with launcher_in(card | {"CUDA_VISIBLE_DEVICES": ""}) as without_a_card:
        preview = Lab(without_a_card, gpu_lab.folder).probe().evidence.survey.preview
    previewed = {each.site.line for each in (*preview.syncs, *preview.uploads) if not each.pinned}
    profiled = {call.site.line for call in on_card.evidence.gpu_profile.blocking_calls if call.site}
    assert len(profiled) == 12 and previewed == profiled == warned & set(in_steps)


@needs_a_real_gpu
def test_ddp_over_nccl(card, tmp_path):
    """One rank, since NCCL wants a GPU for each."""
    group = 'torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)'
    wrapped = "model = nn.parallel.DistributedDataParallel(Net().to(device), find_unused_parameters=True)"
    write(tmp_path / "project", script(PRODUCTS, setup=group).replace("model = Net().to(device)", wrapped))
    assert {"amp", "tf32"} <= {finding["rule"] for finding in checked(tmp_path, card, "--budget", 0)["findings"]}


def test_a_model_is_profiled_without_a_script(card):
    program = """
import advisor, torch
other = torch.empty(10**8, device="cuda")
profile = advisor.profile(torch.nn.Linear(1000, 1000).cuda(), torch.ones(500, 1000, device="cuda"))
assert 8e6 < profile.peak_gpu_memory_bytes < 5e7 and profile.trace.gpu.kernel_ms > 0, profile.peak_gpu_memory_bytes
"""
    subprocess.run([sys.executable, "-c", program], env=card, check=True)
