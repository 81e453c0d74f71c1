import libcst as cst
import pytest

from advisor.analysis import (
    AllLayersUsed,
    DifferentiatedOnce,
    GradientsUnread,
    InNoOptimizer,
    NeverUses,
    NoOptimizerStateLoaded,
)
from reading import at, read

SCRIPT = """
import torch
from torch import nn, optim

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4)

net = {model}
optimizer = optim.Adam(net.head.parameters())
schedule = optim.lr_scheduler.StepLR(optimizer, 3)
for step in range(9):
    x = torch.ones(4)
    loss = net.head(x).sum()
{code}
"""


def body_of(tmp_path, code, model="Net()"):
    program = read(tmp_path, SCRIPT.format(code=code, model=model))
    return program, program.named(at(program, "for step", cst.For), "net.body")


@pytest.mark.parametrize("model", ["Net()", "__import__('torchvision').models.resnet18()"])
@pytest.mark.parametrize(
    "code",
    [
        "optim.SGD(net.parameters())",
        "Kind = getattr(optim, input())\nKind([{'params': net.body[0].weight}])",
        "optimizer.add_param_group(dict(params=[p for _, p in net.body.named_parameters()]))",
        "optimizer.param_groups[0]['params'].extend(net.body.parameters())",
        "def weights(m):\n    yield from m.parameters()\ndef make(kind, m): kind(weights(m))\nmake(optim.SGD, net)",
        "import lion\nlion.Lion(list(net.head.parameters()) + list(net.body.parameters()))",
        "class Mine(optim.Optimizer):\n    def __init__(self, params): super().__init__(params, {})\n"
        "Mine(net.parameters())",
    ],
)
def test_another_optimizer_is_found(tmp_path, model, code):
    program, body = body_of(tmp_path, code, model)
    assert "may give `body` to an optimizer" in InNoOptimizer("body", body).breach(program)


@pytest.mark.parametrize(
    ("code", "holds"),
    [
        ("nn.utils.clip_grad_norm_(net.head.parameters(), 1); print(x.grad, 'p.grad')", True),
        ("torch.save(net.state_dict(), 'last.pt'); optim.SGD(net.head.parameters())", True),
        ("from torch.nn.utils import clip_grad_norm_ as limit\nlimit(net.parameters(), 1)", False),
        ("def descend(p): p.data -= p.grad\nlist(map(descend, net.body.parameters()))", False),
        ("[getattr(p, 'grad') for p in net.parameters()]", False),
    ],
)
def test_a_reader_of_gradients_is_found(tmp_path, code, holds):
    program, body = body_of(tmp_path, code)
    assert InNoOptimizer("body", body).holds(program)
    assert GradientsUnread("body", body).holds(program) == holds


@pytest.mark.parametrize(
    ("code", "holds"),
    [
        ("net.load_state_dict({}); schedule.load_state_dict({})  # optimizer.load_state_dict", True),
        (
            "def restore(parts):\n    for name, part in parts.items(): part.load_state_dict({})\n"
            "restore({'o': optimizer})",
            False,
        ),
        ("load = optimizer.load_state_dict", False),
        ("optimizer.state.update(torch.load('state.pt'))", False),
        ("optimizer = torch.load('all.pt')['optimizer']\noptimizer.step()", False),
    ],
)
def test_loading_an_optimizer_is_told_from_loading_a_model(tmp_path, code, holds):
    assert NoOptimizerStateLoaded("").holds(body_of(tmp_path, code)[0]) == holds


@pytest.mark.parametrize(
    ("code", "holds"),
    [
        ("torch.autograd.grad(loss, x, create_graph=False)  # create_graph=True", True),
        ("from torch.autograd import grad as slope\nslope(loss, x, None, True, True)", False),
        ("options = {'create_graph': step > 3}", False),
        ("import torch.autograd.functional as A\nA.hvp(net, x, x)", False),
    ],
)
def test_a_second_derivative_is_found(tmp_path, code, holds):
    assert DifferentiatedOnce("").holds(body_of(tmp_path, code)[0]) == holds


@pytest.mark.parametrize(
    ("code", "holds"),
    [("print('no safetensors')", True), ("from safetensors.torch import save_file as keep", False)],
)
def test_a_library_is_known_under_any_name(tmp_path, code, holds):
    assert NeverUses(("safetensors",), "").holds(body_of(tmp_path, code)[0]) == holds


@pytest.mark.parametrize(("code", "holds"), [("late = net.head(x)", True), ("late = net.body(x)", False)])
def test_a_layer_that_only_an_unrun_line_calls_is_found(tmp_path, code, holds):
    assert AllLayersUsed().holds(body_of(tmp_path, code)[0]) == holds


def test_wrappers_that_hold_each_other_take_little_work(tmp_path):
    wrapping = "".join(
        f"    held = remote.wrap{n}(held).{'get' if n % 2 else 'call'}(held.part{n})\n" for n in range(8)
    )
    program, _ = body_of(tmp_path, f"import remote\nheld = net\nwhile True:\n{wrapping}    held(x)")
    assert program.solved.heap.work < 2_000_000
