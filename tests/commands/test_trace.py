import os
from functools import cache
from pathlib import Path

import pytest

from advisor.commands.invocation import Invocation
from advisor.commands.trace import run_trace
from advisor.engine import Evidence
from advisor.engine.discovery import choose
from advisor.engine.outcomes import diagnose
from advisor.features.kineto import read_traces
from advisor.inputs.settings import CheckSettings
from advisor.model.base import AdvisorError
from advisor.model.profile import Profile
from advisor.model.report import Environment
from advisor.model.trace import Backends, RankProfile, Straggler, TraceProfile
from advisor.store import folders
from advisor_reports import verdict, wording

FOLDER = Path(os.environ.get("ADVISOR_TRACES", ""))
needs_traces = pytest.mark.skipif(
    "ADVISOR_TRACES" not in os.environ or not (FOLDER / "expected.json").exists(),
    reason="ADVISOR_TRACES names no folder of GPU traces with expected.json",
)

GPU_RULES = {
    "amp",
    "tf32",
    "cudnn-benchmark",
    "cudnn-disabled",
    "pin-memory",
    "idle-accelerator",
    "batch-size",
    "straggler",
}
FINDINGS = {
    "a100_recsys": {"amp"},
    "a100_resnet": {"amp"},
    "b200": set(),
    "h100": set(),
    "mi250": set(),
    "mi300x": set(),
    "multirank128_sampled_rank0": {"amp"},
    "multirank128_sampled_rank1": {"amp"},
    "v100_ddp": {"amp", "batch-size"},
    "v100_resnet50_fp32_loader": {"amp", "pin-memory"},
    "v100_resnet50_fp32_workers4": {"amp", "pin-memory"},
    "volta": {"amp"},
}


@cache
def profile(prefix):
    return read_traces(list(FOLDER.glob(f"{prefix}*")))


def diagnosis(trace, *rules):
    return diagnose(choose(rules, []), Evidence(Environment(), Profile(trace=trace)))


@needs_traces
@pytest.mark.parametrize("prefix", FINDINGS)
def test_findings_fit_the_trace(prefix):
    found = diagnosis(profile(prefix))
    assert [outcome for outcome in found.outcomes if outcome.state == "error"] == []
    assert {finding.rule for finding in found.findings} & GPU_RULES == FINDINGS[prefix]
    assert all(finding.cost.is_bound for finding in found.findings if finding.cost.share)


@needs_traces
@pytest.mark.parametrize(
    ("prefix", "first", "cause"),
    [
        ("v100_resnet50_fp32_loader", "loader-stall", "44% idle, mostly waiting for the loader"),
        ("a100_resnet", "compile", "76% idle, mostly waiting for the host to launch work"),
        ("v100_resnet50_fp32_workers4", "amp", "28% idle, "),
    ],
)
def test_a_trace_leads_with_its_cause(tmp_path, prefix, first, cause):
    report, _ = run_trace(list(FOLDER.glob(f"{prefix}*")), Invocation(CheckSettings(), tmp_path / "out"))
    assert cause in verdict.headline(report).title
    assert report.findings[0].rule == wording.cases(report)[0].finding.rule == first


@needs_traces
def test_fallback_kernels_point_to_cudnn():
    trace = profile("v100_resnet50_fp32_workers4")
    gpu = trace.gpu.model_copy(update={"backends": Backends(conv="native", native_ms=60)})
    assert diagnosis(trace.model_copy(update={"gpu": gpu}), "cudnn-disabled").findings


@needs_traces
def test_several_ranks_give_one_report(tmp_path):
    report, folder = run_trace(sorted(FOLDER.glob("multirank*")), Invocation(CheckSettings(), tmp_path / "out"))
    assert folders.load(folder).kind == "trace"
    assert (folder / "report.html").exists()
    assert (report.summary.steps, report.summary.loader_wait_share, report.recommended) == (2, None, None)
    assert next(outcome.state for outcome in report.rules if outcome.rule == "straggler") == "passed"


def test_a_foreign_file_leaves_no_report(tmp_path):
    (tmp_path / "other.json").write_text('{"name": "value"}')
    with pytest.raises(AdvisorError):
        run_trace([tmp_path / "other.json"], Invocation(CheckSettings(), tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_the_straggler_is_named_with_its_phase():
    ranks = [
        RankProfile(
            rank=rank, step_ms=100, loader_wait_ms=wait, gpu_busy_share=1, compute_ms=50, communication_ms=45 - wait
        )
        for rank, wait in enumerate((0, 40))
    ]
    late = Straggler(rank=1, phase="loader", wait_ms=40, share=0.4)
    (finding,) = diagnosis(TraceProfile(step_ms=100, ranks=ranks, straggler=late), "straggler").findings
    assert "Rank 1" in finding.title
    assert "batches" in finding.evidence[1]
    assert finding.cost.ms_per_step == 40


def test_one_rank_of_many_cannot_show_a_straggler():
    assert diagnosis(TraceProfile(world_size=8), "straggler").outcomes[0].state == "not measured"
