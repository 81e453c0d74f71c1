import pytest
import torch

from advisor.trials.search.bundles import as_one_fix
from advisor_rules.values._remembering import REMEMBERED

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
        (
            "            return super",
            "            if epoch == 40: places.mul_(2)\n            return super",
            "in place",
        ),
        ("math.sin(place)", "math.sin(place) if place < 999 else random.random()", "`random`"),
    ],
)
def test_a_table_that_may_change_is_not_cached(lab, old, new, said):
    (finding,) = lab.probe(SCRIPT.replace(old, new)).findings(RULE)
    assert said in finding.declined


def test_settings_that_may_change_become_keys_of_the_cache(lab):
    text = SCRIPT.replace("        for step", "        if epoch == 40: SCALE = 1.0\n        for step")
    patched = lab.probe(text.replace("* SCALE for", "* SCALE * self.training for")).proven(RULE)
    assert "constant_part(SCALE, self.training, self.in_features, count)" in patched


def test_a_constant_line_is_named_and_a_changing_table_is_not(lab):
    changing = SCRIPT.replace("torch.tensor(rows)", "torch.tensor(rows) + torch.rand(1)").replace(
        "angle(p * k)", "random.random()"
    )
    probe = lab.probe(changing.replace("x + places", "x + places + torch.arange(128.0).view(8, 16).cos()"))
    assert [
        (each.line, "`cos`" in each.evidence[0] or "`arange`" in each.evidence[0]) for each in probe.findings(RULE)
    ] == [(16, True)]


INLINE = """
    import torch

    torch.manual_seed(0)
    graph, prompts = torch.rand(16, 16), torch.randn(16, 4)
    encoder, net = torch.nn.Linear(4, 16).eval(), torch.nn.Linear(16, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def loss_of(x):
        count = x.size(0)
        mask = x.new_zeros(count, count)
        for row in range(count):
            mask[row, : row + 1] = 1 / (row + 1)
        with torch.no_grad():
            anchors = encoder(prompts).tanh()
        return net(mask @ x @ (graph / graph.sum(1)) @ anchors).square().mean()

    for epoch in range(3):
        for step in range(5):
            loss = loss_of(torch.randn(12, 16))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(loss_of(torch.ones(5 + epoch, 16)).item())
        {}
"""


def test_constants_in_the_middle_of_other_code_get_functions_of_their_own(lab):
    probe = lab.probe(INLINE.format(""))
    fixes = [each.alternatives[0] for each in probe.diagnose(RULE).candidates]
    assert len(fixes) == 3, [each.declined for each in probe.findings(RULE)]
    result = probe.gate(as_one_fix(fixes))
    assert result.passed and probe.patched(as_one_fix(fixes)).count("def remembered") == 1, result.checks


def test_what_a_later_epoch_changes_without_a_trace_is_not_kept(lab):
    later = "if epoch == 40: graph.data.mul_(2); optimizer.add_param_group({'params': encoder.parameters()})"
    text = INLINE.format(later).replace(
        "        return net(", "        if len(x) > 99: mask[0] = 0\n        return net("
    )
    probe = lab.probe(text)
    assert len(probe.findings(RULE)) == 3 and not probe.diagnose(RULE).candidates


def test_the_cache_notices_writes_other_tensors_and_train_mode():
    names, calls = {"torch": torch}, []
    exec(REMEMBERED.format(name="remembered", torch="torch"), names)
    doubled = names["remembered"](lambda layer, values: calls.append(1) or layer(values) * 2)
    layer, values = torch.nn.Dropout(0).eval(), torch.ones(3)
    assert doubled(layer, values) is doubled(layer, values) and len(calls) == 1
    doubled(layer, values).zero_()
    assert doubled(layer, values).tolist() == [2] * 3
    assert doubled(layer, values.add_(1)).tolist() == [4] * 3 and doubled(layer, values * 2).tolist() == [8] * 3
    assert doubled(layer.train(), values) is not doubled(layer, values)
