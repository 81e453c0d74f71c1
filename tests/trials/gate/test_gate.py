"""The gate itself must refuse bad patches, whatever class they claim."""

from dataclasses import replace

import pytest

from advisor.engine.outcomes import Candidate
from advisor.testing import Lab
from advisor.trials.search.bundles import as_one_fix
from advisor.trials.search.search import Search
from harness import planted

pytestmark = pytest.mark.slow

SCRIPT = """
    import time
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, Dataset

    class Noisy(Dataset):
        def __len__(self):
            return 256

        def __getitem__(self, index):
            x = torch.full((8,), index / 256) + 0.1 * torch.randn(8)
            return x, x.sum(0, keepdim=True)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 1)

        def forward(self, x):
            return self.head(self.body(x).relu())

    def unused():
        return 1

    torch.manual_seed(0)
    model = Net()
    loader = DataLoader(Noisy(), batch_size=8, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 20)
    for epoch in range(30):
        for x, y in loader:
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            loss.backward()
            optimizer.step()
        scheduler.step()
        with torch.no_grad():
            errors = [model(torch.full((2, 8), value)).abs().mean() for value in (0.1, 0.5, 0.9)]
        print(f"epoch {epoch} error {sum(errors) / len(errors):.4f}")
        torch.save(model.state_dict(), "last.pt")
    flat = model.body.weight.view(-1)
"""


@pytest.fixture(scope="module")
def probe(launcher, tmp_path_factory):
    return Lab(launcher, tmp_path_factory.mktemp("gate")).probe(SCRIPT)


@pytest.fixture(scope="module")
def bench(probe):
    return probe.bench()


