MODEL = """
import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.drop, self.softmax = nn.Linear(16, 48), None, None
        self.scale = 0.3
        self.register_buffer("lower", torch.ones(64, 64).tril().view(1, 1, 64, 64))
        self.register_buffer("band", torch.ones(64, 64).tril().triu(-100))
        self.register_buffer("offsets", torch.randn(48, 48))
        self.temperature = nn.Parameter(torch.ones(()))
        self.thin = nn.Dropout(0.1)
{methods}
    def forward(self, x):
        q, k, v = self.project(x).view(4, 48, 3, 2, 8).permute(2, 0, 3, 1, 4)
        real = (torch.arange(48) < 40 + 8 * x[:, :1, 0].sigmoid())[:, None, None]
        return {calls}


model = Mixer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(30):
    optimizer.zero_grad()
    (model(torch.randn(4, 48, 16)) - 1).square().mean().backward()
    optimizer.step()
"""


def script(**bodies):
    methods = "".join(
        f"\n    def {name}(self, q, k, v, real):\n" + "".join(f"        {line}\n" for line in body)
        for name, body in bodies.items()
    )
    return MODEL.format(methods=methods, calls=" + ".join(f"self.{name}(q, k, v, real)" for name in bodies))


def test_every_spelling_is_fused_with_its_own_mask_and_scale(lab):
    probe = lab.probe(
        script(
            buffer=[
                "T = q.size(2)",
                "att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))",
                "att = att.masked_fill(self.lower[:, :, :T, :T] == 0, float('-inf'))",
                "att = F.softmax(att, dim=-1)",
                "return att @ v",
            ],
            in_place=[
                "s = torch.matmul(q, k.mT)",
                "s /= 4",
                "future = torch.triu(torch.ones(48, 48, device=s.device), diagonal=1).bool()",
                "s.masked_fill_(future, -1e9)",
                "return torch.matmul(s.softmax(3), v)",
            ],
            padded=[
                "s = torch.einsum('bqhd,bkhd->bhqk', q.transpose(1, 2), k.transpose(1, 2)) * self.scale",
                "if real is not None:",
                "    s = s.masked_fill(~real, -1e9)",
                "w = torch.softmax(s.float(), dim=-1).type_as(q)",
                "return torch.einsum('bhqk,bhkd->bqhd', w, v).transpose(1, 2)",
            ],
            added=["return F.softmax(q @ k.transpose(2, 3) / 3.0 + self.offsets, -1) @ v"],
            additive=[
                "ahead = torch.full((48, 48), float('-inf')).triu(1)",
                "return (q @ k.mT / 5 + ahead).softmax(-1) @ v",
            ],
            positions=[
                "at = torch.arange(48)",
                "return (q @ k.mT / 6).masked_fill(at[None, :] > at[:, None], -torch.inf).softmax(-1) @ v",
            ],
            flat=[
                "a, b, c = (each.flatten(0, 1) for each in (q, k, v))",
                "out = torch.bmm(torch.bmm(a, b.transpose(1, 2)).softmax(-1), c)",
                "return out.view(4, 2, 48, 8)",
            ],
            window=[
                "s = (q @ k.mT).masked_fill(self.band[:48, :48] == 0, -math.inf)",
                "return s.softmax(-1) @ v",
            ],
        )
    )
    assert (probe.fix("manual-attention").effect, probe.fix("manual-attention").caveat) == ("rounding", None)
    patched = probe.proven("manual-attention")
    assert patched.count("scaled_dot_product_attention") == 8
    assert "is_causal=True, scale=1 / 5)" in patched and "is_causal=True, scale=1 / 6)" in patched
    assert "(q, k, v, is_causal=True)" in patched and "is_causal=True, scale=1 / 4)" in patched
    assert "attn_mask=real if real is not None else None, scale=self.scale" in patched
    assert "attn_mask=self.band[:48, :48] != 0" in patched, "a window is causal only while sequences are short"
    assert "future" not in patched and 'register_buffer("lower"' in patched


def test_unsafe_attention_is_left_and_dropout_changes_the_class(lab):
    probe = lab.probe(
        script(
            kept=["w = (q @ k.mT).softmax(-1)", "out = w @ v", "self.last = w.detach()", "return out"],
            learned=["return (q @ k.mT * self.temperature).softmax(-1) @ v"],
            columns=["return (q @ k.mT).softmax(-2) @ v"],
            soft=["return (q @ k.mT).masked_fill(~real, -5.0).softmax(-1) @ v"],
            rows=["return (q @ k.mT).masked_fill(~(real & real.mT), -1e9).softmax(-1) @ v"],
            moved=["w = (q @ k.mT).softmax(-1)", "q = q + 1", "return w @ v + q"],
            dropped=["w = self.thin((q @ k.mT).softmax(-1))", "return w @ v"],
        )
    )
    fix = probe.fix("manual-attention")
    assert fix.effect == "random-stream"
    assert probe.patched(fix).count("scaled_dot_product_attention") == 1
    assert "dropout_p=self.thin.p if self.thin.training else 0.0" in probe.patched(fix)
    for reason in ("also used", "is learned", "not over the keys", "may not hide", "whole row", "`q` changes"):
        assert reason in fix.caveat
