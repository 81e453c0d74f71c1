import pytest

from advisor.analysis import CallsTorch, OnlyCalled, SetOnce
from reading import at, read

SCRIPT = """
import functools
import torch
from torch import nn

SLOPE = 1.0

class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = 1.0
        self.choose, self.mix = nn.Softmax(-1), nn.Linear(4, 4)

    def forward(self, x, squash=torch.sigmoid):
        return self.choose(self.mix(squash(x) * self.sharpness * SLOPE))

class Other:
    sharpness = 2.0

net = nn.Sequential(nn.Linear(4, 4), Gate()).to("cpu")
for epoch in range(9):
    net(torch.ones(4))
{}
"""


@pytest.mark.parametrize(
    "code",
    [
        "net[1].sharpness = 2",
        "last = net[-1]; last.sharpness *= 2",
        "for layer in net.modules(): layer.sharpness = 2",
        "for _, layer in net.named_children(): setattr(layer, 'sharpness', 2)",
        "def put(owner, name): setattr(owner, name, 2)\nput(net[1], input())",
        "vars(net[1])['sharpness'] = 2",
        "net[1].__dict__.update(sharpness=2)",
        "net[1].__dict__.update(json.load(open('changes.json')))",
        "net.apply(lambda layer: setattr(layer, input(), 2))",
        "def put(value, owner): setattr(owner, input(), value)\n"
        "steps = {3: functools.partial(put, 2)}\nsteps[epoch](net[1])",
        "class Harder(Gate):\n    def harden(self): self.sharpness += 1",
        "Gate.sharpness = 3",
        "def on_epoch(trainer): trainer.model.gate.sharpness = 2",
        "class Plan:\n    def __init__(self, *layers): self.layers = layers\n"
        "    def step(self):\n        for each in self.layers: vars(each)[input()] = 1\nPlan(net[1]).step()",
        "if epoch:\n    import schedule\n    schedule.harden(net)",
    ],
)
def test_an_attribute_is_reached_however_it_is_spelled(tmp_path, code):
    schedule = "def harden(model):\n    for each in model: setattr(each, input(), 2)"
    program = read(tmp_path, SCRIPT.format(code), schedule_py=schedule)
    assert "may be changed at" in SetOnce(at(program, "self.sharpness")).breach(program)


@pytest.mark.parametrize(
    "code",
    [
        "# net[1].sharpness = 2",
        "print('net[1].sharpness = 2', net[1].sharpness)",
        "Other().sharpness = 3",
        "net[0].sharpness = 2",
        "for m in net.modules():\n    if isinstance(m, nn.Linear):\n        m.sharpness = 2",
        "setattr(Other(), input(), 2)",
        "def scaled(SLOPE): SLOPE = SLOPE * 2",
    ],
)
def test_comments_strings_and_other_objects_do_not_count(tmp_path, code):
    program = read(tmp_path, SCRIPT.format(code))
    assert SetOnce(at(program, "self.sharpness")).holds(program) and SetOnce(at(program, "SLOPE")).holds(program)


@pytest.mark.parametrize(
    "code", ["def flatten():\n    global SLOPE\n    SLOPE = 0", "globals()['SLOPE'] = 0", "import other"]
)
def test_a_global_is_reached(tmp_path, code):
    program = read(tmp_path, SCRIPT.format(code), other_py="import train as main\nmain.SLOPE = 0")
    assert not SetOnce(at(program, "SLOPE")).holds(program)


@pytest.mark.parametrize(
    ("code", "holds"),
    [
        ("net[1].choose.register_forward_hook(print)", False),
        ("attach = dict(net.named_modules())['1.choose'].register_forward_hook", False),
        (
            "def watch(m):\n    if isinstance(m, nn.Softmax): m.register_full_backward_hook(print)\nnet.apply(watch)",
            False,
        ),
        ("from torch.nn.modules.module import register_module_forward_hook as everywhere", False),
        ("net[1].choose = nn.Identity()", False),
        ("net[1].add_module('choose', nn.Identity())", False),
        ("net[1]._modules['choose'] = nn.Identity()", False),
        ("net.get_submodule('1.choose').dim = 0", False),
        ("import explainer\nexplainer.Recorder([net[1].choose])", False),
        ("net[1].mix.register_forward_hook(print)", True),
        ("for m in net.modules():\n    if isinstance(m, nn.Linear):\n        m.register_forward_hook(print)", True),
        ("for m in net.modules(): m.weight.data.normal_()", True),
    ],
)
def test_a_layer_is_only_called(tmp_path, code, holds):
    program = read(tmp_path, SCRIPT.format(code))
    assert OnlyCalled(at(program, "self.choose")).holds(program) == holds


@pytest.mark.parametrize(
    ("code", "holds"), [("", True), ("net[1](torch.ones(4), torch.tanh)", False), ("torch.sigmoid = abs", False)]
)
def test_a_function_that_is_passed_in_may_be_another(tmp_path, code, holds):
    program = read(tmp_path, SCRIPT.format(code))
    assert CallsTorch(at(program, "squash(x)")).holds(program) == holds