REPLACING = "sampler=torch.utils.data.RandomSampler(range(256), replacement=True)"
SEEDED = "torch.randn(8, generator=torch.Generator().manual_seed(index))"
SAME_SEED = "shuffle=True, num_workers=2, worker_init_fn=lambda _: torch.manual_seed(0)"
AUTOCAST = "torch.autocast('cpu').__enter__()\nfor epoch"
RENAMED = "{f'net.{key}': value for key, value in model.state_dict().items()}"
STRIDED = "model = Net()\nmodel.body.weight.data = model.body.weight.data.t().contiguous().t()"
BAD = {
    "duplicated samples": ("random-stream", "shuffle=True", REPLACING, "Samples"),
    "no more shuffling": ("random-stream", "shuffle=True", "shuffle=False", "Samples"),
    "dropped samples": ("random-stream", "return 256", "return 200", "Samples"),
    "frozen augmentation": ("random-stream", "torch.randn(8)", SEEDED, "Samples"),
    "workers with one seed": ("random-stream", "shuffle=True", SAME_SEED, "Samples"),
    "a cut gradient": ("rounding", "self.body(x).relu()", "self.body(x).relu().detach()", "Same result"),
    "a cut gradient, called precision": (
        "precision",
        "self.body(x).relu()",
        "self.body(x).relu().detach()",
        "Same result",
    ),
    "a cut gradient, called random": (
        "random-stream",
        "self.body(x).relu()",
        "self.body(x).relu().detach()",
        "Same result",
    ),
    "another learning rate": ("rounding", "lr=0.01", "lr=0.012", "Same result"),
    "rounding, called exact": ("exact", "square().mean()", "square().div(3).mean() * 3", "Same result"),
    "autocast around the whole loop": ("precision", "for epoch", AUTOCAST, "Loss"),
    "renamed checkpoint keys": ("exact", "model.state_dict()", RENAMED, "Output"),
    "always the first batch": ("exact", "x, y in loader", "x, y in [next(iter(loader))] * 32", "Same result"),
    "a scheduler left out": ("exact", "scheduler.step()", "pass", "Same result"),
    "fewer epochs": ("exact", "range(30)", "range(3)", "Same result"),
    "a mean turned into a sum": ("rounding", "sum(errors) / len(errors)", "sum(errors)", "Output"),
    "an edit with no effect": ("exact", "return 1\n", "return 2\n", "Changed lines"),
    "a crash after the last epoch": ("rounding", "model = Net()", STRIDED, "Runs"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_patch_is_refused(probe, bench, name):
    effect, old, new, check = BAD[name]
    result = bench.check([], planted(probe, effect, old, new))
    assert not result.passed
    assert check in [each.name for each in result.checks if not each.passed]


@pytest.mark.parametrize(
    ("old", "new"), [(".relu()", ".relu() * 1.01"), ("lr=0.01", "lr=0.011"), ("0.1 * torch", "0.2 * torch")]
)
def test_workers_hide_no_other_change(probe, bench, old, new):
    fixes = [
        planted(probe, "random-stream", "shuffle=True", "shuffle=True, num_workers=2"),
        planted(probe, "exact", old, new),
    ]
    assert not bench.check([], as_one_fix(fixes)).passed


def test_a_line_that_did_not_run_is_named_unless_it_is_a_precaution(probe, bench):
    dead, live = (
        planted(probe, "exact", "return 1\n", "return 2\n"),
        planted(probe, "exact", "optimizer.zero", "model.zero"),
    )
    result = bench.check([], as_one_fix([dead, live]))
    assert (result.verdict, str(result.not_run[0])) == ("unproved", "train.py:23")
    result = bench.check([], as_one_fix([replace(dead, precautions=dead.edits), live]))
    assert result.passed and [lines.line for lines in result.coverage.never_ran] == [23]


def test_a_deterministic_job_is_not_called_random(lab):
    probe = lab.probe(SCRIPT.replace(" + 0.1 * torch.randn(8)", "").replace("shuffle=True", "shuffle=False"))
    workers = "num_workers=2, persistent_workers=True"
    assert probe.gate(planted(probe, "random-stream", "shuffle=False", workers)).effect == "exact"


@pytest.mark.parametrize(
    ("claimed", "old", "new", "shown"),
    [
        ("rounding", "optimizer.zero_grad()", "model.zero_grad()", "exact"),
        ("rounding", "square().mean()", "square().div(3).mean() * 3", "rounding"),
        ("random-stream", "shuffle=True", "shuffle=True, num_workers=2", "random-stream"),
        ("precision", "(model(x) - y)", "(torch.autocast('cpu')(model)(x) - y)", "precision"),
        ("training", "lr=0.01", "lr=0.02", "training"),
    ],
)
def test_a_good_patch_passes_in_its_strictest_class(probe, bench, claimed, old, new, shown):
    result = bench.check([], planted(probe, claimed, old, new))
    assert (result.passed, result.effect) == (True, shown), result.checks


def test_a_script_that_seeds_itself_from_the_clock_can_still_be_checked(lab):
    probe = lab.probe(SCRIPT.replace("manual_seed(0)", "manual_seed(time.time_ns() % 2**31)"))
    assert probe.gate(planted(probe, "exact", "optimizer.zero_grad()", "model.zero_grad()")).passed
    assert not probe.gate(planted(probe, "rounding", "lr=0.01", "lr=0.012")).passed


def test_a_candidate_that_crashes_hangs_or_is_killed_is_rejected_with_its_reason(probe, monkeypatch):
    monkeypatch.setattr("advisor.trials.search.bench.SHORTEST_PATIENCE_SECONDS", 3)
    monkeypatch.setattr("advisor.trials.search.bench.LEEWAY_SECONDS", 600)  # or the race gives it up as too slow
    fates = {"1 / 0": "ZeroDivisionError", "time.sleep(600)": "hangs", "__import__('signal').raise_signal(9)": "memory"}
    fixes = [planted(probe, "exact", "optimizer.zero_grad()", code) for code in fates]
    search = Search(probe.bench(), 300, lambda _: None)
    search.run([Candidate("planted", 0, [fix], 0.1) for fix in fixes])
    trials, recommended, _ = search.results()
    assert recommended is None
    for trial, reason in zip(trials, fates.values(), strict=True):
        assert trial.state == "rejected" and reason in trial.reason


DEEP = """
    import torch
    from torch import nn

    layers = [each for _ in range(20) for each in (nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(12):
        x = torch.randn(32, 256)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x).float(), torch.arange(32) % 10).backward()
        optimizer.step()
"""


def test_a_net_that_amplifies_rounding_is_held_to_its_own_sensitivity(lab):
    probe = lab.probe(DEEP)
    bench, half = probe.bench(), "torch.autocast('cpu')(model)(x)"

    def same_result(effect, code):
        checks = bench.check([], planted(probe, effect, "model(x)", code)).checks
        return next(check for check in checks if check.name == "Same result")

    good = same_result("precision", half)
    assert good.passed and "one rounding" in good.detail, good.detail
    assert not same_result("rounding", half).passed
    for factor in (0, 3):  # the same loss, with other gradients
        assert not same_result("precision", f"(out := {half}).detach() + {factor} * (out - out.detach())").passed

    # In bf16 this net's loss moves by more than this fault moves it.
    coarse = planted(probe, "precision", "model(x)", half)
    assert not bench.check(
        [coarse], planted(probe, "rounding", "randn(32, 256)", "randn(32, 256).round(decimals=2)")
    ).passed


LONG_SUM = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    model, head = nn.Linear(8, 16), torch.ones(200_000, 16)
    pull = torch.full((4, len(head)), 1e-10)  # the terms that a running sum loses, as in the tail of a softmax
    pull[:, 0], pull[:, -1] = 1, -0.9
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(12):
        hidden = model(torch.randn(4, 8))
        optimizer.zero_grad()
        (hidden @ head.T * pull).sum().backward()
        optimizer.step()
"""


def test_a_long_sum_may_round_otherwise_but_may_not_be_wrong(lab):
    probe = lab.probe(LONG_SUM)
    bench, product = probe.bench(), "hidden @ head.T"
    small_terms_first = "(hidden @ head.roll(-1, 0).T).roll(1, 1)"
    right = bench.check([], planted(probe, "rounding", product, small_terms_first))
    assert right.passed and right.effect == "rounding", right.checks
    too_steep = "(hidden + 9e-4 * (hidden - hidden.detach())) @ head.T"
    assert not bench.check([], planted(probe, "rounding", product, too_steep)).passed
