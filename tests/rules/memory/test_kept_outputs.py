"""Outputs that are kept for a metric, and the scripts that reducing them early would ruin."""

import textwrap

import pytest

SCRIPT = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 2000)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
samples, classes = torch.randn(18_000, 8), torch.randint(2000, (18_000,))
classes[::7] = -100
held_out = list(zip(samples.split(1100), classes.split(1100)))


@torch.no_grad()
def evaluate(epoch):
    outputs, labels = [], []
    for x, y in held_out:
{loop}
    labels = torch.cat(labels)
{after}


for epoch in range(2):
    for x, y in zip(samples[:96].split(16), classes.split(16)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    evaluate(epoch)
"""
LOOP = "outputs.append(model(x))\nlabels.append(y)"


def probed(lab, after, loop=LOOP):
    script = SCRIPT.format(loop=textwrap.indent(loop, " " * 8), after=textwrap.indent(after, " " * 4))
    return lab.probe(script, memory_bytes=100 * 10**6)


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize(
    ("after", "loop", "written"),
    [
        (
            "outputs = torch.cat(outputs)\n_, best = torch.max(outputs, 1)\nchances = outputs.softmax(dim=-1)\n"
            "print(f'{F.cross_entropy(outputs, labels).item():.3f}', best.sum(), f'{chances[:, 1].sum():.2f}')",
            LOOP,
            "map(torch.cat, zip(*outputs))",
        ),
        ("print(torch.cat(outputs, dim=0).argmax(1).sum())", LOOP, "outputs.append(model(x).argmax(1))"),
        (
            "logits = np.concatenate(outputs)\nprint(np.argmax(logits, axis=1).sum())",
            "out = model(x)\noutputs.append(out.cpu().numpy())\nlabels.append(y)",
            "outputs.append(np.argmax(out.cpu().numpy(), axis=1))",
        ),
        (
            "logits = torch.cat([model(x) for x, _ in held_out]).numpy()\nprint(logits.argmax(-1).sum())",
            "labels.append(y)",
            "np.concatenate([model(x).numpy().argmax(-1) for x, _ in held_out])",
        ),
    ],
)
def test_each_batch_is_reduced_before_it_is_kept(lab, after, loop, written):
    probe = probed(lab, after, loop)
    assert probe.diagnose("kept-outputs").candidates, [each.declined for each in probe.findings("kept-outputs")]
    fix = probe.diagnose("kept-outputs").candidates[0].alternatives[0]
    assert written in probe.patched(fix)
    assert probe.gate(fix).passed, probe.patched(fix)


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize(
    ("more", "loop", "reason"),
    [
        ("if epoch == 50:\n    torch.save(logits, 'logits.pt')", LOOP, "only at times"),
        ("print(logits.mean(0).max())", LOOP, "whole"),
        ("print(logits.softmax(0).argmax(1).sum())", LOOP, "whole"),
        ("print(outputs[0][0, 0])", LOOP, "also uses the list"),
        ("print(F.cross_entropy(logits, labels.flip(0)))", LOOP, "not kept beside"),
        ("", "out = model(x)\noutputs.append(out)\nlabels.append(y)\nif epoch == 50:\n    out[:, 0] += 9", "in place"),
    ],
)
def test_outputs_that_are_needed_whole_are_left_alone(lab, more, loop, reason):
    probe = probed(lab, f"logits = torch.cat(outputs)\nprint(logits.argmax(1).sum())\n{more}", loop)
    (finding,) = probe.findings("kept-outputs")
    assert reason in finding.declined
