import textwrap
from dataclasses import replace

from advisor.engine import Evidence

TRAINING = """
import collections
import numpy as np
import torch
from torch import nn
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Linear(16, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(6, 96, 16)]
{before}
for epoch in range(3):
    running = 0.0
    for x, y in batches:
        out = model(x)
        loss = nn.functional.cross_entropy(out, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
{step}
{epoch}
"""

SPELLINGS = TRAINING.format(
    before="""
hits = misses = seen = zipped = tokens = top = as_tensor = 0
mass, picked = 0.0, []
by_class, totals = [0.0] * 4, collections.Counter()
confusion, table = torch.zeros(4, 4, dtype=torch.long), np.zeros((4, 4))

def accuracy(scores, wanted):
    return sum(1 for row, label in zip(scores, wanted) if row.argmax() == label) / len(wanted)
""",
    step="""
        _, guess = torch.max(out, 1)
        for i in range(y.size(0)):
            seen += 1
            if guess[i] == y[i]:
                hits += 1
            else:
                misses += 1
        for p, t in zip(guess, y):
            zipped += int(p == t)
            confusion[t, p] += 1
            table[t.item()][p.item()] += 1
        same = guess == y
        for i in range(64):
            label = y[i]
            by_class[label] += same[i].item()
            totals[int(label)] += 1
        for value in out[:, 0].detach():
            if value < 0:
                continue
            mass += value.item() ** 2
        grid, truth = guess.view(8, 12), y.view(8, 12)
        for b in range(len(grid)):
            for t in range(grid.shape[1]):
                if truth[b][t] != 0 and grid[b, t] == truth[b, t]:
                    tokens += 1
        best = out.topk(2).indices
        for i, label in enumerate(y):
            top += 1 if label in best[i] else 0
            picked.append(guess[i].item())
        as_tensor += sum(guess == y)
""",
    epoch="""
    with torch.no_grad():
        print([accuracy(model(x), y) for x, y in batches])
    print(hits, misses, seen, zipped, tokens, top, as_tensor, round(mass, 1), picked[-9:], by_class)
    print(totals, confusion, table)
""",
)


def test_loops_of_every_spelling_keep_their_values_and_types(lab, monkeypatch):
    monkeypatch.setattr(
        "advisor_rules.host.host_sync._is_costly", lambda *_: True
    )  # or the clock decides on the cheapest
    probe = lab.probe(SPELLINGS)
    assert probe.fix("host-sync").caveat is None
    patched = probe.proven("host-sync")
    assert "hits += (guess == y).sum().item()" in patched
    assert "y[:64]" in patched
    assert "in range(y" not in patched and "zip(guess" not in patched and "zip(scores" not in patched


def test_loops_that_do_more_than_count_are_declined(lab):
    step = """
        guess, streak = out.argmax(1), 0
        for i in range(len(y)):
            if guess[i] == y[i]:
                streak += 1
            if streak > 90:
                break
        for j in range(len(y)):
            running += y[j].item()
        for k in range(len(y)):
            running += running * 1e-9 * y[k].item()
        print(j)
"""
    (finding,) = lab.probe(TRAINING.format(before="", step=step, epoch="")).findings("host-sync")
    assert len(finding.evidence) == 3
    assert finding.declined


READS = """\
        running += loss.item() * len(y)
        correct += (out.argmax(1) == y).sum().cpu().item()
        if loss.item() > 100:
            break
        if correct_only := epoch == 1:
            print(f"{running:.3f}", correct_only)"""
SINGLE_READS = TRAINING.format(before="correct = 0", step=READS, epoch="    print(round(running, 2), correct)")
ON_A_GPU = SINGLE_READS.replace("torch.manual_seed(0)", "torch.set_default_device('cuda')")


def test_single_reads_cost_nothing_on_a_cpu(lab):
    assert lab.probe(SINGLE_READS).state("host-sync") == "passed"


def test_running_sums_stay_on_a_gpu(gpu_lab, monkeypatch):
    probe = gpu_lab.probe(ON_A_GPU)
    monkeypatch.setattr("advisor_rules.host.host_sync.SMALLEST_SHARE", 1.1)
    assert probe.state("host-sync") == "passed"
    monkeypatch.setattr("advisor_rules.host.host_sync.SMALLEST_SHARE", 1e-9)
    trace_alone = replace(probe, evidence=Evidence(probe.evidence.environment, probe.evidence.profile))
    assert trace_alone.findings("host-sync")[0].cost.is_bound and probe.findings("host-sync")[0].cost.is_bound
    assert "steers control flow" in probe.fix("host-sync").caveat
    patched = probe.proven("host-sync")
    assert "running += loss.detach().float() * len(y)" in patched and "== y).sum()\n" in patched
    assert "{float(running):.3f}" in patched and "    correct = int(correct)" in patched


def test_a_sum_that_is_read_after_an_interrupt_is_left_alone(gpu_lab, monkeypatch):
    monkeypatch.setattr("advisor_rules.host.host_sync.SMALLEST_SHARE", 1e-9)
    set_up, loop = TRAINING.format(before="", step="        running += loss.item()", epoch="").split("for epoch")
    handled = f"try:\n{textwrap.indent('for epoch' + loop, '    ')}except KeyboardInterrupt:\n    print([running])\n"
    probe = gpu_lab.probe(set_up.replace("torch.manual_seed(0)", "torch.set_default_device('cuda')") + handled)
    assert "before its loop has ended" in probe.findings("host-sync")[0].declined
