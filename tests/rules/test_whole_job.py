"""Scripts that do something only after the probe has stopped looking, and their harmless twins."""

import ast
import subprocess
import sys
from dataclasses import replace

import pytest

from advisor.patching.project import Project
from advisor.testing import Lab, write

pytestmark = pytest.mark.slow

MODEL = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.top = nn.Conv2d(3, 32, 3), nn.Linear(32, 1)
        self.slope = 1.0
        self.choose = nn.Softmax(-1)
        self.register_buffer("past", torch.ones(196, 196).tril())

    def forward(self, x):
        x = self.stem(x).flatten(2).mT.unsqueeze(1)
        x = x * torch.sigmoid(self.slope * x)
        scores = (x @ x.mT / 8).masked_fill(self.past == 0, -torch.inf)
        return self.top(self.choose(scores) @ x)

def each(model, action):
    for layer in model.modules():
        action(layer)

net = Block()
optimizer = torch.optim.SGD(net.top.parameters(), lr=0.01, momentum=0.9, fused={fused})
for epoch in range(500):
    if epoch == 400:
        {late}
    for x in torch.randn(6, 2, 3, 16, 16):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        optimizer.step()
"""
NOISE = "pass  # net.slope = 2; create_graph=True; p.grad; clip_grad; safetensors; load_state_dict; GradScaler"


@pytest.fixture(scope="module")
def late(launcher, tmp_path_factory):
    """One run serves for every script that differs only in the line that it did not reach."""
    lab = Lab(launcher, tmp_path_factory.mktemp("late"))
    probe = lab.probe(MODEL.format(late=NOISE, fused=True))
    second = {"own_seconds": 1, "seconds": 1, "own_by_phase": {}, "by_phase": {}}
    alike = [line.model_copy(update=second) for line in probe.evidence.survey.lines]
    operators = [op.model_copy(update={"share": 1}) for op in probe.evidence.trace.operators if "conv" in op.name]
    probe = probe.pretending({}, probe.evidence.trace.model_copy(update={"operators": operators}), lines=alike)

    def rewritten(code, fused=True):
        text = MODEL.format(late=code, fused=fused).replace(", fused=False", " " * len(", fused=True"))
        optimizers = [each.model_copy(update={"fused": fused}) for each in probe.evidence.survey.optimizers]
        evidence = probe.pretending({}, optimizers=optimizers).evidence
        project = Project(write(lab.folder, text).resolve(), evidence.project.files)
        return replace(probe, evidence=replace(evidence, probed=replace(evidence.live, project=project)))

    return rewritten


@pytest.mark.parametrize("rule", ["manual-activation", "manual-attention", "needless-grad", "channels-last"])
def test_a_comment_changes_nothing_and_the_fix_passes_the_gate(late, rule):
    probe = late(NOISE)
    assert probe.gate(probe.fix(rule)).passed


@pytest.mark.parametrize(
    ("rule", "code", "reason"),
    [
        ("manual-activation", "each(net, lambda m: vars(m).update(slope=4))", "`self.slope` may be changed"),
        ("manual-attention", "each(net, lambda m: m.register_forward_hook(print))", "may put a hook"),
        ("manual-attention", "net.choose = nn.Identity()", "`self.choose` may be changed"),
        ("manual-attention", "net(x).sum().backward(None, True, True)", "may differentiate twice"),
        ("needless-grad", "optimizer = type(optimizer)([*net.parameters()], lr=0.1)", "to an optimizer"),
        ("needless-grad", "each(net, lambda m: print(m.weight.grad))", "may use the gradients"),
        ("channels-last", "each(net, lambda m: m.weight.data.view(-1)[::2].zero_())", "writes through a view"),
        ("channels-last", "nn.init.eye_(net.stem.weight.flatten(1))", "writes through a view"),
        ("channels-last", "[o.load_state_dict(torch.load('o.pt')) for o in [optimizer]]", "optimizer's state"),
    ],
)
def test_a_line_that_no_run_reached_is_named(late, rule, code, reason):
    (finding,) = late(code).findings(rule)
    assert reason in finding.declined and "train.py:26" in finding.declined


def test_a_mask_that_changes_is_passed_on(late):
    plain, opened = late("net.past = net.past[:99, :99]"), late("net.past.fill_(1)")
    assert "is_causal=True" in plain.patched(plain.fix("manual-attention"))
    assert "attn_mask=self.past != 0" in opened.patched(opened.fix("manual-attention"))


def test_a_view_in_code_that_did_not_run_is_a_precaution(late):
    fix = late("print(net.stem.weight.view(-1), x.view(x.dtype))").fix("channels-last")
    assert [edit.text for edit in fix.precautions] == ["reshape"] and len(fix.edits) == 2


@pytest.mark.parametrize(
    ("code", "form"),
    [(NOISE, "fused"), ("from torch.amp import GradScaler as S", "foreach"), ("net.requires_grad_(True)", "foreach")],
)
def test_sgd_is_fused_only_if_its_first_step_updates_every_weight(late, monkeypatch, code, form):
    monkeypatch.setattr("advisor_rules.kernels.unfused_optimizer.SMALLEST_SHARE", 0)
    probe = late(code, fused=False)
    assert f"momentum=0.9, {form}=True" in probe.patched(probe.fix("unfused-optimizer"))


SIDE_LOSS = """
import torch
from torch import nn

