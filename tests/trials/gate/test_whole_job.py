"""Faults that act late or seldom, in jobs far too long to run. The gate is given no time beyond what it must visit."""

import textwrap

import pytest

from harness import compared

pytestmark = pytest.mark.slow

JOB = """
import itertools, json, logging, math, random, sys, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

class Points(Dataset):
    noise = 0.0

    def __len__(self):
        return 3203

    def __getitem__(self, index):
        x = torch.sin(torch.arange(4.0) + index)
        return x + self.noise * torch.randn(4), x.sum(0, keepdim=True)

torch.manual_seed(0)
data = Points()
loader = DataLoader(data, batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
{setup}

def main():
    step = 0
    for epoch in range(300):
        total = 0.0
{in_epoch}
        for i, (x, y) in enumerate(loader):
            step += 1
            loss = (model(x) - y).square().mean()
{in_step}
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
{after_step}
        print(f"epoch {{epoch}} loss {{total / len(loader):.5f}}")
{after_epoch}
{at_end}

main()
"""
DEPTHS = {"setup": 0, "in_epoch": 8, "in_step": 12, "after_step": 12, "after_epoch": 8, "at_end": 4}


def job(**parts):
    return JOB.format(**{name: textwrap.indent(parts.get(name, ""), " " * depth) for name, depth in DEPTHS.items()})


PENALTY = "loss = loss + weight * model[0].weight.abs().sum()"
WEIGHT = ("weight = 0.1", "weight = 0.2")
"""A line that runs at the start, and matters only much later."""


def late(condition, setup="", **parts):
    return job(setup=f"weight = 0.1\n{setup}", in_step=f"if {condition}:\n    {PENALTY}", **parts), *WEIGHT


