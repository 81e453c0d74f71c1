"""The ledger of real scripts. A script's sleeps give each row a floor, which no load on the machine can break."""

import textwrap

import pytest

from advisor.features.ledger import ledger_of
from advisor.gather.evidence import gather_evidence
from advisor.gather.probing import Prober
from harness import job_in

SETUP = """\
import itertools, time, torch
from torch import nn

model, x = nn.Linear(8, 1), torch.ones(4, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(optimizer=optimizer):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    time.sleep(0.004)

def evaluate(batches):
    for _ in range(batches):
        model(x)
        time.sleep(0.01)
"""


class Scouted:
    def __init__(self, lab, script):
        self.lines = (SETUP + textwrap.dedent(script)).splitlines()
        self.scouting, self.plan = prober_of(lab, script).scout()
        assert not self.scouting.faults
        self.ledger = ledger_of(self.scouting, self.plan, {"train.py": self.lines})
        self.rows = {row.part: row for row in self.ledger.rows}

    def dearest(self, part):
        return self.rows[part].lines[0].code


def prober_of(lab, script, progress=lambda _: None):
    lab.launcher.deadline = None
    lab.launcher.start_forking()
    return Prober(lab.launcher, job_in(lab.folder.resolve(), SETUP + textwrap.dedent(script)), progress)


@pytest.mark.parametrize(
    ("name", "optimizer"), [("seed", "optimizer"), ("k", "torch.optim.SGD(model.parameters(), lr=0.01)")]
)
def test_a_loop_over_seeds_or_folds_is_not_the_epoch(lab, name, optimizer):
    job = Scouted(
        lab,
        f"""
        for {name} in range(2):
            own = {optimizer}
            for epoch in range(3):
                for batch in range(16):
                    train(own)
            evaluate(2)
        """,
    )
    plan = job.plan
    assert (plan.epochs, plan.steps_per_epoch, plan.job_epochs, plan.job_steps) == (3, 16, 6, 96)
    assert (job.rows["steps"].times, job.rows["evaluation"].times) == (96, 2)


def test_every_part_of_a_long_job_is_projected_and_has_its_dearest_line(lab):
    job = Scouted(
        lab,
        """
        class Batches:
            def __len__(self):
                return 1000

            def __getitem__(self, index):
                time.sleep(0.003)
                return range(1000)[index]

        time.sleep(0.4)
        for epoch in range(50):
            for batch in Batches():
                train()
            evaluate(200)
            torch.save(model.state_dict(), "last.pt")
            time.sleep(0.2)
        """,
    )
    floors = {"setup": 0.4, "steps": 200, "data": 150, "evaluation": 100, "between": 10}
    assert (job.ledger.scope, job.ledger.steps) == ("job", 50_000)
    for part, seconds in floors.items():
        assert job.rows[part].seconds >= seconds, part
    assert job.ledger.seconds == pytest.approx(sum(row.seconds for row in job.ledger.rows))
    assert (job.rows["evaluation"].times, job.rows["saving"].times) == (50, 50)
    for part, code in {"data": "0.003", "evaluation": "0.01", "between": "0.2", "setup": "0.4"}.items():
        assert f"time.sleep({code})" in [line.code for line in job.rows[part].lines], part
    assert job.dearest("saving").startswith("torch.save")


def test_chores_that_come_later_than_the_scout_gets_are_run_once_and_counted(lab):
    job = Scouted(
        lab,
        """
        for step in range(1, 100_001):
            train()
            if step % 5000 == 0:
                evaluate(30)
            if step % 30_000:
                continue
            torch.save(model.state_dict(), "last.pt")
        """,
    )
    assert (job.plan.job_steps, job.rows["evaluation"].times, job.rows["saving"].times) == (100_000, 20, 3)
    assert job.rows["evaluation"].seconds >= 20 * 0.3
    assert "periodic" not in job.rows
    assert list(job.plan.loops) == [job.plan.step], "the plan is that of the script's own course"
    assert {step.work.forwards for step in job.plan.steady} == {1}


def test_a_chore_that_fails_when_it_is_run_early_is_no_crash_and_no_measurement(lab):
    job = Scouted(
        lab,
        """
        losses = []
        for step in range(1, 100_001):
            train()
            losses.append(step)
            if step % 50_000 == 0:
                evaluate(losses[49_999] // 1000)
        """,
    )
    row = job.rows["evaluation"]
    assert (job.scouting.error, job.plan.uncut_loops) == (None, [])
    assert (row.seconds, row.times, job.ledger.bound) == (None, 2, "at least")
    assert job.dearest("evaluation") == "if step % 50_000 == 0:"


def test_early_stopping_and_saving_the_best_are_upper_bounds(lab):
    job = Scouted(
        lab,
        """
        best = 0
        for epoch in range(10_000):
            for batch in range(20):
                train()
            if epoch >= best:
                torch.save(model.state_dict(), "best.pt")
            if epoch > best + 9000:
                break
        """,
    )
    assert (job.rows["steps"].bound, job.rows["saving"].bound) == ("at most", "at most")


def test_a_job_of_unknown_length_gets_the_ledger_of_an_epoch(lab):
    job = Scouted(
        lab,
        """
        for epoch in itertools.count():
            for batch in range(20):
                train()
            evaluate(5)
        """,
    )
    assert (job.plan.job_steps, job.ledger.scope, job.ledger.steps) == (None, "epoch", 20)
    assert job.ledger.seconds == pytest.approx(job.ledger.seconds_of("steps", "data", "evaluation", "between"))
    assert job.rows["evaluation"].seconds >= 0.05


def test_a_method_other_than_forward_is_forward_work_and_one_that_trains_is_not(lab):
    job = Scouted(
        lab,
        """
        class Encoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = model

            def encode(self, x):
                time.sleep(0.02)
                return self.layer(x)

            def fit(self):
                self.encode(x).sum().backward()
                optimizer.step()
                time.sleep(0.01)

        encoder = Encoder()
        for step in range(15):
            encoder.fit()
        """,
    )
    for step in job.plan.steady:
        assert step.phases["forward"] >= 0.02
        assert step.seconds - sum(step.phases.values()) >= 0.01


def test_the_ledger_is_announced_before_the_survey_and_agrees_with_the_summary(lab):
    said = []
    prober = prober_of(lab, "for epoch in range(3):\n    for batch in range(10):\n        train()\n", said.append)
    evidence, summary = gather_evidence(prober, lab.folder / "trace")
    assert said[1].startswith("The whole job takes") and "30 steps" in said[1]
    assert said[2].startswith("Surveying")
    ledger = evidence.profile.ledger
    assert ledger.step_seconds == pytest.approx(summary.step_ms / 1000)
    assert ledger.seconds_of("steps") == pytest.approx(30 * ledger.step_seconds * (1 - summary.loader_wait_share))
