import runpy

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from advisor_rules.data import frozen_features

pytestmark = pytest.mark.slow

SET_UP = """
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

def frozen(*layers):
    return nn.Sequential(nn.Conv2d(3, 16, 3), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).requires_grad_(False)

class Pictures(Dataset):
    def __init__(self):
        self.pictures = torch.randn(44, 3, 24, 24)

    def __len__(self):
        return 44

    def __getitem__(self, index):
        return self.pictures[index], index % 2

torch.manual_seed(0)
head = nn.Linear(16, 2)
optimizer = torch.optim.Adam(head.parameters(), lr=0.1)
"""

PROBE = """
def train(body, loader, device):
    body.eval()
    total = 0
    for step, (x, y) in enumerate(loader):
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        with torch.no_grad():
            found = body(x / 2)
        found /= 2
        loss = nn.functional.cross_entropy(head(nn.functional.dropout(found, 0.1)), y)
        loss.backward()
        optimizer.step()
        total += loss.item() * x.size(0)
    return total

@torch.no_grad()
def test(body, loader):
    right = 0
    for batch in loader:
        right += (head(body(batch[0])).argmax(1) == batch[1]).sum().item()
    return right

if __name__ == "__main__":
    body = frozen(nn.BatchNorm2d(16), nn.Dropout())
    training, testing = DataLoader(Pictures(), 8, shuffle=True), DataLoader(Pictures(), 8)
    for epoch in range(4):
        print(f"{train(body, training, 'cpu'):.3f}", test(body, testing))
"""


@pytest.fixture(autouse=True)
def any_share(monkeypatch):
    """The models are tiny, and several share one script."""
    monkeypatch.setattr(frozen_features, "SMALLEST_SHARE", 0)


def passes_through(cached_features, body, passes, **options):
    """How many samples the model sees in some passes, and the last batch."""
    loader, counts = DataLoader(TensorDataset(torch.randn(12, 3, 8, 8)), 4), []

    def encode(batch):
        counts.append(len(batch[0]))
        return (body(batch[0]),)

    for before_pass in passes:
        before_pass()
        last = list(cached_features(loader, body, encode, **options))[-1][0]
    return sum(counts), last


def test_features_are_computed_once_unless_another_run_makes_that_wrong(lab):
    patched = lab.probe(SET_UP + PROBE).proven("frozen-features")
    assert "for step, (found, y) in enumerate(cached_features(loader, body, encode" in patched
    assert patched.count(" in cached_features(loader, body, encode") == 1

    script = runpy.run_path(str(lab.folder / "train.py"))
    cache, body = script["cached_features"], script["frozen"](torch.nn.BatchNorm2d(16))
    assert passes_through(cache, body, [body.eval] * 3)[0] == 12
    assert passes_through(cache, body, [body.eval] * 3, most_bytes=100)[0] == 4 + 3 * 12
    assert passes_through(cache, body, [body.train] * 3)[0] == 3 * 12
    count, last = passes_through(cache, body, [body.eval, body.requires_grad_])
    assert count == 2 * 12 and last.requires_grad


WITHIN = """
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = frozen(nn.BatchNorm2d(16)), head

    def forward(self, x: torch.Tensor):
        count = x.size(0)
        with torch.no_grad():
            x = self.body(x)
        return self.head(x.view(count, -1) * 2)

model, loader = Classifier(), DataLoader(Pictures(), 8, shuffle=True)
for epoch in range(4):
    model.train()
    model.body.eval()
    for pictures, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pictures), labels).backward()
        optimizer.step()
torch.save(model.state_dict(), "model.pt")
"""


def test_a_frozen_part_of_the_users_model_is_cached_and_the_renamed_loop_can_be_timed(lab):
    probe = lab.probe(SET_UP + WITHIN)
    fix = probe.fix("frozen-features")
    assert "for features, labels in cached_features(loader, model.body, encode):" in probe.patched(fix)
    assert probe.gate(fix).passed
    comparison = probe.bench().comparison([], [fix])
    comparison.add_pair()
    before, after = comparison.pairs[0]
    assert before.timing.units == after.timing.units > 0


SEVERAL = """
class Noisy(Pictures):
    def __getitem__(self, index):
        return self.pictures[index] + torch.randn(1), index % 2

{models}
loader = DataLoader(Pictures(), 8, shuffle=True)
augmented = DataLoader(Noisy(), 8)
for epoch in range(6):
    for x, y in loader:
{body}
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(found), y).backward()
        optimizer.step()
    if epoch == 4:
        {late}
"""


def several(lab, models, lines, late="pass"):
    """The finding for each model, which has a class of its own."""
    classes = "".join(
        f"class {name.title()}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n"
        f"        self.layers = nn.Sequential(nn.Conv2d(3, 16, 3), {layers})\n"
        f"    def forward(self, x):\n        return self.layers(x).mean((2, 3))\n"
        f"{name} = {name.title()}().requires_grad_(False){mode}\n"
        for name, (layers, mode) in models.items()
    )
    body = "\n".join(f"        {line}" for line in lines)
    script = SET_UP + SEVERAL.format(models=classes, body=body, late=late)
    findings = lab.probe(script).findings("frozen-features")
    return {each.evidence[0].split("`")[1].lower(): each for each in findings}


EVAL = "", ".eval()"


def test_a_model_whose_output_depends_on_more_than_the_sample_is_no_finding(lab):
    models = {
        "plain": EVAL,
        "normed": ("nn.BatchNorm2d(16)", ""),
        "dropped": ("nn.Dropout()", ""),
        **dict.fromkeys(["jittered", "scheduled", "averaged", "refreshed", "unsteady"], EVAL),
    }
    lines = [
        "found = plain(x) + normed(x) + dropped(x) + averaged(x) + refreshed(x)",
        "found = found + jittered(x + torch.randn_like(x)) + scheduled(x * (1 + epoch))",
        "found = found + unsteady(next(iter(augmented))[0]).mean()",
        "averaged.layers[0].weight.data.mul_(0.9999)",
    ]
    assert list(several(lab, models, lines, "refreshed.load_state_dict(plain.state_dict())")) == ["plain"]


def test_what_the_survey_never_reached_declines_the_patch(lab):
    models = dict.fromkeys(["thawed", "hooked", "switched", "augments"], EVAL) | {"idle": ("nn.Dropout(0)", "")}
    lines = [
        "found = thawed(x) + hooked(x) + switched(x) + idle(x)",
        "if epoch == 5: switched.train()",
        "if epoch == 5: x = x + torch.randn_like(x)",
        "found = found + augments(x)",
    ]
    found = several(lab, models, lines, "thawed.requires_grad_(True); hooked.register_forward_hook(print)")
    reasons = {
        "thawed": "is frozen",
        "hooked": "a hook",
        "switched": "the mode",
        "idle": "in train mode",
        "augments": "changes the batch",
    }
    assert {name: reason in (found[name].declined or "") for name, reason in reasons.items()} == dict.fromkeys(
        reasons, True
    )
    assert all(each.advice for each in found.values())


BY_HAND = """
body, pictures, labels = frozen().eval(), torch.randn(48, 3, 24, 24), torch.arange(48) % 2
for epoch in range({epochs}):
    for rows in torch.randperm(48).split(8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(body(pictures[rows])), labels[rows]).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("epochs", "state"), [(5, "finding"), (1, "passed")])
def test_batches_cut_by_hand_count_if_they_come_round_again(lab, epochs, state):
    assert lab.probe(SET_UP + BY_HAND.format(epochs=epochs)).state("frozen-features") == state
