"""Libraries that get in the way of our hooks. CI installs the real ones into the folders that two variables name."""

import os

import pytest
import torch

from advisor.gather.probing import Prober
from advisor.launch.launcher import Launcher
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.probe.proof.sketches import sketch
from advisor.testing import Lab, write
from harness import planted

pytestmark = pytest.mark.slow

TRAINING = """
import torch
model = torch.nn.Linear(2, 1)
for step in range(8):
    model(torch.ones(2)).backward()
"""
OWN_FINDER = """
import sys
from importlib.machinery import PathFinder
sys.meta_path.insert(0, PathFinder)
"""
OLD_LIGHTNING = """
import pytorch_lightning as pl, torch
assert pl.__version__.startswith("1.9")

class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.net(batch).square().mean()

    def validation_step(self, batch, _):
        self.log("val", self.net(batch).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

data = torch.utils.data.DataLoader(torch.randn(20000, 2), batch_size=4)
pl.Trainer(max_epochs=30, detect_anomaly=True, enable_progress_bar=False, logger=False).fit(Task(), data, data)
"""


def put_on_the_path(variable, monkeypatch):
    if variable not in os.environ:
        pytest.skip(f"{variable} does not name a folder with that package")
    monkeypatch.setenv("PYTHONPATH", os.environ[variable], prepend=os.pathsep)


@pytest.mark.parametrize("start", [OWN_FINDER, "import comet_ml"], ids=["a finder", "comet"])
@pytest.mark.thorough(after=1)
def test_a_library_that_finds_torch_itself_removes_no_hook(tmp_path, monkeypatch, start):
    if "comet" in start:
        put_on_the_path("ADVISOR_COMET", monkeypatch)
        monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "0")
    with Launcher(None, 120) as launcher:
        job = Job("train.py", (), write(tmp_path, start + TRAINING), tmp_path)
        assert Prober(launcher, job, lambda _: None).scout()[1].job_steps == 8


@pytest.mark.thorough
def test_lightning_before_version_2_is_followed_and_patched(tmp_path, monkeypatch):
    put_on_the_path("ADVISOR_OLD_LIGHTNING", monkeypatch)
    with Launcher(None, 120) as launcher:
        probe = Lab(launcher, tmp_path).probe(OLD_LIGHTNING)
        assert (probe.evidence.plan.epochs, probe.evidence.plan.steps_per_epoch) == (30, 5000)
        assert not probe.evidence.survey.faults and probe.gate(probe.fix("debug-left-on")).passed


def test_a_framework_that_we_cannot_hook_runs_on_and_the_fault_is_noted(lab):
    survey = lab.probe("import pytorch_lightning" + TRAINING, pytorch_lightning_py="").evidence.survey
    assert survey.ended == "completed" and "AttributeError at probe/frameworks/lightning.py" in survey.faults[0]


def test_a_scripted_model_with_dropout_and_attention_passes_the_gate_with_fixed_draws(lab):
    script = """
        import torch
        from torch.nn import functional as F

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.head, self.drop = torch.nn.Linear(2, 1), torch.nn.Dropout(0.1)

            def forward(self, x):
                return self.head(self.drop(F.scaled_dot_product_attention(x, x, x)))

        model = torch.jit.script(Net())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in torch.utils.data.DataLoader(torch.randn(32, 3, 2), batch_size=4, shuffle=True):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    """
    probe = lab.probe(script)
    runs = probe.bench().gate.runs
    lead = runs.lead(probe.evidence.job, fixes_draws=True)
    assert runs.of(lead, lead.leader)[0].ended == "completed"
    assert probe.gate(planted(probe, "random-stream", "shuffle=True", "shuffle=True, num_workers=1")).passed


def test_a_sketch_needs_no_doubles_on_the_device():
    class OnAMac(torch.Tensor):
        def double(self):
            raise TypeError("Cannot convert a MPS Tensor to float64")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    assert sketch(torch.ones(4).as_subclass(OnAMac))[0] == 2


def test_a_crash_that_our_hooks_cause_is_called_ours(lab):
    script = "import torch\nassert not hasattr(torch.autograd.backward, '__wrapped__'), 'wrapped'" + TRAINING
    with pytest.raises(AdvisorError, match=r"(?s)AssertionError: wrapped.*fault of train-advisor.*probe/") as error:
        lab.probe(script)
    assert "Fix that" not in str(error.value)
    with pytest.raises(AdvisorError, match=r"ZeroDivisionError: division by zero\s+It fails without"):
        lab.probe(TRAINING + "    1 / (step - 3)\n")
