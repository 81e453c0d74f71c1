"""The probe and the trials on cards whose work is only time. Queued time is a lower bound, which no load can break."""

import secrets
import sys

import pytest
import torch

from advisor.engine.outcomes import Candidate
from advisor.testing import Lab
from advisor.trials.search.attempts import Attempt, Budget
from advisor.trials.search.selection import Selection
from harness import TESTS, planted

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or sys.platform != "linux", reason="the simulated cards stand in for real ones, on Linux"
)

KERNEL_MS = 50
SCRIPT = f"""
    import os, sys, torch
    sys.path.append("site-packages")
    import simulated_gpu as gpu

    gpu.start(1)
    model = torch.nn.Linear(4, 1)
    model.weight.register_hook(lambda _: gpu.launch({KERNEL_MS / 1000}))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        for step in range(8):
            x = torch.randn(16, 4)
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            gpu.wait()
"""


def probed(lab, script=SCRIPT):
    (lab.folder / "site-packages").mkdir()
    (lab.folder / "site-packages" / "simulated_gpu.py").write_bytes((TESTS / "support/simulated_gpu.py").read_bytes())
    probe = lab.probe(script)
    assert not probe.evidence.live.scouting.faults and not probe.evidence.survey.faults
    return probe


@pytest.fixture(scope="module")
def probe(launcher, tmp_path_factory):
    return probed(Lab(launcher, tmp_path_factory.mktemp("simulated")))


def test_the_card_in_use_is_the_one_described(probe):
    assert probe.evidence.gpu.name == "Simulated 1"
    assert probe.summary.peak_gpu_memory_bytes == 10**9


def test_work_is_booked_where_it_is_queued_and_not_where_the_script_waits(probe):
    assert probe.evidence.profile.phases.backward_ms > 0.99 * KERNEL_MS
    survey, lines = probe.evidence.survey, probe.evidence.project.text("train.py").splitlines()
    (backward,) = (each for each in survey.lines if "loss.backward()" in lines[each.line - 1])
    assert 1000 * backward.seconds / survey.timed_steps > 0.99 * KERNEL_MS


def test_without_kernel_events_nothing_about_kernels_is_claimed(probe):
    assert probe.summary.gpu_busy_share is None
    for rule in ("amp", "tf32", "pin-memory", "batch-size", "compile"):
        assert probe.state(rule) == "not measured", rule


@pytest.mark.parametrize("for_claim", [True, False])
def test_timing_covers_queued_work_and_never_waits_for_it(probe, for_claim, monkeypatch):
    monkeypatch.setattr("advisor.trials.search.bench.Bench._steps_tell_enough", lambda *_: True)
    never_waits = planted(probe, "exact", "gpu.wait()", "assert not gpu.cards[1].waits")
    comparison = probe.bench().comparison([], [never_waits], for_claim)
    comparison.add_pair()
    steps = 8 if for_claim else 1
    assert comparison.measurement().unit == ("epoch" if for_claim else "step")
    assert 1000 * sum(comparison.pairs[0][1].slices) > 0.9 * steps * KERNEL_MS


def test_a_card_that_serves_one_process_is_timed_in_turn(probe, monkeypatch):
    monkeypatch.setattr(probe.lab.launcher, "fits_two_runs", True)
    exclusive = planted(probe, "exact", "gpu.start(1)", f"gpu.start(1, exclusive={secrets.token_hex()!r})")
    bench, other = probe.bench(), planted(probe, "exact", "optimizer.zero_grad()", "model.zero_grad()")
    comparison = bench.comparison([exclusive], [exclusive, other])
    assert comparison.alternate
    comparison.add_pair()
    assert len(comparison.pairs) == 1 and not bench.comparison([], [other]).alternate


def test_a_model_that_fills_the_card_is_timed_in_turn(lab):
    probe = probed(lab, SCRIPT.replace("gpu.start(1)", "gpu.start(1, holds=10**10)"))
    comparison = probe.bench().comparison([], [planted(probe, "exact", "gpu.wait()", "pass")])
    comparison.add_pair()
    assert not comparison.alternate and comparison.measurement().after_gpu_memory_bytes == 10**10


def test_kernels_that_do_not_repeat_let_a_good_fix_through_and_no_bad_one(lab):
    loader = "torch.utils.data.DataLoader(torch.randn(128, 4), 16, shuffle=True)"
    script = SCRIPT.replace("range(8)", loader).replace("torch.randn(16, 4)", "step * (1 + 1e-8 * sum(os.urandom(4)))")
    probe = probed(lab, script)
    bench = probe.bench()
    moved = bench.check([], planted(probe, "exact", "square().mean()", "square().mean() * 1.000005"))
    assert (moved.passed, moved.effect) == (True, "rounding"), moved.checks
    assert not bench.check([], planted(probe, "exact", "square().mean()", "square().mean() * 1.0005")).passed
    assert not bench.check([], planted(probe, "exact", "lr=0.01", "lr=0.012")).passed
    assert not bench.check([], planted(probe, "exact", "randn(128, 4)", "randn(128, 4) + 1e-6")).passed


def test_in_a_bundle_each_class_keeps_its_own_tolerance(probe):
    fixes = [
        planted(probe, "precision", "model(x)", "torch.autocast('cpu')(model)(x).float()"),
        planted(probe, "rounding", "lr=0.01", "lr=0.012"),
    ]
    ladder = Selection(probe.bench(), Budget(300), lambda _: None)
    ladder._try_bundle([Attempt(Candidate(fix.effect, 0, [fix], 0.3), fix) for fix in fixes])
    assert ladder.kept == fixes[:1]


def test_gate_runs_that_fail_side_by_side_are_made_alone(probe):
    bench = probe.bench()
    bench.gate.runs.at_once = 3
    exclusive = planted(probe, "exact", "gpu.start(1)", f"gpu.start(1, exclusive={secrets.token_hex()!r})")
    result = bench.check([exclusive], planted(probe, "exact", "optimizer.zero_grad()", "model.zero_grad()"))
    assert result.passed and bench.gate.runs.at_once == 1


def test_slices_cover_whole_rounds_of_workers_that_keep_up_only_for_now(lab):
    loader = "torch.utils.data.DataLoader(range(400), num_workers=3)"
    probe = probed(lab, SCRIPT.replace("range(8)", loader).replace("torch.randn(16, 4)", "step * torch.ones(4)"))
    comparison = probe.bench().comparison([], [planted(probe, "exact", "gpu.wait()", "pass")])
    assert comparison.after.schedule.orders.loops[probe.evidence.plan.step].stride % 3 == 0
