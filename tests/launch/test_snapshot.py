"""A slow set-up is run once, and a fork of it has to do just what a fresh run does."""

from dataclasses import replace

import pytest

from advisor.features import fork_point
from advisor.gather import probing
from advisor.patching.changed_lines import changed_lines
from advisor.probe.orders import ForkPoint
from advisor.probe.snapshot.difference import has_same_setup
from advisor.trials.gate import Claim
from advisor.trials.search import race
from advisor.trials.timing.pairs import SideFailed
from harness import job_in, planted, printed

SCRIPT = """
    import random, time
    import torch

    def scaled(rows):
        return rows * 2

    def loss_of(model, rows):
        return model(rows).square().mean()

    def main():
        random.seed(0)
        torch.manual_seed(0)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        log, corpus = open("log.txt", "w"), open("corpus.txt")
        log.write(corpus.readline())
        data = scaled(torch.randn(300, 300) @ torch.randn(300, 300)) / 30
        seen = 0
        def count(rows):
            nonlocal seen
            seen += len(rows)
        time.sleep(0.6)
        model = torch.nn.Linear(300, 300).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(3):
            for rows in data.split(100):
                optimizer.zero_grad()
                loss = loss_of(model, rows.to(device) * random.random())
                loss.backward()
                optimizer.step()
                count(rows)
            print(seen, corpus.readline(), loss.item(), file=log, flush=True)
        print(open("log.txt").read())

    main()
"""
CORPUS = "one\ntwo\nthree\nfour\n"


@pytest.fixture(autouse=True)
def any_pause_is_slow(monkeypatch, request):
    monkeypatch.setattr(fork_point, "WORTH_A_SNAPSHOT_SECONDS", 0.4)
    monkeypatch.setattr(fork_point, "SPARED_SECONDS", 0.1)
    launchers = [request.getfixturevalue(name) for name in request.fixturenames if name.endswith("launcher")]
    if any(launcher.tiers[0] != "overlay" for launcher in launchers):
        pytest.skip("a set-up is held only under `overlay`")
    yield
    for launcher in launchers:
        launcher.drop_snapshot()
        launcher.drop_caches()


def fresh_starts(launcher, monkeypatch):
    jobs, start = [], launcher.start

    def counted(job, *arguments, **options):
        jobs.extend([job] * (not (job.forks_late and launcher.snapshot)))
        return start(job, *arguments, **options)

    monkeypatch.setattr(launcher, "start", counted)
    return jobs


def assert_a_fork_is_like_a_fresh_run(probe):
    bench, nothing = probe.bench(), changed_lines(probe.lab.folder, {}, {})
    fresh = bench.job([])
    assert probe.lab.launcher.snapshot
    result = bench.gate.check(fresh, replace(fresh, forks_late=True), Claim(["exact"], nothing, nothing))
    assert result.passed and result.coverage.updates, result.checks


@pytest.mark.slow
def test_forks_gate_and_race_as_fresh_runs_would_and_the_claim_has_its_own_starts(lab, monkeypatch):
    starts = fresh_starts(lab.launcher, monkeypatch)
    probe = lab.probe(SCRIPT, corpus_txt=CORPUS)
    assert len(starts) == 3  # the scout, the survey and the snapshot
    bench, right = probe.bench(), planted(probe, "rounding", "square()", "pow(2)")
    result = bench.check([], right)
    assert result.passed and result.coverage.never_ran == []
    assert not bench.check([], planted(probe, "rounding", "square()", "abs()")).passed
    race.race(bench, [], [right], until=0)
    assert len(starts) == 3

    assert not bench.check([], planted(probe, "rounding", "rows * 2", "rows * 3")).passed
    assert len(starts) > 3
    starts.clear()
    bench.comparison([], [right]).add_pair()
    assert len(starts) == 2
    assert_a_fork_is_like_a_fresh_run(probe)
    assert sorted(path.name for path in lab.folder.iterdir()) == ["corpus.txt", "train.py"]


@pytest.mark.slow
def test_on_a_card_the_fork_comes_before_cuda_starts(gpu_lab):
    assert_a_fork_is_like_a_fresh_run(gpu_lab.probe(SCRIPT, corpus_txt=CORPUS))
    gpu_lab.launcher.drop_snapshot()
    gpu_lab.probe(SCRIPT.replace("seen = 0", "seen = torch.zeros(1, device=device).int().item()"))
    assert not gpu_lab.launcher.snapshot


@pytest.mark.slow
def test_a_set_up_that_has_started_a_thread_is_not_forked(lab):
    starting = "import threading; threading.Thread(target=time.sleep, args=[99], daemon=True).start(); seen = 0"
    lab.probe(SCRIPT.replace("seen = 0", starting), corpus_txt=CORPUS)
    assert not lab.launcher.snapshot


@pytest.mark.slow
def test_a_clear_loser_is_stopped_in_its_first_steps(lab):
    probe = lab.probe(SCRIPT.replace("range(3)", "range(300)"), corpus_txt=CORPUS)
    with pytest.raises(SideFailed, match="It was stopped after"):
        race.race(probe.bench(), [], [planted(probe, "exact", "loss.backward()", "time.sleep(9); loss.backward()")], 0)


def test_runs_find_the_cache_that_the_first_one_wrote_but_not_its_other_files(lab, monkeypatch):
    script = """
        import os, torch
        print(os.path.exists("cached_tokens.pt"), os.path.exists("run"))
        if not os.path.exists("cached_tokens.pt"):
            torch.save(torch.ones(4, 2), "cached_tokens.pt")
        os.mkdir("run")
        open("run/options.txt", "w").close()
        model = torch.nn.Linear(2, 1)
        for row in torch.load("cached_tokens.pt"):
            model(row).backward()
    """
    monkeypatch.setattr(probing, "WORTH_A_CACHE_SECONDS", 0)
    job = job_in(lab.folder, script)
    lab.launcher.start_forking()
    probing.Prober(lab.launcher, job, lambda _: None, shares_caches=True).scout()
    assert printed(lab.launcher, job) == ["True", "False"]
    assert [path.name for path in lab.folder.iterdir()] == ["train.py"]


MODULE = """
import torch
SIZE = 4
def read(): return torch.ones(SIZE)
def step(rows): return rows.sum()
data = read()
print(step(data))
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("rows.sum()", "rows.mean()", True),
        ("print(step(data))", "print(data)", True),
        ("import torch", "import torch, math", True),
        ("SIZE = 4", "def helper(): pass\nSIZE = 4", True),
        ("SIZE = 4", "SIZE = 5", False),
        ("torch.ones", "torch.zeros", False),
        ("data = read()", "data = read() + 1", False),
        ("import torch", "import numpy as torch", False),
        ("def step(rows)", "def step(rows=read())", False),
        ("def step", "@torch.no_grad()\ndef step", False),
    ],
)
def test_a_patch_shares_the_set_up_only_if_it_leaves_what_ran_there(old, new, is_same):
    point = ForkPoint("train.py", "", "data = read()", 0)
    assert has_same_setup(MODULE.encode(), MODULE.replace(old, new).encode(), ["read"], point) == is_same
