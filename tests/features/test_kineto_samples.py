"""The reader against public GPU traces, whose figures were computed independently."""

import json
import os
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from pytest import approx

from advisor.features.kineto import read_traces
from advisor.features.kineto.events import load_events
from advisor.features.kineto.intervals import Intervals
from advisor.features.kineto.launches import join_launches
from advisor.features.kineto.syncs import SYNCHRONOUS
from advisor.model.trace import TraceProfile

FOLDER = Path(os.environ.get("ADVISOR_TRACES", ""))
AVAILABLE = "ADVISOR_TRACES" in os.environ and (FOLDER / "expected.json").exists()
EXPECTED = json.loads((FOLDER / "expected.json").read_text())["files"] if AVAILABLE else {}

pytestmark = pytest.mark.skipif(not AVAILABLE, reason="ADVISOR_TRACES names no folder of GPU traces with expected.json")


@cache
def profile(prefix: str) -> TraceProfile:
    (path,) = FOLDER.glob(f"{prefix}*")
    return read_traces([path])


def count_and_ms(table):
    return [len(table), approx(table.duration.sum() / 1000, abs=2e-3)]


@pytest.mark.parametrize("name", EXPECTED)
def test_profile_agrees(name):
    expected, found = EXPECTED[name], profile(name)
    if expected["steps"]:
        assert (found.steps, found.step_ms) == (expected["steps"], approx(expected["mean_step_ms"], abs=1e-3))
    else:
        assert found.step_source != "ProfilerStep"
    assert found.device.name == expected["device"]
    assert found.device.platform == ("rocm" if "rocm" in name else "cuda")
    assert found.window_ms == approx(expected["window_ms"], abs=1e-3)
    assert found.gpu_busy_share == approx(expected["gpu_busy_share"], abs=1e-4)
    loader = expected["dataloader"]
    assert found.loader_wait_share == (approx(loader["share"], abs=1e-4) if loader else None)
    assert (found.communication is not None) == (expected["nccl"]["count"] > 0)

    shares = Counter()
    for math in found.gpu.math:
        shares["attention" if math.kind == "attention" else math.precision] += math.share
    for key in {*shares, *expected["kernel_share_by_name"]}:
        assert shares[key] == approx(expected["kernel_share_by_name"].get(key, 0), abs=0.03), key

    assert sum(part or 0 for part in found.gpu.idle.model_dump().values()) == approx(found.gpu.idle_ms, abs=1e-3)
    assert all(call.idle_after_ms <= call.blocked_ms + 1e-6 for call in found.gpu.blocking_calls)
    assert len(found.model_dump_json()) < 60_000


@pytest.mark.parametrize("name", EXPECTED)
def test_whole_trace_totals_agree(name):
    """The profile leaves out what lies outside the steps, so these are checked on the events."""
    expected, events = EXPECTED[name], load_events(FOLDER / name)
    launches = join_launches(events)
    work = launches.work
    assert Intervals.of(work).total / 1000 == approx(expected["gpu_busy_ms"], abs=2e-3)
    launched = Intervals.of(work[launches.call >= 0]).total / 1000
    assert launched == approx(expected["gpu_busy_ms_launched_only"], abs=2e-3)
    assert count_and_ms(work[~work.named("Mem(cpy|set)")]) == [expected["kernels"], expected["kernel_ms"]]
    reads = launches[work.named("Memcpy DtoH.*Pageable") & (launches.call >= 0)].calls
    tables = {
        "nccl": work.only("nccl"),
        "sync": events.runtime.only(SYNCHRONOUS),
        "blocking_async_dtoh": reads[~reads.named(SYNCHRONOUS)],
    }
    for key, table in tables.items():
        assert count_and_ms(table) == [expected[key]["count"], expected[key]["ms"]], key
    for memory, totals in expected["htod"].items():
        uploads = work.only(rf"Memcpy HtoD \({'Host' if memory == 'unknown' else memory.title()}")
        assert count_and_ms(uploads) == [totals["count"], totals["ms"]]
        assert uploads.size.clip(min=0).sum() == totals["bytes"]


def test_loader_bound_covers_the_gain_from_workers():
    before, after = profile("v100_resnet50_fp32_loader"), profile("v100_resnet50_fp32_workers4")
    assert before.loader_wait_ms >= before.gpu.idle.loader_ms >= before.step_ms - after.step_ms
    assert (before.loader_workers, after.loader_workers) == (False, True)
    assert before.gpu.pageable_upload_ms == approx(11.492 / 6, abs=1e-3)


def test_wait_of_a_download_is_found_in_the_copy_and_is_no_saving():
    found = profile("a100_recsys")
    calls = found.gpu.blocking_calls
    assert sum(call.calls for call in calls) * found.steps == 75
    assert (calls[0].kind, calls[0].call) == ("read", "cudaMemcpyAsync")
    assert calls[0].blocked_ms * found.steps == approx(758.4, abs=3)
    assert calls[0].idle_after_ms < calls[0].blocked_ms / 10


def test_closing_sync_is_not_the_loops():
    assert profile("mi300x").gpu.blocking_calls == []


def test_optimizer_marks_steps_where_the_profiler_does_not():
    assert (profile("volta").steps, profile("volta").step_source) == (6, "Optimizer.step")
    assert profile("b200").steps is None


@pytest.mark.parametrize("prefix", ["b200", "a100_resnet_ddp"])
def test_launch_bound_traces_say_so(prefix):
    assert profile(prefix).gpu.idle.launch_ms > 0.9 * profile(prefix).gpu.idle_ms


def test_stacks_name_user_code_and_modules():
    assert str(profile("v100_resnet50_fp32_loader").gpu.blocking_calls[0].site) == "resnet50_profiler_api.py:44"
    assert profile("h100").gpu.blocking_calls[0].site.file.startswith("moca/")
    assert profile("h100").gpu.modules[0].name.startswith("Owlv2Attention")


def test_rocm_copies_are_neither_pinned_nor_pageable():
    gpu = profile("mi250").gpu
    assert (gpu.pageable_upload_ms, gpu.pinned_upload_ms, gpu.copies[0].bytes) == (None, None, None)


def test_balanced_ranks_have_no_straggler():
    found = read_traces(sorted(FOLDER.glob("multirank128*")))
    assert ([rank.rank for rank in found.ranks], found.world_size, found.straggler) == ([0, 1], 128, None)
