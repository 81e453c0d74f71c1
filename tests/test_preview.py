import pytest
import torch

from cuda_scripts import SMALL, script
from harness import Lab

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a preview needs a machine without a GPU")

HAS_NEW_FLAGS = hasattr(torch.backends, "fp32_precision")
SCRIPT = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.cuda.set_device(0)
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    {flag}
    device = torch.device("cuda:0")
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).cuda()
    torch.save(model.state_dict(), "model.pt")
    model.load_state_dict(torch.load("model.pt", map_location="cuda"))
    assert next(model.parameters()).is_cuda and not torch.ones(1).is_cuda
    assert torch.cuda.FloatTensor(2).device == torch.ones(1).type(torch.cuda.FloatTensor).device == device
    optimizer = torch.optim.Adam(model.parameters())
    generator = torch.Generator(device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for epoch in range(3):
        for x, y in DataLoader(TensorDataset(torch.randn(48, 8), torch.randn(48, 1)), 4):
            y.sum().item()
            x, y = x.to(device), y.cuda()
            noise = torch.randn(4, 8, device=x.device, generator=generator) + torch.zeros(4, 8).to(device)
            loss = (model(x + noise) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loss > 0:
                loss.detach().cpu().item()
            torch.cuda.synchronize()
        end.record()
        print(start.elapsed_time(end), torch.cuda.max_memory_allocated(), torch.cuda.get_device_name(0))
"""

TUNED = """
    import torch
    from torch import nn

    torch.set_float32_matmul_precision("high")
    torch.set_default_device("cuda")
    model = nn.Linear(8, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cuda")
    for step in range(20):
        x = torch.randn(4, 8, device="cpu", pin_memory=True).pin_memory().cuda(non_blocking=True)
        with torch.autocast(model.weight.device.type, dtype=torch.float16):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.fixture(scope="module")
def probe(launcher, tmp_path_factory):
    script = SCRIPT.replace("{flag}", 'torch.backends.cudnn.conv.fp32_precision = "tf32"' * HAS_NEW_FLAGS)
    return Lab(launcher, tmp_path_factory.mktemp("preview")).probe(script)


def listed(work):
    return sorted((each.site.line, each.name, each.calls_per_step) for each in work)


def test_only_tensors_on_the_device_sync(probe):
    assert listed(probe.evidence.survey.preview.syncs) == [(26, "__bool__", 1), (27, "cpu", 1), (28, "synchronize", 1)]


def test_uploads_and_fp32_work_are_listed_by_line(probe):
    preview = probe.evidence.survey.preview
    assert listed(preview.uploads) == [(20, "cuda", 1), (20, "to", 1), (21, "to", 1)]
    assert listed(preview.fp32_math) == [(22, "linear", 2)]


def test_findings_have_patches_and_no_cost(probe):
    expected = {
        "pin-memory": "x.to(device, non_blocking=True), y.cuda(non_blocking=True)",
        "idle-accelerator": "+ torch.zeros(4, 8, device=device)\n",
        "amp": "output = model(x + noise).float()",
        "tf32": 'matmul.fp32_precision = "tf32"' if HAS_NEW_FLAGS else "allow_tf32 = True",
    }
    for rule, code in expected.items():
        (finding,) = probe.findings(rule)
        assert finding.cost.share is None
        assert finding.evidence[0].startswith("Preview")
        assert code in probe.patched(probe.fix(rule))
    together = probe.evidence.project.patched(edit for rule in expected for edit in probe.fix(rule).edits)
    assert all(code in together["train.py"].decode() for code in expected.values())


def test_a_tuned_script_gets_no_finding(lab):
    probe = lab.probe(TUNED)
    assert {probe.state(rule) for rule in ("amp", "tf32", "pin-memory", "idle-accelerator")} == {"passed"}


@pytest.mark.parametrize(
    ("trip", "mended"),
    [
        ("x = x.cpu().clamp(-1, 1).to(device)", "x = x.clamp(-1, 1).to(device)"),
        ("x = x.cpu().mul_(2).to(device)", None),
        ("host = x.cpu().numpy(); y = host * 2; x = torch.from_numpy(y).to(device)", None),
    ],
)
def test_a_round_trip_is_found_and_mended_only_within_one_chain(lab, trip, mended):
    probe = lab.probe(script(SMALL, before=trip, batches=12))
    (finding,) = probe.findings("idle-accelerator")
    assert "to the host and back" in finding.title
    assert mended in probe.patched(probe.fix("idle-accelerator")) if mended else finding.declined
