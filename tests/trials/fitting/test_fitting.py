"""From out of memory to a proved patch, as a user gets there."""

import json
import subprocess
import sys

import pytest

from advisor.gather.evidence import gather_evidence
from advisor.gather.probing import Prober
from advisor.gather.weighing import under_limit, weigh
from advisor.launch.run import OutOfMemory
from advisor.testing import write
from harness import advisor, job_in

pytestmark = pytest.mark.slow

MODEL = """
import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
samples = [(torch.randn(LENGTH, 16), n % 3) for n in range(48)]
loader = torch.utils.data.DataLoader(samples, batch_size=16)


class Block(nn.Linear):
    def forward(self, x):
        return x + torch.sin(torch.sin(torch.sin(super().forward(x))))


def net():
    return nn.Sequential(*(Block(16, 16) for _ in range(8)), nn.Linear(16, 3))
"""
PLAIN = f"""{MODEL}

model = net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(2):
    for x, y in loader:
        x, y = x.to(device), y.to(device)
        loss = nn.functional.cross_entropy(model(x).mean(1), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print("done")
"""
LIGHTNING = f"""import lightning as L{MODEL}

class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]).mean(1), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


L.Trainer(max_epochs=2, logger=False, enable_progress_bar=False).fit(Classifier(), loader)
print("done")
"""
TRAINER = """
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)
config = BertConfig(vocab_size=50, hidden_size=32, num_hidden_layers=8, num_attention_heads=2, intermediate_size=256)
rows = [{"input_ids": torch.randint(50, (LENGTH // 16,)), "labels": n % 2} for n in range(48)]
arguments = TrainingArguments("out", per_device_train_batch_size=16, num_train_epochs=2, report_to=[])
Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows).train()
print("done")
"""


def run_plainly(project, **options):
    return subprocess.run([sys.executable, "train.py"], cwd=project, capture_output=True, text=True, **options)


def check_and_apply(tmp_path, *words, **options):
    result = advisor("check", "--out", tmp_path / "out", *words, "train.py", cwd=tmp_path / "project", **options)
    assert result.returncode == 0, result.stderr
    assert advisor("apply", tmp_path / "out", cwd=tmp_path / "project").returncode == 0
    return json.loads((tmp_path / "out/report.json").read_text()), result.stdout


@pytest.mark.parametrize(
    ("script", "rule"),
    [(PLAIN, "micro-batches"), (LIGHTNING, "checkpoint-blocks"), (TRAINER, "checkpoint-blocks")],
    ids=["plain", "lightning", "trainer"],
)
@pytest.mark.thorough(after=1)
def test_a_script_that_overflows_the_card_trains_to_its_end_once_patched(stand_in, tmp_path, script, rule):
    project, card = write(tmp_path / "project", script.replace("LENGTH", "1600")), stand_in | {"STUBCUDA_MIB": "44"}
    report, said = check_and_apply(tmp_path, env=card)
    fit = report["fit"]
    assert "OutOfMemoryError" in fit["died_of"] and report["recommended"]["rules"] == [rule], said
    assert fit["after_bytes"] < fit["limit_bytes"] < fit["forecast"]["needed_bytes"]
    assert f"compared at batches of {fit['compared_at_batch_size']}" in said
    page = (tmp_path / "out/report.html").read_text()
    assert "Who holds the memory on cuda:0" in page and '<path class="backward"' in page
    assert run_plainly(project, env=card).stdout.endswith("done\n")


WHOLE_SET = """
    with torch.no_grad():
        print(model(torch.linspace(0, 1, 999 * 400, device=device).view(999, 400, 1).expand(-1, -1, 16)).mean().item())
print("""


@pytest.mark.thorough
def test_a_script_that_overflows_the_card_in_its_evaluation_gets_a_patch_too(stand_in, tmp_path):
    script = PLAIN.replace("LENGTH", "4").replace("\nprint(", WHOLE_SET)
    project, card = write(tmp_path / "project", script), stand_in | {"STUBCUDA_MIB": "44"}
    report, said = check_and_apply(tmp_path, env=card)
    assert report["recommended"]["rules"] == ["evaluation-in-chunks"], said
    assert "OutOfMemoryError" in report["fit"]["died_of"] and "of their evaluation in 8 parts" in " ".join(said.split())
    assert run_plainly(project, env=card).stdout.endswith("done\n")


@pytest.mark.thorough
def test_the_cpu_allocators_error_is_a_job_too(launcher, tmp_path):
    limit = """
import resource
torch.optim.SGD(net().parameters())
taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (taken + 450 * 2**20, resource.RLIM_INFINITY))
model ="""
    prober = Prober(launcher, job_in(tmp_path, PLAIN.replace("LENGTH", "16000").replace("model =", limit)), print)
    launcher.deadline = None
    evidence, _ = gather_evidence(prober, tmp_path / "trace")
    assert "allocate memory" in prober.shortage.died_of
    assert prober.shortage.forecast.needed_bytes > evidence.overweight.limit_bytes
    assert prober.shortage.forecast.fitting_batch_size < 16


def test_a_script_that_is_killed_is_probed_at_the_largest_batch_that_survives(launcher, tmp_path):
    killed = "        len(x) > 4 and __import__('signal').raise_signal(9)\n        loss ="
    job = job_in(tmp_path, PLAIN.replace("LENGTH", "2").replace("        loss =", killed))
    prober, launcher.deadline = Prober(launcher, job, print), None
    launcher.start_forking()
    gather_evidence(prober, tmp_path / "trace")
    assert "SIGKILL" in prober.shortage.died_of and prober.shortage.batch_sizes == (16, 4)


GROWING = """
import time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader([torch.ones(5000 if n == 700 else 1 + n % 7, 2) for n in range(1000)])
for x in loader:
    ballast = torch.ones(x.shape[1], 40_000)
    time.sleep(1 if x.shape[1] > 100 else 0.01)
    model(x).sum().backward()
    optimizer.step()
"""


def test_a_run_under_a_limit_meets_the_longest_batch_and_is_stopped_at_the_limit(launcher, tmp_path):
    job, launcher.deadline = job_in(tmp_path, GROWING), None
    launcher.start_forking()  # a fork's size, as seen from outside, lacks some 300 MB of untouched libraries
    whole = weigh(launcher, job, None)
    assert whole.batches == "largest run" and whole.use.peaks[0].holders[0].shape == [5000, 40_000]
    with pytest.raises(OutOfMemory, match="stopped at its limit"):
        under_limit(launcher, job, None, "host", whole.peak_bytes - 600 * 10**6)


def test_a_limit_below_the_weights_is_refused_before_any_trial(tmp_path):
    write(tmp_path, PLAIN.replace("LENGTH", "2").replace("nn.Linear(16, 3)", "nn.Linear(16, 100_000)"))
    result = advisor("check", "--memory", "5MB", "train.py", cwd=tmp_path)
    assert result.returncode == 1 and "its weights alone take 6.8" in result.stderr and "Survey" not in result.stderr
