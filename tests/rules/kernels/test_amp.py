"""Patches are written for CUDA from a preview, then executed under the CPU's autocast and scaler."""

import math

import pytest
import torch

from advisor.testing import Lab

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a preview needs a machine without a GPU")

FRAGILE = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    device = torch.device("cuda")


    class Centre(nn.Module):
        def forward(self, x):
            x = x + 3000
            return x - x.mean(1, keepdim=True)


    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1))
            self.centre = Centre()
            self.head = nn.Sequential(nn.Linear(16, 1), nn.Sigmoid())
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            x = self.body(x)
            weights = x.masked_fill(x < -2, -1e9).softmax(1)
            table = torch.zeros(x.shape, device=x.device)
            table[torch.arange(len(x), device=x.device)] = x
            return self.head(self.centre(x) + table * weights)


    model = Net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    criterion = nn.BCELoss()
    losses = []
    for step in range(24):
        x = torch.randn(32, 8).to(device)
        loss = criterion(model(x), (x[:, :1] > 0).float())
        (loss / 2).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        assert model.calls == model.body[1].num_batches_tracked == step + 1
"""

TWO_OPTIMIZERS = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    device = "cuda"


    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x, scale):
            x = self.layer(x) * scale
            return x, (x[:1], x[1:])


    class Decoder(nn.Linear):
        def forward(self, x):
            return {"guess": super().forward(x), "size": len(x)}


    def train(encoder, decoder, first, second):
        for step in range(20):
            x = torch.randn(16, 8).to(device)
            code, parts = encoder(x, scale=2)
            result = decoder(code)
            loss = (result["guess"] - x).square().sum() / result["size"]
            first.zero_grad()
            second.zero_grad()
            loss.backward()
            if step >= 0:
                nn.utils.clip_grad_value_(encoder.parameters(), 0.1)
            first.step()
            second.step()
            parts[0].detach().cpu().numpy(), result["guess"].detach().cpu().numpy()
            losses.append(loss.item())
            {extra}


    def main():
        encoder, decoder = Encoder().to(device), Decoder(8, 8).to(device)
        train(encoder, decoder, *[torch.optim.SGD(each.parameters(), 0.05) for each in (encoder, decoder)])


    losses = []
    main()
"""

OVERFLOWS = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)).to("cuda")
    model[1].weight.data *= 1e6
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for step in range(20):
        optimizer.zero_grad()
        loss = model(torch.randn(16, 8).to("cuda")).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
"""


@pytest.fixture(scope="module")
def fragile(launcher, tmp_path_factory):
    return Lab(launcher, tmp_path_factory.mktemp("fragile")).probe(FRAGILE)


def with_rnn(probe):
    """An RNN is what makes a preview choose fp16."""
    return probe.pretending(models=[m.model_copy(update={"layers": ["GRU"]}) for m in probe.evidence.survey.models])


def losses_on_cpu(code):
    variables = {}
    exec(code.replace('"cuda"', '"cpu"'), variables)
    return variables["losses"]


def trains_alike(probe):
    patched = probe.patched(probe.fix("amp"))
    before, after = losses_on_cpu(probe.evidence.project.text("train.py")), losses_on_cpu(patched)
    assert all(map(math.isfinite, after))
    assert after != before, "autocast did not execute"
    assert after == pytest.approx(before, rel=0.05)
    return patched


def test_bf16_keeps_what_is_fragile_in_fp32(fragile):
    patched = trains_alike(fragile)
    assert '@torch.autocast("cuda", enabled=False)\n    def forward(self, x):\n        x = x.float()\n' in patched
    assert "Fp32Sigmoid())" in patched
    assert "] = x.float()" in patched
    assert "bfloat16):\n        output = model(x)\n    loss = criterion(output," in patched
    assert "scaler" not in patched
    assert "x.masked_fill" in patched
    assert "`centre` stays in fp32, because it drifts" in fragile.fix("amp").caveat


def test_fp16_scales_across_accumulation_and_unscales_before_clipping(fragile):
    patched = trains_alike(with_rnn(fragile))
    assert "x.float().masked_fill" in patched
    assert "    scaler.scale(loss / 2).backward()\n    if step % 2:\n        scaler.unscale_(optimizer)\n" in patched
    assert "        scaler.step(optimizer)\n        scaler.update()\n" in patched


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_the_patch_changes_nothing_without_a_gpu(fragile):
    def on_cpu(code):
        variables = {}
        exec(code.replace('torch.device("cuda")', '"cpu"'), variables)
        return variables["losses"]

    probe = with_rnn(fragile)
    assert on_cpu(probe.patched(probe.fix("amp"))) == on_cpu(probe.evidence.project.text("train.py"))


def test_a_cpu_gets_bf16_only_with_the_units_for_it(fragile):
    assert fragile.pretending({"cpu_bf16": False}, preview=None).state("amp") == "not measured"
    trace = fragile.evidence.trace
    operators = [trace.operators[0].model_copy(update={"name": "aten::mm", "share": 100})]
    probe = fragile.pretending({"cpu_bf16": True}, trace.model_copy(update={"operators": operators}), preview=None)
    assert 'torch.autocast("cpu", dtype=torch.bfloat16)' in trains_alike(probe)


def test_several_optimizers_share_one_update_and_outputs_leave_in_fp32(lab):
    probe = lab.probe(TWO_OPTIMIZERS.replace("{extra}", ""))
    assert "parts = tuple(part.float() for part in parts)" in trains_alike(probe)
    patched = trains_alike(with_rnn(probe))
    assert "scaler.unscale_(first)\n        scaler.unscale_(second)\n        if step >= 0:" in patched
    assert "scaler.step(first)\n        scaler.step(second)\n        scaler.update()\n" in patched
    assert "\nscaler = torch.amp.GradScaler" in patched


def test_a_gradient_read_that_did_not_run_rules_out_the_scaler(lab):
    probe = lab.probe(TWO_OPTIMIZERS.replace("{extra}", "if step < 0: print(decoder.weight.grad.norm())"))
    assert "scaled and unscaled" in with_rnn(probe).findings("amp")[0].declined


def test_the_layer_that_overflows_stays_in_fp32(lab):
    probe = lab.probe(OVERFLOWS)
    assert "Fp32" not in probe.patched(probe.fix("amp"))
    assert "nn.Sequential(nn.Linear(8, 8), Fp32Linear(8, 8), nn.LayerNorm(8), nn.Linear" in trains_alike(
        with_rnn(probe)
    )
