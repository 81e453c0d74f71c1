import libcst as cst
import pytest

from advisor.analysis import CopyWillDo, NotChangedInPlace, during
from reading import at, read

SCRIPT = """
import torch
from torch import nn
from torch.utils.data import DataLoader

def clip(values, limit=1):
    values.clamp_(-limit, limit)

def rows(weight):
    return weight.view(len(weight), -1)

class Keeper:
    def keep(self, values): self.values = values
    def show(self): print(self.values)

conv, keeper = nn.Conv2d(3, 3, 3), Keeper()
{before}
for index, (images, labels) in enumerate(DataLoader([])):
    uploaded = images.to(device)
    {step}
"""


def holds(tmp_path, assumption, code, step, before=""):
    program = read(tmp_path, SCRIPT.format(before=before, step=step))
    training = during(program, [at(program, "for index", cst.For)])
    place = at(program, code)
    return (CopyWillDo(place, training) if assumption is CopyWillDo else assumption(place)).holds(program)


@pytest.mark.parametrize(
    ("before", "step"),
    [
        ("", "rows(conv.weight.data).zero_()"),
        ("", "flat = rows(conv.weight.data); same = flat; same[0] = 0"),
        ("", "clip(rows(conv.weight.data).t()[:2])"),
        ("", "list(map(clip, [rows(p.grad) for p in conv.parameters()]))"),
        ("", "nn.init.orthogonal_(rows(conv.weight))"),
        ("", "torch.mul(images, 2, out=rows(conv.weight))"),
        ("", "table = rows(conv.weight).numpy(); table *= 2"),
        ("views = {n: rows(p) for n, p in conv.named_parameters()}", "for each in views.values(): each -= 1"),
        ("flat = rows(conv.weight)", "print(flat.norm())"),
        ("flat = rows(conv.weight)", "print(rows(conv.weight).norm(), flat.norm())"),
        ("flat = [rows(conv.weight)]", "pass\nprint(flat[0].norm())"),
        ("keeper.keep(rows(conv.weight))", "keeper.show()"),
    ],
)
def test_a_view_that_must_stay_one(tmp_path, before, step):
    assert not holds(tmp_path, CopyWillDo, "weight.view(len(weight), -1)", step, before)


@pytest.mark.parametrize(
    "step",
    [
        "penalty = rows(conv.weight).norm(); penalty += 1",
        "clip(rows(conv.weight).clone())",
        "pass\nflat = rows(conv.weight); print(flat.norm())",
        "kept = []; kept.append(rows(conv.weight)); clip(torch.cat(kept))",
        "flat = rows(conv.weight); flat = flat * 2; flat[0] = 0",
    ],
)
def test_a_view_that_is_only_read(tmp_path, step):
    assert holds(tmp_path, CopyWillDo, "weight.view(len(weight), -1)", step)


@pytest.mark.parametrize(
    ("step", "will_do"),
    [
        ("x = conv(images); x = x.flatten(1); x += 1", True),
        ("x = conv(images); y = x.flatten(1); y += 1; print(x)", False),
        ("x = conv(images); y = x.flatten(1); x.relu_(); print(y)", False),
    ],
)
def test_a_write_matters_only_while_the_other_side_is_in_use(tmp_path, step, will_do):
    assert holds(tmp_path, CopyWillDo, "x.flatten(1)", step) == will_do


@pytest.mark.parametrize(
    ("step", "is_unchanged"),
    [
        ("images[0] = 0", False),
        ("clip(images.view(-1))", False),
        ("keeper.keep(images.float()); keeper.values /= 2", False),
        ("clip(uploaded)", True),
        ("images = images * 2; clip(images)", True),
    ],
)
def test_a_batch_that_is_changed_on_the_host(tmp_path, step, is_unchanged):
    assert holds(tmp_path, NotChangedInPlace, "images", step) == is_unchanged


@pytest.mark.parametrize(
    ("step", "is_safe"),
    [
        ("Pair(conv.bias, uploaded).first.zero_()", True),
        ("Pair(conv.bias, uploaded).second.zero_()", False),
        ("a, b = Pair(conv.bias, second=uploaded); b.zero_()", False),
        ("Pair(conv.bias, None)._replace(second=uploaded).second.zero_()", False),
        ("Pair._make([uploaded, None])._asdict()['first'].zero_()", False),
    ],
)
def test_the_fields_of_a_named_tuple_are_told_apart(tmp_path, step, is_safe):
    pair = "from typing import NamedTuple\nclass Pair(NamedTuple):\n    first: object\n    second: object"
    assert holds(tmp_path, NotChangedInPlace, "images.to(device)", step, pair) is is_safe
