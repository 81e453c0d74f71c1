"""channels-last, allocator-churn and thread-count."""

import platform

import pytest

pytestmark = pytest.mark.slow

CONVOLUTIONS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Dropout(0.1))
        self.head = nn.Linear(32 * 12 * 12, 2)

    def forward(self, x):
        return self.head(self.features(x).view(len(x), -1)).view(-1)

net = Net()
{setup}
optimizer = torch.optim.SGD(net.parameters(), lr=0.001)
images = torch.randn(16, 3, 16, 16)
for step in range(20):
    optimizer.zero_grad(); net(images).square().mean().backward(); optimizer.step()

def export():
    {export}
"""


def test_views_are_mended_where_the_layout_may_reach_them(lab):
    script = CONVOLUTIONS.format(setup="", export="return [p.view(-1) for p in net.parameters()]")
    patched = lab.probe(script).proven("channels-last")
    assert "net = Net().to(memory_format=torch.channels_last)" in patched
    assert ".reshape(len(x), -1)).view(-1)" in patched
    assert "p.reshape(-1)" in patched


def test_the_conversion_follows_random_initialisation(lab):
    probe = lab.probe(CONVOLUTIONS.format(setup="nn.init.normal_(net.features[2].weight, 0, 0.1)", export="pass"))
    assert "net.to(memory_format=torch.channels_last)\nfor step" in probe.patched(probe.fix("channels-last"))


@pytest.mark.parametrize(
    ("export", "reason"),
    [("net.features[0].weight.view(-1).zero_()", "writes through a view"), ("import safetensors", "safetensors")],
)
def test_code_that_needs_the_layout_is_declined(lab, export, reason):
    assert reason in lab.probe(CONVOLUTIONS.format(setup="", export=export)).findings("channels-last")[0].declined


LINEAR = """
import torch

{setup}
model = torch.nn.Linear(4, {width})
for step in range(14):
    model(torch.ones({rows}, 4)).square().mean().backward()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is not glibc's")
@pytest.mark.thorough
def test_tensors_above_the_mmap_threshold_fault_on_every_step(lab):
    probe = lab.probe(LINEAR.format(setup="", width=4096, rows=2100))
    assert probe.gate(probe.fix("allocator-churn")).effect == "exact"
    assert 'if platform.libc_ver()[0] == "glibc":' in probe.proven("allocator-churn")


def test_more_threads_than_cores_are_lowered_where_they_are_set(lab):
    probe = lab.probe(LINEAR.format(setup="THREADS = 257\ntorch.set_num_threads(THREADS)", width=4, rows=4))
    assert probe.state("allocator-churn") == "passed"
    assert f"THREADS = {probe.evidence.environment.cores}\n" in probe.proven("thread-count")
