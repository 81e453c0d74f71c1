"""Reads that feed a class such as `AverageMeter`. A preview finds them without a clock, and the card proves the fix."""

import pytest

from advisor.testing import Lab

pytestmark = pytest.mark.slow

METERS = """
import torch


class AverageMeter:
    def __init__(self, name=""):
        self.name = name
        self.reset()

    def reset(self):
        self.val = self.avg = self.sum = self.count = 0

    def update(self, val, n=1):
        self.val = val
        self.sum += val * n
        self.count += n
        self.avg = self.sum / self.count

    def __str__(self):
        return "{name} {val:.3f} ({avg:.3f})".format(**self.__dict__)


class Progress:
    def __init__(self, meters):
        self.meters = meters

    def display(self, step):
        print(step, *[str(meter) for meter in self.meters])
"""
TRAINING = """
import json
import torch
from torch import nn
from meters import AverageMeter, Progress

torch.manual_seed(0)
model = nn.Linear(16, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(24, 32, 16, device="cuda")]


def train(epoch):
    losses, top1 = AverageMeter("loss"), AverageMeter("top1")
    sizes = AverageMeter("size")
    progress = Progress([losses, top1])
    for step, (x, y) in enumerate(batches):
        out = model(x)
        loss = nn.functional.cross_entropy(out, y)
        hits = (out.argmax(1) == y).float().sum(0, keepdim=True)
        losses.update(loss.item(), len(y))
        top1.update(100 * hits.cpu().item() / len(y), n=len(y))
        sizes.update(len(y))
        assert sizes.avg == 32
        loss /= 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            progress.display(step)
        if epoch == 5 and step == 13:
            return losses.avg, top1.avg
        pass
    return losses.avg, top1.avg


for epoch in range(6):
    print(json.dumps([round(each, 3) for each in train(epoch)]))
"""


@pytest.fixture(autouse=True)
def any_wait_counts(monkeypatch):
    monkeypatch.setattr("advisor_rules.host.host_sync.SMALLEST_SHARE", 1e-9)


def test_a_meter_is_read_back_only_where_it_is_looked_at(gpu_lab):
    probe = gpu_lab.probe(TRAINING, meters_py=METERS)
    patched = probe.proven("host-sync")
    assert "losses.update(loss.detach().float().clone(), len(y))" in patched
    assert "top1.update(100 * hits.detach().squeeze().float()" in patched
    assert patched.count("losses.read_back()") == patched.count("top1.read_back()") == 3
    assert "sizes.read_back" not in patched


def test_meters_in_an_object_and_in_a_dictionary(gpu_lab):
    meter = """
        from dataclasses import dataclass

        @dataclass
        class Mean:
            total: float = 0.0
            count: int = 0

            def add(self, value):
                self.total = self.total + value
                self.count += 1

            @property
            def value(self):
                return self.total / max(1, self.count)
    """
    script = """
        import json, torch
        from mean import Mean

        class Trainer:
            def __init__(self):
                self.model, self.loss = torch.nn.Linear(4, 1).cuda(), Mean()
                self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

            def log(self, others):
                print(json.dumps([round(each.value, 3) for each in (self.loss, *others.values())]))

            def epoch(self):
                others = {"size": Mean(), "steps": Mean()}
                for step, x in enumerate(torch.randn(20, 8, 4, device="cuda")):
                    out = self.model(x)
                    loss = out.square().mean()
                    self.optimizer.zero_grad()
                    loss.backward()
                    self.optimizer.step()
                    self.loss.add(float(loss.detach()))
                    others["size"].add(out.abs().mean().item())
                    others["steps"].add(1)
                    if step % 8 == 0:
                        self.log(others)
                self.log(others)

        trainer = Trainer()
        for epoch in range(3):
            trainer.epoch()
    """
    patched = gpu_lab.probe(script, mean_py=meter).proven("host-sync")
    assert patched.count("self.loss.read_back()") == patched.count('others["size"].read_back()') == 2


