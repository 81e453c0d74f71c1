"""The probe and the trials on a second card, with work of a known length: a lower bound, which no load breaks."""

import secrets

import pytest

from advisor.engine.outcomes import Candidate
from advisor.testing import Lab
from advisor.trials.search.attempts import Attempt, Budget
from advisor.trials.search.selection import Selection
from cards import launcher_in
from harness import planted

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stand_in")]

KERNEL_MS = 50
BATCH = 'torch.randn(16, 4, device="cuda:1")'
WAIT = "torch.cuda.synchronize(1)"
SCRIPT = f"""
    import ctypes, os, torch
    stubcuda = ctypes.CDLL(None)
    stubcuda.stubcuda_hold.restype = None
    ballast = torch.empty(10**9, dtype=torch.uint8, device="cuda:1")
    model = torch.nn.Linear(4, 1).to("cuda:1")
    model.weight.register_hook(lambda _: stubcuda.stubcuda_hold(1, {1000 * KERNEL_MS}))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        for step in range(8):
            x = {BATCH}
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            {WAIT}
"""


@pytest.fixture(scope="module")
def launcher(stand_in):
    with launcher_in(stand_in | {"STUBCUDA_CARDS": "2"}) as shared:
        yield shared


@pytest.fixture
def lab(launcher, tmp_path):
    return Lab(launcher, tmp_path)


def probed(lab, script=SCRIPT):
    probe = lab.probe(script)
    assert not probe.evidence.live.scouting.faults and not probe.evidence.survey.faults
    return probe


@pytest.fixture(scope="module")
def probe(launcher, tmp_path_factory):
    return probed(Lab(launcher, tmp_path_factory.mktemp("queued")))


def with_an_exclusive_card(probe):
    return planted(
        probe, "exact", "stubcuda = ", f"os.environ['STUBCUDA_EXCLUSIVE'] = {secrets.token_hex()!r}; stubcuda = "
    )


def test_the_card_in_use_is_the_one_described(probe):
    assert probe.evidence.gpu.name == "stubcuda 1 (not a GPU)"
    assert probe.summary.peak_gpu_memory_bytes == pytest.approx(10**9, rel=0.01)


def test_work_is_booked_where_it_is_queued_and_not_where_the_script_waits(probe):
    assert probe.evidence.profile.phases.backward_ms > 0.99 * KERNEL_MS
    survey, lines = probe.evidence.survey, probe.evidence.project.text("train.py").splitlines()
    (backward,) = (each for each in survey.lines if "loss.backward()" in lines[each.line - 1])
    assert 1000 * backward.seconds / survey.timed_steps > 0.99 * KERNEL_MS


@pytest.mark.parametrize("for_claim", [True, False])
def test_timing_covers_queued_work_and_never_waits_for_it(probe, for_claim, monkeypatch):
    monkeypatch.setattr("advisor.trials.search.bench.Bench._steps_tell_enough", lambda *_: True)
    never_waits = planted(probe, "exact", WAIT, "assert not stubcuda.stubcuda_waits(1)")
    comparison = probe.bench().comparison([], [never_waits], for_claim)
    comparison.add_pair()
    steps = 8 if for_claim else 1
    assert comparison.measurement().unit == ("epoch" if for_claim else "step")
    assert 1000 * sum(comparison.pairs[0][1].slices) > 0.9 * steps * KERNEL_MS


def test_a_card_that_serves_one_process_is_timed_in_turn(probe, monkeypatch):
    monkeypatch.setattr(probe.lab.launcher, "fits_two_runs", True)
    exclusive = with_an_exclusive_card(probe)
    bench, other = probe.bench(), planted(probe, "exact", "optimizer.zero_grad()", "model.zero_grad()")
    comparison = bench.comparison([exclusive], [exclusive, other])
    assert comparison.alternate
    comparison.add_pair()
    assert len(comparison.pairs) == 1 and not bench.comparison([], [other]).alternate


def test_a_model_that_fills_the_card_is_timed_in_turn(lab):
    probe = probed(lab, SCRIPT.replace("10**9", "5 * 10**9"))
    comparison = probe.bench().comparison([], [planted(probe, "exact", WAIT, "pass")])
    comparison.add_pair()
    assert not comparison.alternate and comparison.measurement().after_gpu_memory_bytes > 5 * 10**9


@pytest.mark.thorough
def test_kernels_that_do_not_repeat_let_a_good_fix_through_and_no_bad_one(lab):
    loader = "torch.utils.data.DataLoader(torch.randn(128, 4), 16, shuffle=True)"
    script = SCRIPT.replace("range(8)", loader).replace(BATCH, "step.to(1) * (1 + 1e-8 * sum(os.urandom(4)))")
    probe = probed(lab, script)
    bench = probe.bench()
    moved = bench.check([], planted(probe, "exact", "square().mean()", "square().mean() * 1.000005"))
    assert (moved.passed, moved.effect) == (True, "rounding"), moved.checks
    assert not bench.check([], planted(probe, "exact", "square().mean()", "square().mean() * 1.0005")).passed
    assert not bench.check([], planted(probe, "exact", "lr=0.01", "lr=0.012")).passed
    assert not bench.check([], planted(probe, "exact", "randn(128, 4)", "randn(128, 4) + 1e-6")).passed


def test_in_a_bundle_each_class_keeps_its_own_tolerance(probe):
    fixes = [
        planted(probe, "precision", "model(x)", "torch.autocast('cuda', torch.bfloat16)(model)(x).float()"),
        planted(probe, "rounding", "lr=0.01", "lr=0.012"),
    ]
    selection = Selection(probe.bench(), Budget(300), lambda _: None)
    selection._try_bundle([Attempt(Candidate(fix.effect, 0, [fix], 0.3), fix) for fix in fixes])
    assert selection.kept == fixes[:1]


def test_gate_runs_that_fail_side_by_side_are_made_alone(probe):
    bench = probe.bench()
    bench.gate.runs.at_once = 3
    exclusive = with_an_exclusive_card(probe)
    result = bench.check([exclusive], planted(probe, "exact", "optimizer.zero_grad()", "model.zero_grad()"))
    assert result.passed and bench.gate.runs.at_once == 1


def test_slices_cover_whole_rounds_of_workers_that_keep_up_only_for_now(lab):
    loader = "torch.utils.data.DataLoader(range(400), num_workers=3)"
    probe = probed(lab, SCRIPT.replace("range(8)", loader).replace(BATCH, "(step * torch.ones(4)).to(1)"))
    comparison = probe.bench().comparison([], [planted(probe, "exact", WAIT, "pass")])
    assert comparison.after.schedule.orders.loops[probe.evidence.plan.step].stride % 3 == 0