COUNTING = """
class Clock:
    __slots__ = ("ticks",)

    def __init__(self):
        self.ticks = 0

    def is_due(self):
        self.ticks = self.ticks + 1
        return self.ticks == 54321
clock = Clock()
"""
CLOSURE = """
def every(period):
    left = period
    def is_due():
        nonlocal left
        left -= 1
        if not left:
            return True
    return is_due
is_due = every(9000)
"""
SCHEDULER = "scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [50_000, 110_000], gamma=0.5)"
AVERAGE = "for kept, now in zip(average.parameters(), model.parameters()):\n    kept.data.lerp_(now.data, 0.1)"
WRONG = {
    "one epoch": (late("epoch == 137"), (138, 1)),
    "one step": (late("step == 77_777"), (194, 384)),
    "a window of epochs": (late("120 < epoch < 123"), (122, 1)),
    "every so many steps": (late("step % 5000 == 0"), (13, 188)),
    "late in each epoch": (late("i % 250 == 249"), (1, 250)),
    "the last, shorter batch": (late("len(x) < 8"), (1, 401)),
    "milestones": (late("epoch in (90, 200)"), (91, 1)),
    "a share of the job": (late("0.4 < step / 120_300 < 0.41"), None),
    "a counter in an object": (late("clock.is_due()", COUNTING), (136, 186)),
    "a countdown in a closure": (late("is_due()", CLOSURE), (23, 178)),
    "a counter in a dictionary": (
        late("state['n'] == 999", "state = {'n': 0}", after_step="state['n'] += 1"),
        (3, 198),
    ),
    "the length of a history": (late("len(seen) == 6000", "seen = []", after_step="seen.append(1)"), (15, 387)),
    "a counting iterator": (
        (
            job(
                setup="weight = 0.1\nticks = itertools.count()",
                in_step=f"tick = next(ticks)\nif tick == 4000:\n    {PENALTY}",
            ),
            *WEIGHT,
        ),
        (10, 392),
    ),
    "a table of stages": (late("stages.get(epoch)", "stages = {211: 'sparse'}"), (212, 1)),
    "a periodic branch that starts late": (late("epoch >= 250 and step % 700 == 0"), None),
    "a match statement": (
        (
            job(
                setup="noise = 0.5",
                in_epoch="match epoch:\n  case 180:\n    data.noise = noise\n  case 181:\n    data.noise = 0",
            ),
            "0.5\n",
            "0.6\n",
        ),
        (181, 1),
    ),
    "a scheduler's milestone": ((job(setup=SCHEDULER, after_step="scheduler.step()"), "50_000", "60_000"), None),
    "a scheduler that is no longer stepped": (
        (job(setup=SCHEDULER, after_step="scheduler.step()"), "scheduler.step()", "pass"),
        None,
    ),
    "a decay": (
        (
            job(
                setup="decay = 0.9999",
                after_epoch="optimizer.param_groups[0]['lr'] = 0.01 * decay ** max(0, epoch - 200)",
            ),
            "0.9999",
            "0.999",
        ),
        None,
    ),
    "a stage in the middle": (late("(0, 1, 0)[epoch // 100]"), (101, 1)),
    "milestones in a call": (late("bisect.bisect([70, 80], epoch) == 1", "import bisect"), (71, 1)),
    "the end of an iterator": (
        (
            job(
                setup="weight = 0.1\nrounds = iter(range(9000))",
                in_step=f"if next(rounds, None) is None:\n    {PENALTY}",
            ),
            *WEIGHT,
        ),
        None,
    ),
    "a scheduler that waits for a plateau": (
        (
            job(
                setup="plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)",
                after_epoch="plateau.step(total)",
            ),
            "plateau.step(total)",
            "pass",
        ),
        None,
    ),
    "fewer epochs": ((job(), "range(300)", "range(30)"), None),
    "one epoch more": ((job(), "range(300)", "range(301)"), None),
    "a dropped last batch": ((job(), "shuffle=True", "shuffle=True, drop_last=True"), None),
    "an average that nothing trains": (
        (job(setup="import copy\naverage = copy.deepcopy(model)", after_step=AVERAGE), "0.1)", "0.2)"),
        None,
    ),
    "a rare checkpoint": (
        (
            job(
                setup="kind = torch.float32",
                after_epoch="if epoch % 100 == 99:\n    torch.save(model[0].weight.to(kind), f'{epoch}.pt')",
            ),
            "float32",
            "float16",
        ),
        None,
    ),
    "a figure in a log file": (
        (
            job(
                setup="logging.basicConfig(filename='log.txt', level=10)", at_end="logging.info('mean %f', total / 401)"
            ),
            "total / 401",
            "total",
        ),
        None,
    ),
    "a figure in JSON": (
        (job(at_end="json.dump({'steps': step}, open('done.json', 'w'))"), "'steps': step", "'steps': epoch"),
        None,
    ),
    "a crash in the last line": ((job(at_end="model[0].weight.view(-1)"), "weight.view", "weight.t().view"), None),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_late_fault_is_found_and_placed(lab, name):
    arguments, place = WRONG[name]
    result = compared(lab, *arguments)
    assert result.verdict == "different", result.checks
    assert result.coverage.updates < 60
    assert place in (None, (result.first_difference.epoch, result.first_difference.step))


FILLED = "if epoch == 0:\n    cache[i] = y\nelse:\n    y = cache[i]\n"
RIGHT = {
    "a sum kept as a list": (
        job(),
        "total = 0.0",
        "losses = []",
        "total += loss.item()",
        "losses.append(loss.detach())",
        "total / len(loader)",
        "torch.stack(losses).mean()",
    ),
    "a sum kept on the device": (job(), "total += loss.item()", "total += loss.detach()"),
    "a counter worked out anew": (late("step % 5000 == 0")[0], "step += 1", "step = epoch * len(loader) + i + 1"),
    "a rewritten set-up loop": (
        job(setup="table = []\nfor n in range(50):\n    table.append(n * n)"),
        "table = []\nfor n in range(50):\n    table.append(n * n)",
        "table = [n * n for n in range(50)]",
    ),
    "counts kept in another store": (
        job(
            in_epoch="counts = np.zeros(2)",
            after_step="for value in y:\n    counts[int(value > 0)] += 1",
            after_epoch="print(counts)",
        ),
        "for value in y:\n                counts[int(value > 0)] += 1",
        "np.add.at(counts, (y > 0).long().flatten().numpy(), 1)",
    ),
    "a decay in closed form": (
        job(setup="state = {'scale': 1.0}", in_step="state['scale'] *= 0.99999\nloss = loss * state['scale']"),
        "state['scale'] *= 0.99999",
        "state['scale'] = 0.99999**step",
    ),
    "other names": (job(), "main", "train", "epoch in", "round_ in", "{epoch}", "{round_}"),
    "a condition of its own": (
        job(),
        "optimizer.zero_grad()",
        "if epoch == 77:\n                model.zero_grad()\n            else:\n                optimizer.zero_grad()",
    ),
    "a fused optimizer under a scheduler": (
        job(setup=SCHEDULER, after_step="scheduler.step()"),
        "momentum=0.5",
        "momentum=0.5, fused=True",
    ),
    "another duration": (
        job(
            in_epoch="began = time.time()",
            after_epoch="print('took', time.time() - began, step / (time.time() - began))",
        ),
        "total = 0.0",
        "total = 0.0; time.sleep(0.05)",
        "began = time.time()",
        "began = time.time() - 1",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_patch_is_not_blamed_for_the_steps_that_were_skipped(lab, name):
    result = compared(lab, *RIGHT[name])
    assert result.verdict == "same", result.checks
    assert not result.coverage.is_whole and result.coverage.epochs == 300 > result.coverage.epochs_visited


UNSURE = {
    "clipping that was idle": (
        job(after_step="nn.utils.clip_grad_norm_(model.parameters(), 1e4)"),
        "(model.parameters(), 1e4",
        "(model[0].parameters(), 1e4",
    ),
    "a guard that was idle": (job(in_step="loss = loss.nan_to_num()"), "loss = loss.nan_to_num()", "pass"),
    "a constant that shows no effect": (job(in_step="nn.utils.clip_grad_norm_(model.parameters(), 1e4)"), "1e4", "1e3"),
    "a choice that always fell one way": (
        job(
            at_end="best = 1e9\nfor scale in (4.0, 3.0, 2.0):\n"
            "  if scale * total < best:\n    best = scale * total\nprint(best)"
        ),
        "if scale * total < best:",
        "if True:",
    ),
    "a counter that lags by a step": late("data.seen == 4000", "data.seen = 0", after_step="data.seen = step"),
    "a line that never runs": (job(at_end="if '--export' in sys.argv:\n    torch.save(model, 'a.pt')"), "a.pt", "b.pt"),
    "a removed line that never runs": (
        job(at_end="if '--export' in sys.argv:\n    model.eval()\n    print(1)"),
        "        model.eval()\n",
        "",
    ),
    "another bound on the loss": (job(setup="worst = 1e6", after_epoch="if total > worst:\n    break"), "1e6", "1e3"),
    "a counter that cannot be moved on": late(
        "len(waiting.queue) == 5000", "import queue\nwaiting = queue.Queue()", after_step="waiting.put(1)"
    ),
    "a cache that the skipped steps would have filled": (
        job(setup="table = torch.arange(401.0)", in_step="loss = loss * (1 + table[i] / 400)"),
        "table = torch.arange(401.0)",
        "table = torch.zeros(401)",
        "loss = loss * (1 + table",
        "if epoch == 0:\n                table[i] = i\n            elif epoch == 299:\n"
        "                table[i] = table[200] - 200 + i\n            loss = loss * (1 + table",
    ),
}


@pytest.mark.parametrize("name", UNSURE)
def test_what_cannot_be_reached_is_unproved(lab, name):
    result = compared(lab, *UNSURE[name])
    assert result.verdict == "unproved", result.checks


ENDLESS = """
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step, last, rate = 0, 600_000, 0.001
    while True:
        if step > 400_000:
            optimizer.param_groups[0]["lr"] = rate
        for micro in range(2):
            model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step >= last:
            break
    print("steps", step)
"""


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [("0.001", "0.002", "different"), ("600_000", "500_000", "different"), ("optimizer.zero", "model.zero", "same")],
)
def test_a_while_loop_is_followed_to_the_end_that_its_counter_sets(lab, old, new, verdict):
    assert compared(lab, ENDLESS, old, new).verdict == verdict


def test_skipping_keeps_the_batches_of_workers_and_of_accumulation(lab):
    script = late("step == 3000")[0].replace("shuffle=True", "shuffle=True, num_workers=2")
    script = script.replace("optimizer.zero_grad()", "pass").replace(
        "optimizer.step()",
        "if (i + 1) % 3 == 0:\n                optimizer.step()\n                optimizer.zero_grad()",
    )
    script = script.replace("x + self.noise * torch.randn(4)", "x")
    assert compared(lab, script, ", num_workers=2", "").verdict == "same"
    assert compared(lab, script, *WEIGHT).verdict == "different"


def test_ranks_skip_the_same_steps(lab):
    script = late("step == 3000", "torch.distributed.init_process_group('gloo')")[0]
    script = script.replace("(model(x) - y)", "(wrapped(x) - y)").replace(
        "def main", "wrapped = nn.parallel.DistributedDataParallel(model)\ndef main"
    )
    assert compared(lab, script, "optimizer.zero_grad", "model.zero_grad", ranks=2).verdict == "same"
    assert compared(lab, script, *WEIGHT, ranks=2).verdict == "different"


def test_a_rate_that_a_library_works_out_is_not_taken_for_a_result(lab):
    meter = "import time\nbegan = time.time()\ndef show(): print('pace', round(1e3 / (time.time() - began), 4))\n"
    (lab.folder / "site-packages").mkdir()
    (lab.folder / "site-packages/meter.py").write_text(meter)
    script = job(setup="sys.path.append('site-packages'); import meter; time.sleep(0.2)", at_end="meter.show()")
    result = compared(lab, script, "time.sleep(0.2)", "time.sleep(0.2); time.sleep(0.2)")
    assert result.passed, result.checks
