"""rnn-history, retained-graph and needless-grad."""

import pytest

from advisor.testing import Lab

pytestmark = pytest.mark.slow

RNN = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.memory = nn.LSTM(4, 4), None

    def forward(self, x, state=None):
        if state == "own":
            out, self.memory = self.rnn(x, self.memory)
            return out
        return self.rnn(x, state)

net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for epoch in range(3):
    carry = net.memory = None
    for x in torch.randn(12, 3, 2, 4):
        optimizer.zero_grad()
        {forward}
        out.square().mean().backward({options})
        {update}
"""
BY_HAND = "for p in net.parameters(): p.data -= 0.1 * p.grad"


@pytest.mark.parametrize(
    ("forward", "options", "update", "name"),
    [
        ("out, carry = net(x, carry)", "retain_graph=True", BY_HAND, "carry"),
        ("out, carry = net(x, carry)", "", "optimizer.step()", "carry"),
        ("out = net(x, 'own')", "retain_graph=True", "optimizer.step()", "net.memory"),
    ],
    ids=["grows", "second backward crashes", "in-place error on an attribute"],
)
@pytest.mark.thorough(after=1)
def test_a_carried_state_is_named_and_detached(lab, forward, options, update, name):
    probe = lab.probe(RNN.format(forward=forward, options=options, update=update))
    assert bool(probe.evidence.survey.error) == (update != BY_HAND)
    assert probe.findings("rnn-history")[0].title.startswith(f"`{name}` carries")
    assert probe.fix("rnn-history").effect == "training"
    patched = probe.proven("rnn-history")
    assert f"{name} = tuple(state.detach() for state in {name})" in patched
    assert "retain_graph" not in patched


def test_a_carried_state_is_detached_on_a_gpu(gpu_lab):
    script = RNN.format(forward="out, carry = net(x.cuda(), carry)", options="retain_graph=True", update=BY_HAND)
    assert "state.detach() for" in gpu_lab.probe(script.replace("= Net()", "= Net().cuda()")).proven("rnn-history")


def test_a_detached_state_is_no_finding(lab):
    update = "optimizer.step(); carry = [each.detach() for each in carry]"
    probe = lab.probe(RNN.format(forward="out, carry = net(x, carry)", options="", update=update))
    assert {probe.state(rule) for rule in ("rnn-history", "retained-graph", "needless-grad")} == {"passed"}


SETUP = """
import torch
from torch import nn

model, other = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4)
batches = torch.randn(12, 8, 4)
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\n"


def test_sums_lists_and_meters_are_detached(lab):
    probe = lab.probe(
        SETUP
        + OPTIMIZER
        + """
class Meter:
    total = 0
    def update(self, value):
        self.total += value

meter, history, running = Meter(), [], 0
for x in batches:
    loss = model(x).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    running += loss * len(x)
    history.append((loss, 1))
    meter.update(loss)
"""
    )
    patched = probe.proven("retained-graph")
    assert all(code in patched for code in ("loss.detach() * len(x)", "(loss.detach(), 1)", "update(loss.detach())"))


def test_values_that_are_backpropagated_later_are_left_alone(lab):
    probe = lab.probe(
        SETUP
        + OPTIMIZER
        + """
for epoch in range(500):
    total = 0
    for x in batches:
        loss = model(x).square().mean()
        extra = other(x).square().mean()
        total += extra
        optimizer.zero_grad(); loss.backward(); optimizer.step()
    if epoch == 499:
        total.backward()
"""
    )
    assert {probe.state(rule) for rule in ("retained-graph", "needless-grad")} == {"passed"}


class TestNeedlessGrad:
    SCRIPT = (
        SETUP
        + OPTIMIZER
        + """
other_optimizer = torch.optim.SGD(other.parameters(), lr=0.01)

def score():
    return sum(model(x).sum().item() for x in batches)

def run(training):
    for x in batches:
        loss = model(x).square().mean()
        if training:
            optimizer.zero_grad(); loss.backward(); optimizer.step()

for epoch in range(3):
    run(True)
    run(False)
    score()
    for x in batches[:3]:
        fake = other(x)
        optimizer.zero_grad(); model(fake).mean().backward(); optimizer.step()
        other_optimizer.zero_grad(); model(other(x)).mean().backward(); other_optimizer.step()
"""
    )

    @pytest.fixture(scope="class")
    def patched(self, launcher, tmp_path_factory):
        return Lab(launcher, tmp_path_factory.mktemp("grad")).probe(self.SCRIPT).proven("needless-grad")

    def test_a_function_that_only_evaluates_is_decorated(self, patched):
        assert "@torch.no_grad()\ndef score" in patched

    def test_a_function_that_also_trains_is_wrapped_where_it_evaluates(self, patched):
        assert "    run(True)\n    with torch.no_grad():\n        run(False)" in patched

    def test_a_generator_in_the_critics_step_loses_its_graph(self, patched):
        assert "with torch.no_grad():\n            fake = other(x)" in patched

    def test_what_no_optimizer_updates_is_frozen(self, lab):
        script = """
optimizer = torch.optim.SGD(model[1].parameters(), lr=0.01)
for x in batches:
    optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
"""
        assert "model[0].requires_grad_(False)" in lab.probe(SETUP + script).proven("needless-grad")

    def test_a_model_called_through_its_methods_is_wrapped_at_the_callers(self, lab):
        script = """
class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
    def encode(self, x):
        return self.body(x).relu()
    def forward(self, x):
        return self.head(self.encode(x))

policy = Policy()
optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
for x in batches:
    scores = policy.forward(x)
    features = policy.encode(x)
    optimizer.zero_grad(); policy(x).square().mean().backward(); optimizer.step()
"""
        probe = lab.probe(SETUP + script)
        facts = probe.findings("needless-grad")[0].evidence
        assert [fact.split("`")[1] for fact in facts] == ["policy", "policy.body"]
        patched = probe.proven("needless-grad")
        assert patched.count("no_grad") == 1
        assert "with torch.no_grad():\n        scores = policy.forward(x)\n        features =" in patched

    def test_nothing_is_claimed_of_a_training_script_that_was_not_seen_to_train(self, lab):
        script = "for x in batches:\n    model(x); model(x).sum().backward(); optimizer.step()\n"
        assert lab.probe(SETUP + OPTIMIZER + script).pretending(backwards=[]).state("needless-grad") == "not measured"


ADVERSARIES = """
    import torch
    from torch import nn

    critic, maker = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), nn.Linear(4, 4)
    judging, making = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (critic, maker))
    for step in range(30):
        fake = maker(torch.randn(8, 4))
        judging.zero_grad()
        (critic(fake.detach()).mean() - critic(torch.ones(8, 4)).mean()).backward()
        judging.step()
        making.zero_grad()
        score = critic(fake)
        (-score.mean()).backward()
        making.step()
"""


def test_a_critic_is_frozen_while_it_only_passes_gradients_on(lab):
    assert "score = critic(fake)\n    critic.requires_grad_(True)\n" in lab.probe(ADVERSARIES).proven("needless-grad")


def test_a_critic_whose_gradients_may_be_wanted_is_left_alone(lab):
    assert lab.probe(ADVERSARIES.replace("judging.zero_grad()", "pass")).state("needless-grad") == "passed"
    for late in ("judging.step()", "critic[0].requires_grad_(False)"):
        (finding,) = lab.probe(f"{ADVERSARIES}        if step > 10**6:\n            {late}\n").findings("needless-grad")
        assert finding.declined
