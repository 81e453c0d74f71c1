"""The CUDA rules from evidence to a patch that passes the gate. Only a GPU can run these."""

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU, and this machine has none")

SCRIPT = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    {flag}
    device = torch.device("cuda")
    model = nn.Sequential({layers}).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(TensorDataset(torch.randn(12 * {batch}, {shape})), {batch})
    for epoch in range(3):
        for (x,) in loader:
            x = x.to(device)
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
"""
PRODUCTS = {"layers": "*[nn.Linear(4096, 4096) for _ in range(8)]", "batch": 4, "shape": "512, 4096"}
CONVOLUTIONS = {"layers": "*[nn.Conv2d(64, 64, 5, padding=2) for _ in range(16)]", "batch": 16, "shape": "64, 96, 96"}
UPLOADS = {"layers": "nn.Linear(4096, 8)", "batch": 4, "shape": "512, 4096"}


@pytest.mark.parametrize(
    ("rule", "workload", "flag"),
    [
        ("amp", PRODUCTS, ""),
        ("tf32", PRODUCTS, ""),
        ("cudnn-benchmark", CONVOLUTIONS, ""),
        ("cudnn-disabled", CONVOLUTIONS, "torch.backends.cudnn.enabled = False"),
        ("pin-memory", UPLOADS, ""),
    ],
)
def test_the_patch_is_proven(lab, rule, workload, flag):
    probe = lab.probe(SCRIPT.format(flag=flag, **workload))
    (outcome,) = probe.diagnose(rule).outcomes
    if outcome.state in ("not applicable", "not measured"):
        pytest.skip(outcome.reason)
    probe.proven(rule)
