"""The CUDA paths, live. Only a GPU can run these. With ADVISOR_RECORD set to a folder, they save their evidence."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from advisor.testing import write
from cuda_scripts import PRODUCTS, RUNNING_SUM, SCRIPTS, SMALL, save_recording, script
from harness import advisor, snapshot

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU, and this machine has none")


def checked(folder, *options, **run_options):
    result = advisor("check", "--out", folder / "out", *options, "train.py", cwd=folder / "project", **run_options)
    if "isolation is not available here" in " ".join(result.stderr.split()):
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    report = json.loads((folder / "out" / "report.json").read_text())
    assert not [rule for rule in report["rules"] if rule["state"] == "error"]
    return report


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("amp", "products"),
        ("amp", "recurrent"),
        ("tf32", "products"),
        ("cudnn-benchmark", "convolutions"),
        ("cudnn-disabled", "cudnn-off"),
        ("pin-memory", "uploads"),
        ("host-sync", "reads"),
        ("idle-accelerator", "made-on-cpu"),
        ("idle-accelerator", "round-trip"),
        ("idle-accelerator", "unused-gpu"),
        ("batch-size", "launch-bound"),
        ("compile", "launch-bound"),
    ],
)
def test_the_patch_is_proven(lab, rule, name):
    probe = lab.probe(SCRIPTS[name])
    if folder := os.environ.get("ADVISOR_RECORD"):
        save_recording(probe.evidence, Path(folder, f"{name}.json.gz"))
    assert not probe.evidence.survey.faults
    if rule in ("amp", "tf32") and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU from Ampere on")
    probe.proven(rule)


@pytest.mark.parametrize("tier", ["overlay", "landlock", "mirror"])
def test_cuda_and_its_profiler_work_in_each_isolation(tmp_path, tier):
    project = write(tmp_path / "project", SCRIPTS["products"], model_pt=b"trained for a week")
    before = snapshot(project)
    report = checked(tmp_path, "--budget", 0, "--isolation", tier)
    assert snapshot(project) == before
    assert report["summary"]["gpu_busy_share"] > 0 and report["summary"]["peak_gpu_memory_bytes"] > 10**8


def with_its_batch_on_the_gpu(setup=""):
    setup += "\nkept = torch.randn(16, 512, 2048, device='cuda')"
    return script(PRODUCTS, shape=1, before="x = kept", setup=setup).replace("x = x.to(device)", "")


def test_work_that_is_only_queued_is_timed(lab):
    """Nothing in these steps waits for the GPU, so the host's clock alone sees a fraction of them."""
    probe = lab.probe(with_its_batch_on_the_gpu())
    assert probe.summary.step_ms > 0.8 * probe.evidence.gpu_profile.kernel_ms


def test_a_model_that_fills_the_card_is_timed_in_turn(tmp_path):
    ballast = "ballast = torch.empty(int(0.6 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device='cuda')"
    write(tmp_path / "project", with_its_batch_on_the_gpu(ballast))
    (trial,) = checked(tmp_path, "--budget", 40, "--select", "tf32")["trials"]
    assert trial["measurement"]["pairs"] and trial["gate"]["passed"], trial["reason"]


def test_without_cupti_kernel_rules_are_not_measured(lab):
    taken = """
import ctypes
cupti = ctypes.CDLL(next(line.split()[-1] for line in open("/proc/self/maps") if "libcupti" in line))
callback = ctypes.CFUNCTYPE(None)(lambda: None)
assert not cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), callback, None)  # it serves one client
"""
    probe = lab.probe(script(PRODUCTS, setup=taken))
    assert probe.summary.gpu_busy_share is None
    assert {probe.state(rule) for rule in ("amp", "tf32", "pin-memory")} == {"not measured"}


def test_the_preview_names_the_lines_that_a_gpu_waits_at(tmp_path):
    write(tmp_path / "project", script(SMALL, after=RUNNING_SUM, before="x = x[x[:, 0] > -9]"))
    real = checked(tmp_path, "--budget", 0)["profile"]["trace"]["gpu"]["blocking_calls"]
    (tmp_path / "out").rename(tmp_path / "real")
    preview = checked(tmp_path, "--budget", 0, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    said = " ".join(line for finding in preview["findings"] for line in finding["evidence"])
    lines = {call["site"]["line"] for call in real if call["site"]}
    assert len(lines) == 3 and all(f"train.py:{line}" in said for line in lines)


def test_ddp_over_nccl(tmp_path):
    """One rank, since NCCL wants a GPU for each."""
    group = 'torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)'
    wrapped = "model = nn.parallel.DistributedDataParallel(Net().to(device), find_unused_parameters=True)"
    write(tmp_path / "project", script(PRODUCTS, setup=group).replace("model = Net().to(device)", wrapped))
    assert {"amp", "tf32"} <= {finding["rule"] for finding in checked(tmp_path, "--budget", 0)["findings"]}


def test_a_model_is_profiled_without_a_script():
    program = """
import advisor, torch
other = torch.empty(10**8, device="cuda")
profile = advisor.profile(torch.nn.Linear(1000, 1000).cuda(), torch.ones(500, 1000, device="cuda"))
assert 8e6 < profile.peak_gpu_memory_bytes < 5e7 and profile.trace.gpu.kernel_ms > 0, profile.peak_gpu_memory_bytes
"""
    subprocess.run([sys.executable, "-c", program], check=True)
