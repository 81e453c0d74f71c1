MODEL = """
import math

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
ROOT_TWO = math.sqrt(2)


class Net(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.layer, self.eps = nn.Linear(32, 32), eps
        self.gain, self.shift = nn.Parameter(torch.rand(32)), nn.Parameter(torch.rand(32))
{methods}
    def forward(self, x):
        x = self.layer(x)
        return {calls}


model = Net(1e-5)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(30):
    optimizer.zero_grad()
    model(torch.randn(8, 16, 32)).square().mean().backward()
    optimizer.step()
"""


def script(*bodies):
    methods = "".join(
        f"\n    def part{index}(self, x):\n" + "".join(f"        {line}\n" for line in body.split("; "))
        for index, body in enumerate(bodies)
    )
    return MODEL.format(methods=methods, calls=" + ".join(f"self.part{index}(x)" for index in range(len(bodies))))


SPELLINGS = {
    "return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))": (
        'gelu(x, approximate="tanh")'
    ),
    "u = x + 1; inner = 0.7978845608 * u * (1 + 0.044715 * u * u); return u * (1 + inner.tanh()) / 2": (
        'gelu(u, approximate="tanh")'
    ),
    "cdf = 0.5 * (1 + torch.erf(x / ROOT_TWO)); return x * cdf": "gelu(x)",
    "return self.layer(x / (1 + torch.exp(-x)))": "silu(x))",
    "h = self.layer(x); return h * torch.sigmoid(h) * x": "silu(h) * x",
    "e = (x - x.max(dim=1, keepdim=True).values).exp(); return e / e.sum(1, keepdim=True)": "softmax(x, dim=1)",
    "return x - x.exp().sum(-1, keepdim=True).log()": "log_softmax(x, dim=-1)",
    "mean = x.mean(-1, keepdim=True); var = ((x - mean) ** 2).mean(-1, keepdim=True); "
    "x = (x - mean) / torch.sqrt(var + self.eps); return self.gain * x + self.shift": (
        "layer_norm(x, x.shape[-1:], weight=self.gain, bias=self.shift, eps=self.eps)"
    ),
    "return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)": "rms_norm(x, x.shape[-1:], eps=1e-6)",
}


def test_formulas_are_known_by_their_values(lab):
    patched = lab.probe(script(*SPELLINGS)).proven("manual-activation")
    for call in SPELLINGS.values():
        assert f"nn.functional.{call}" in patched
    assert "inner" not in patched and "var =" not in patched


def test_near_misses_and_shared_values_are_left(lab):
    probe = lab.probe(
        script(
            "return x * torch.sigmoid(1.702 * x)",
            "return x * torch.sigmoid(x.detach())",
            "return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5)",
            "return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True, unbiased=False) + 1e-6)",
            "return torch.softmax(x, -1)",
            "gate = torch.sigmoid(x); y = x * gate; return y + gate",
        )
    )
    second = {"own_seconds": 1, "seconds": 1, "own_by_phase": {}, "by_phase": {}}
    alike = [line.model_copy(update=second) for line in probe.evidence.survey.lines]
    (finding,) = probe.pretending({}, lines=alike).findings("manual-activation")
    assert finding.title.startswith("`silu` written") and len(finding.evidence) == 2
    assert "`gate` is also read" in finding.declined