main, side = nn.Linear(4, 4), nn.Linear(4, 4)
optimizer = torch.optim.SGD([*main.parameters(), *side.parameters()], lr=0.01)
terms = dict()

def note(name, value):
    terms[name] = value

def total(epoch):
    if epoch > 400:
        return terms["main"] + {late}
    return terms["main"]

for epoch in range(500):
    for x in torch.randn(6, 8, 4):
        extra = side(x).square().mean()
        note("side", extra)
        terms["main"] = main(x).square().mean()
        optimizer.zero_grad(); total(epoch).backward(); optimizer.step()
"""


def test_a_term_that_joins_the_loss_late_keeps_its_graph(lab):
    assert not lab.probe(SIDE_LOSS.format(late='terms["side"]')).diagnose("needless-grad").candidates


PICTURES = """
import sys
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

class Pictures(Dataset):
    def __init__(self, count):
        self.count, self.transform = count, T.Compose([T.Resize(64), {crop}T.ToTensor()])

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(Image.new("L", (512, 512), index % 256)), index % 2

torch.manual_seed(0)
loader = DataLoader(Pictures(int(sys.argv[1])), batch_size=4)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(4):
    for step, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[:, 0, 0, :4]), y).backward()
        optimizer.step()
        if step == 20:
            sys.exit(print(x.shape[0], y.tolist()))
"""


@pytest.mark.parametrize(("crop", "name"), [("", "CachedDataset"), ("T.RandomCrop(8), ", "PartlyCached")])
def test_a_cache_steps_aside_for_a_far_larger_dataset(lab, crop, name):
    probe = lab.probe(PICTURES.format(crop=crop), arguments=["48"])
    fix = probe.fix("repeated-transform")
    (definition,) = fix.precautions
    assert ast.parse(definition.text).body[0].name == name
    (lab.folder / "train.py").write_text(probe.patched(fix))
    command = [sys.executable, "train.py", str(10**9)]
    done = subprocess.run(command, cwd=lab.folder, capture_output=True, text=True, timeout=120)
    assert done.stdout == "4 [0, 1, 0, 1]\n", done.stderr


MASKED = """
import torch
from torch.utils.data import DataLoader, TensorDataset

def blank(rows):
    rows[:, 0] = 0

model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
whole = DataLoader(TensorDataset(torch.randn(96, 4)), 8)
for epoch in range(3):
    for (x,) in whole:
        target = x.cuda()
        blank(x.view(-1, 4))
        optimizer.zero_grad(); (model(x.cuda()) - target).square().mean().backward(); optimizer.step()
"""


def test_an_upload_waits_if_its_batch_is_changed_in_place(lab):
    probe = lab.probe(MASKED)
    patched = probe.patched(probe.fix("pin-memory"))
    assert "pin_memory=True" in patched and "non_blocking" not in patched
