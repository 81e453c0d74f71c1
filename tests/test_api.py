"""The Python API, as a user's program calls it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import advisor
from advisor.model.report import Report
from advisor.testing import write
from harness import ROOT

pytestmark = pytest.mark.slow

SAVED = ROOT / "tests" / "data" / "report-v1"
WASTEFUL = """
    import gc
    import sys

    import torch

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=float(sys.argv[1]))
    for step in range(5000):
        optimizer.zero_grad()
        model(torch.ones(4, 8)).square().mean().backward()
        optimizer.step()
        gc.collect()
"""


def test_check_apply_undo_and_load(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, WASTEFUL))
    original, said = Path("train.py").read_bytes(), []
    result = advisor.check("train.py", [0.01], budget=60, select=["forced-cleanup"], progress=said.append)
    assert said and result.speedup.low > 1 and result.peak_memory_bytes > 10**7
    assert result.recommended.phases_after.other_ms < result.profile.phases.other_ms
    assert advisor.load() == advisor.load(result.folder / "report.json") == result
    assert result.model_dump(mode="json") == json.loads((result.folder / "report.json").read_bytes())

    assert "-    gc.collect()" in advisor.apply(result, dry_run=True).diff
    assert Path("train.py").read_bytes() == original
    assert advisor.apply(result).files == ["train.py"]
    assert Path("train.py").read_bytes() != original
    assert advisor.undo() == ["train.py"]
    assert Path("train.py").read_bytes() == original


def test_a_saved_run_loads_whole():
    result = advisor.load(SAVED)
    assert result.speedup.estimate > 1 and result.peak_gpu_memory_bytes is None and result.folder == SAVED


def test_analyze_trace(tmp_path):
    with torch.profiler.profile() as profiler:
        torch.ones(64, 64) @ torch.ones(64, 64)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    result = advisor.analyze_trace(tmp_path / "trace.json", out=tmp_path / "out")
    assert "aten::mm" in [operator.name for operator in result.profile.trace.operators]
    assert result.speedup is None and (result.folder / "report.html").exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: advisor.check("missing.py"), "Cannot read missing.py"),
        (lambda: advisor.check(__file__, "--lr 1"), "takes a list"),
        (lambda: advisor.check(__file__, budget=-1), "budget"),
        (lambda: advisor.check(__file__, isolation="none"), "isolation"),
        (lambda: advisor.load("missing"), "Cannot read the report"),
        (lambda: advisor.analyze_trace(), "at least one"),
        (lambda: advisor.profile(print, 1), "torch.nn.Module"),
        (lambda: advisor.profile(nn.ReLU(), torch.ones(1), backward=True), "trainable"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(advisor.AdvisorError, match=message):
        call()


def test_profile_counts_memory_and_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(1000, 1000), nn.BatchNorm1d(1000), nn.Dropout())
    example = torch.randn(500, 1000)
    state, stream = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    forward = advisor.profile(model, example, steps=2)
    both = advisor.profile(model, {"input": example}, backward=True, steps=2)

    weights, activation = 4_000_000, 2_000_000
    assert weights + 3 * activation < forward.peak_memory_bytes < weights + 6 * activation < both.peak_memory_bytes
    assert forward.peak_gpu_memory_bytes is None and len(forward.step_samples_ms) == 2
    first = next(module for module in forward.modules if module.name == "model.0")
    assert (first.calls, first.output_shape, first.parameters) == (1, [500, 1000], 1_001_000)
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(stream, torch.get_rng_state()) and not nn.modules.module._global_forward_hooks


def test_check_is_a_plain_function_and_needs_no_torch():
    program = """
import advisor, inspect, sys
from advisor import check
assert inspect.isfunction(check) and advisor.check is check and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "line",
    [
        "from advisor.engine import Cost, Declined, Evidence, Fix, NotApplicable, NotMeasured, Problem, Rule, rule",
        "from advisor.analysis import Assumption, DifferentiatedOnce, Place, Program, SetOnce, require",
        "from advisor.patching import edits",
        "from advisor.model.recording import Loader, Survey",
        "from advisor.model.report import Report",
        "from advisor.engine.pages import catalogue",
        "from advisor.cli import main",
        "from advisor.probe.collector import Collector, Event, Site",
    ],
)
def test_a_documented_path_can_be_the_first_import(line):
    subprocess.run([sys.executable, "-c", line], check=True)


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs" / "report.schema.json").read_bytes())
    current = Report.model_json_schema()
    assert {name: sorted(part["properties"]) for name, part in (published["$defs"] | {"": published}).items()} == {
        name: sorted(part["properties"]) for name, part in (current["$defs"] | {"": current}).items()
    }, "Regenerate it: see CONTRIBUTING.md."
