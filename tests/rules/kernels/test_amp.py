"""Each patch is written from a run on a card, and passes the gate there. A card from before Ampere gets fp16."""

import pytest

from advisor.testing import Lab
from cards import launcher_in

pytestmark = pytest.mark.slow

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


CLOSURE = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to("cuda")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


    def train(x):
        def closure():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            return loss

        loss = optimizer.step(closure)
        return loss.item()


    for step in range(20):
        print(train(torch.randn(16, 8).to("cuda")))
"""


@pytest.fixture(autouse=True)
def any_arithmetic_counts(monkeypatch):
    for name in ("SMALLEST_SHARE", "SMALLEST_KERNEL_SHARE"):
        monkeypatch.setattr(f"advisor_rules.kernels.amp.{name}", 0)


@pytest.fixture(scope="module")
def launcher_on_turing(stand_in):
    with launcher_in(stand_in | {"STUBCUDA_SM": "75"}) as shared:
        yield shared


@pytest.fixture
def turing(launcher_on_turing, tmp_path):
    return Lab(launcher_on_turing, tmp_path)


@pytest.fixture
def ampere(stand_in, gpu_lab):
    return gpu_lab


def losses_on_cpu(code):
    variables = {}
    exec(code, variables)
    return variables["losses"]


def test_bf16_keeps_what_is_fragile_in_fp32(ampere):
    probe = ampere.probe(FRAGILE)
    assert "`centre` stays in fp32, because it drifts" in probe.fix("amp").caveat
    patched = probe.proven("amp")
    assert '@torch.autocast("cuda", enabled=False)\n    def forward(self, x):\n        x = x.float()\n' in patched
    assert "Fp32Sigmoid())" in patched
    assert "] = x.float()" in patched
    assert "bfloat16):\n        output = model(x)\n    loss = criterion(output," in patched
    assert "scaler" not in patched
    assert "x.masked_fill" in patched


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.thorough
def test_fp16_scales_across_accumulation_and_changes_nothing_without_a_gpu(turing):
    probe = turing.probe(FRAGILE)
    before, patched = probe.evidence.project.text("train.py"), probe.proven("amp")
    assert "x.float().masked_fill" in patched
    assert "    scaler.scale(loss / 2).backward()\n    if step % 2:\n        scaler.unscale_(optimizer)\n" in patched
    assert "        scaler.step(optimizer)\n        scaler.update()\n" in patched
    old, new = (losses_on_cpu(each.replace('torch.device("cuda")', '"cpu"')) for each in (before, patched))
    assert old == new


@pytest.mark.thorough
def test_calls_that_can_get_no_line_of_their_own_go_through_a_helper(ampere):
    parts = "loss = torch.cat([model(part) for part in torch.randn(16, 8).cuda().split(8)]).square().mean()"
    script = OVERFLOWS.replace("1e6", "1").replace('loss = model(torch.randn(16, 8).to("cuda")).square().mean()', parts)
    patched = ampere.probe(script).proven("amp")
    assert "[with_autocast(model, part).float() for part in" in patched and patched.count("def with_autocast") == 1


def test_a_cpu_gets_bf16_only_with_the_units_for_it(launcher, tmp_path):
    probe = Lab(launcher, tmp_path).probe(FRAGILE)
    if not probe.evidence.survey.preview:
        pytest.skip("this replays a preview, which needs a machine without a GPU")
    assert probe.pretending({"cpu_bf16": False}, preview=None).state("amp") == "not measured"
    trace = probe.evidence.trace
    operators = [trace.operators[0].model_copy(update={"name": "aten::mm", "share": 100})]
    probe = probe.pretending({"cpu_bf16": True}, trace.model_copy(update={"operators": operators}), preview=None)
    texts = probe.evidence.project.text("train.py"), probe.patched(probe.fix("amp"))
    assert 'torch.autocast("cpu", dtype=torch.bfloat16)' in texts[1]
    before, after = (losses_on_cpu(each.replace('"cuda"', '"cpu"')) for each in texts)
    assert after != before and after == pytest.approx(before, rel=0.05)


def test_several_optimizers_share_one_update_and_outputs_leave_in_fp32(turing):
    patched = turing.probe(TWO_OPTIMIZERS.replace("{extra}", "")).proven("amp")
    assert "parts = tuple(part.float() for part in parts)" in patched
    assert "scaler.unscale_(first)\n        scaler.unscale_(second)\n        if step >= 0:" in patched
    assert "scaler.step(first)\n        scaler.step(second)\n        scaler.update()\n" in patched
    assert "\nscaler = torch.amp.GradScaler" in patched


def test_a_gradient_read_that_did_not_run_rules_out_the_scaler(turing):
    probe = turing.probe(TWO_OPTIMIZERS.replace("{extra}", "if step < 0: print(decoder.weight.grad.norm())"))
    assert "scaled and unscaled" in probe.findings("amp")[0].declined


def test_the_layer_that_overflows_stays_in_fp32(turing, ampere):
    probe = ampere.probe(OVERFLOWS)
    assert "Fp32" not in probe.patched(probe.fix("amp"))
    assert "(nn.Linear(8, 8), Fp32Linear(8, 8), nn.LayerNorm(8), nn.Linear" in turing.probe().proven("amp")


@pytest.mark.parametrize("step", ["loss = optimizer.step(closure)", "loss = optimizer.step(closure=closure)"])
@pytest.mark.thorough(after=1)
def test_fp16_calls_a_closure_before_the_scalers_step(turing, step):
    patched = turing.probe(CLOSURE.replace("loss = optimizer.step(closure)", step)).proven("amp")
    assert "        scaler.unscale_(optimizer)\n        nn.utils.clip_grad_norm_" in patched
    assert "    loss = closure()\n    scaler.step(optimizer)\n    scaler.update()\n" in patched


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("Adam(model.parameters(),", "LBFGS(model.parameters(), max_iter=3,", "LBFGS"),
        ("        return loss.item()", "        return (closure() if step < 0 else loss).item()", "the closure too"),
        ("torch.optim.Adam(", "(torch.optim.LBFGS if id(0) < 0 else torch.optim.Adam)(", "more than once"),
    ],
)
def test_a_closure_that_may_run_twice_rules_out_the_scaler(turing, old, new, reason):
    assert reason in turing.probe(CLOSURE.replace(old, new)).findings("amp")[0].declined