def test_a_long_job_sums_in_fp64_unless_it_may_run_on_a_mac(lab):
    script = TRAINING.replace("range(6)", "range(10_000)").replace("epoch == 5", "epoch < 0")
    probe = lab.probe(script, meters_py=METERS)
    assert "loss.detach().double()" in probe.patched(probe.fix("host-sync"))
    probe = lab.probe(script.replace("torch.manual_seed(0)", "mac = torch.backends.mps.is_available()"))
    assert "loss.detach().float()" in probe.patched(probe.fix("host-sync"))


def test_an_object_that_runs_the_loop_is_no_meter(lab):
    script = """
        import json, torch

        class Trainer:
            def __init__(self):
                self.model, self.total = torch.nn.Linear(4, 1).cuda(), 0.0

            def step(self):
                loss = self.model(torch.ones(4, device="cuda")).sum()
                loss.backward()
                self.total += loss.item()

            def fit(self):
                for _ in range(20):
                    self.step()
                    json.dumps(self.total)

        Trainer().fit()
    """
    assert "also runs the loop" in lab.probe(script).findings("host-sync")[0].declined


def test_a_read_inside_the_meter(gpu_lab):
    meters = METERS.replace(
        "        self.val = val\n",
        "        if torch.is_tensor(val):\n            val = val.item()\n        self.val = val\n",
    )
    script = TRAINING.replace("loss.item()", "loss").replace("hits.cpu().item()", "hits")
    probe = gpu_lab.probe(script, meters_py=meters)
    assert "sizes.update(len(y))\n        sizes.read_back()\n" in probe.patched(probe.fix("host-sync"))
    assert ".item()\n        self.val" not in probe.proven("host-sync", "meters.py")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("        pass\n", "        text = f'{losses}'\n", "in every step"),
        ("        pass\n", "        progress.display(step)\n", "in every step"),
        ("        pass\n", "        if losses.avg < 0:\n            break\n", "in every step"),
        ("        pass\n", "        alias = losses\n", "in every step"),
        ("        self.val = val\n", "        self.val = max(val, 0)\n", "as a plain number"),
        ("        self.val = val\n", "        self.seen = [val]\n", "as a plain number"),
        ("        self.val = val\n", "        val *= 1\n", "as a plain number"),
        ("self.val = val", "self.val = val; self.total = val; self.total += 1", "as a plain number"),
        ("        self.count += n", "        if val == val:\n            self.count += n", "as a plain number"),
        ("        self.count += n", "        self.count += n; self.last = self.__str__()", "while it is updated"),
        ("        self.count += n", "        self.count += n; self.last = str(self)", "hands on the meter"),
        ("        pass\n", "        if step < 0:\n            print(losses.avg.item())\n", "for a tensor"),
        ("    for step,", "    import atexit; atexit.register(lambda: print(losses.avg))\n    for step,", "has ended"),
    ],
)
@pytest.mark.thorough(after=4)
def test_what_would_see_a_tensor_rules_the_fix_out(launcher, tmp_path, old, new, reason):
    script = TRAINING.replace("100 * hits.cpu().item() / len(y)", "1").replace("range(6)", "range(2)")
    probe = Lab(launcher, tmp_path).probe(script.replace(old, new), meters_py=METERS.replace(old, new))
    assert reason in probe.findings("host-sync")[0].declined


def test_a_meter_that_is_read_after_an_interrupt_is_left_alone(lab):
    script = TRAINING.replace("100 * hits.cpu().item() / len(y)", "1").replace("train(epoch):", "train(epoch, losses):")
    script = script.replace('losses, top1 = AverageMeter("loss"), ', "top1 = ").partition("for epoch in")[0]
    script += "kept = AverageMeter()\ntry:\n    for epoch in range(2):\n        train(epoch, kept)\n"
    script += "except KeyboardInterrupt:\n    print(json.dumps(kept.avg))\n"
    assert "has ended" in lab.probe(script, meters_py=METERS).findings("host-sync")[0].declined
