import pytest

RULE = "recomputed-constant"
SCRIPT = """
    import math, random
    import torch

    SCALE = 2.0

    def angle(place):
        return math.sin(place)

    class Net(torch.nn.Linear):
        def table(self, count):
            rows = [[angle(p * k) * SCALE for k in range(self.in_features)] for p in range(count)]
            return torch.tensor(rows)

        def forward(self, x):
            places = self.table(len(x))
            return super().forward(x + places)

    torch.manual_seed(0)
    net = Net(16, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for epoch in range(2):
        with torch.inference_mode():
            print(net(torch.ones(8, 16)).sum().item())
        for step in range(5):
            loss = net(torch.randn(8, 16)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""


def test_a_table_is_cached_and_still_serves_training_after_inference_mode(lab):
    assert "lru_cache" in lab.probe(SCRIPT.replace("x + places", "x.requires_grad_() * places")).proven(RULE)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("        for step", "        if epoch == 40: SCALE = 1.0\n        for step", "`SCALE` may be changed"),
        (
            "            return super",
            "            if epoch == 40: places.mul_(2)\n            return super",
            "in place",
        ),
        ("math.sin(place)", "math.sin(place) if place < 999 else random.random()", "`random`"),
        ("* SCALE for", "* self.training for", "its object's state"),
    ],
)
def test_a_table_that_may_change_is_not_cached(lab, old, new, said):
    (finding,) = lab.probe(SCRIPT.replace(old, new)).findings(RULE)
    assert said in finding.declined


def test_a_constant_line_is_named_and_a_changing_table_is_not(lab):
    changing = SCRIPT.replace("torch.tensor(rows)", "torch.tensor(rows) + torch.rand(1)").replace(
        "angle(p * k)", "random.random()"
    )
    probe = lab.probe(changing.replace("x + places", "x + places + torch.arange(128.0).view(8, 16).cos()"))
    assert [
        (each.line, "`cos`" in each.evidence[0] or "`arange`" in each.evidence[0]) for each in probe.findings(RULE)
    ] == [(16, True)]
