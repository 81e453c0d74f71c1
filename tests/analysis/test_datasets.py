import pytest

from advisor.analysis import DatasetUnchanged, DrawsAsSeen, after, fetching
from advisor.model.base import Site
from reading import at, read

SCRIPT = """
import argparse, copy, random
import torch
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms as T
import knobs

args = argparse.ArgumentParser().parse_args()
SETTINGS = dict(gain=1)
OFFSET = 0

class Blur:
    width = 0
    def __call__(self, x):
        return x * self.width + knobs.LEVEL

class Rows(Dataset):
    def __init__(self, steps):
        self.steps, self.args = T.Compose(steps), args
        self.load()

    def load(self):
        self.rows = torch.randn(8, 4)

    def resample(self):
        self.rows[0] = 0

    @property
    def strength(self): return self._strength

    @strength.setter
    def strength(self, value): self._strength = value

    def __getitem__(self, index):
        {fetch}
        return self.steps(self.rows[index]) * SETTINGS["gain"] + OFFSET + self.args.shift + self.strength

def build():
    made = Rows([Blur()])
    made.rows = made.rows * 2
    return made

blur, model = Blur(), torch.nn.Linear(4, 4)
steps = [blur{more}]
data = Rows(steps)
data.rows = data.rows / 2
loader = DataLoader(Subset(data, [1]), 4)
for epoch in range(9):
    for batch in loader:
        model(batch)
{code}
"""


def dataset_of(tmp_path, code="", fetch="pass", more=""):
    script = SCRIPT.format(code=code, fetch=fetch, more=more)
    program = read(
        tmp_path, script, ("train.py", "knobs.py"), knobs_py="LEVEL = 0\ndef up():\n    global LEVEL\n    LEVEL += 1"
    )
    call = at(program, "DataLoader(Subset(data, [1]), 4)")
    site = call.site.model_copy(update={"call_end": (call.site.line, len(call.source.line_text(call.site.line)))})
    return program, fetching(program, program.things(call.node), set(), set()), after(program, [site])


@pytest.mark.parametrize(
    "code",
    [
        "blur.width = epoch",
        "Blur.width = epoch",
        "steps.append(abs)",
        "loader.dataset.dataset.steps.transforms.insert(0, abs)",
        "data.resample()",
        "data.load()",
        "data.strength = 1",
        "getattr(data, 'resample')()",
        "plan = [data.resample]\nfor action in plan: action()",
        "rows = data.rows\nrows[:4].mul_(2)",
        "def shake(values): values += 1\nshake(data.rows.numpy())",
        "random.shuffle(data.rows)",
        "SETTINGS.update(gain=2)",
        "OFFSET = 1",
        "args.shift = 1",
        "knobs.LEVEL = 1",
        "from knobs import up as raise_level\nraise_level()",
        "def at_epoch(action, *given): action(*given)\ndef widen(step): step.width += 1\nat_epoch(widen, blur)",
        "class Plan:\n    def __init__(self, data): self.data = data\n"
        "def grow():\n    plan = Plan(data)\n    plan.data.rows[0] = 1\ngrow()",
        "import hooks\nhooks.each_epoch(lambda run: run.loaders[0].dataset.rows.zero_())",
        "import threading\nthreading.Timer(60, data.resample).start()",
        "import lightning\nclass Harder(lightning.Callback):\n"
        "    def on_train_epoch_end(self, trainer): trainer.train_dataloader.dataset.rows = None",
    ],
)
def test_a_change_after_the_loader_is_built_is_found(tmp_path, code):
    program, dataset, later = dataset_of(tmp_path, code)
    assert "may change the dataset" in DatasetUnchanged(dataset, later, "later").breach(program)


@pytest.mark.parametrize(
    "code",
    [
        "",
        "batch[0] = 0; batch.mul_(2)",
        "held_out = DataLoader(build())",
        "args.best = epoch",
        "torch.nn.init.zeros_(torch.nn.Linear(data.rows.width, 2).weight)",
        "for p in model.parameters(): p.data = p.data / 2",
        "loader.sampler.set_epoch(epoch)",
        "def unused(): data.resample()",
    ],
)
def test_set_up_batches_and_other_objects_are_no_change(tmp_path, code):
    program, dataset, later = dataset_of(tmp_path, code)
    assert DatasetUnchanged(dataset, later, "later").breach(program) is None


@pytest.mark.parametrize(
    ("parts", "holds"),
    [
        ({"fetch": "torch.randn(4, generator=torch.Generator().manual_seed(index))"}, True),
        ({"fetch": "if args.flip: index = random.randrange(8)"}, False),
        ({"fetch": "index = args.flip and torch.randint(8, ())"}, False),
        ({"more": ", T.RandomErasing() if args.erase else abs"}, False),
    ],
)
def test_a_draw_that_an_option_may_turn_on_is_found(tmp_path, parts, holds):
    program, dataset, _ = dataset_of(tmp_path, **parts)
    assert DrawsAsSeen(dataset, frozenset({"Compose"})).holds(program) == holds


def test_a_call_on_what_built_the_loader_comes_after_it(tmp_path):
    program = read(tmp_path, "def build(): return 1\ndef fit(loader): loader.ready = 1\nfit(build())\n")
    (write,) = (each for each in program.writes if each.name == "ready")
    assert write in after(program, [Site(file="train.py", line=3, call_end=(3, 11))])
