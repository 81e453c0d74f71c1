"""One CUDA script for each fault. What a GPU records of them can be saved, and replayed on any machine."""

import gzip
import json

from advisor.analysis.evidence import Evidence, Probed
from advisor.model.job import Job
from advisor.model.profile import Profile
from advisor.model.recording import Survey
from advisor.model.report import Environment
from advisor.model.scouting import Plan, Scouting
from advisor.patching.project import Project
from advisor.testing import write

TEMPLATE = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

{setup}
device = torch.device("{device}")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = {body}

    def forward(self, x):
        return {forward}


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
loader = DataLoader(TensorDataset(torch.randn({batches} * {batch}, {shape})), batch_size={batch})
for epoch in range({epochs}):
    total = 0.0
    for (x,) in loader:
        x = x.to(device)
        {before}
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        {between}
        optimizer.step()
        {after}
    print(epoch, total)
    torch.save(model.state_dict(), "model.pt")
"""
DEFAULTS = {"device": "cuda", "forward": "self.body(x)", "batches": 12, "epochs": 3}
DEFAULTS |= dict.fromkeys(("setup", "before", "between", "after"), "")
PRODUCTS = {"body": "nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(8)])", "batch": 8, "shape": "512, 2048"}
CONVOLUTIONS = {
    "body": "nn.Sequential(*[nn.Conv2d(64, 64, 5, padding=2) for _ in range(8)])",
    "batch": 8,
    "shape": "64, 96, 96",
}
SMALL = {"body": "nn.Sequential(*[nn.Linear(256, 256) for _ in range(6)])", "batch": 8, "shape": 256, "batches": 100}
RECURRENT = {"body": "nn.LSTM(1024, 1024, 2)", "forward": "self.body(x)[0]", "batch": 16, "shape": "256, 1024"}
RUNNING_SUM = "total += loss.item()"


def script(workload, **changes):
    return TEMPLATE.format(**DEFAULTS | workload | changes).lstrip()


SCRIPTS = {
    "products": script(PRODUCTS),
    "recurrent": script(RECURRENT, between="nn.utils.clip_grad_norm_(model.parameters(), 1.0)"),
    "convolutions": script(CONVOLUTIONS),
    "cudnn-off": script(CONVOLUTIONS, setup="torch.backends.cudnn.enabled = False"),
    "uploads": script(PRODUCTS, body="nn.Linear(2048, 8)"),
    "reads": script(PRODUCTS, body="nn.Linear(2048, 2048)", after=RUNNING_SUM),
    "made-on-cpu": script(SMALL, before="x = x + torch.ones(4096, 256).to(device).mean(0)"),
    "round-trip": script(SMALL, batch=2048, batches=12, before="x = x.cpu().clamp(-1, 1).to(device)"),
    "unused-gpu": script(SMALL, device="cpu", batch=512, batches=12),
    "launch-bound": script(SMALL, epochs=50_000),
}


def save_recording(evidence, path):
    live = evidence.live
    records = {"environment": evidence.environment, "profile": evidence.profile}
    records |= {"scouting": live.scouting, "plan": live.plan, "survey": live.survey}
    saved = {name: record.model_dump(mode="json", exclude_defaults=True) for name, record in records.items()}
    text = json.dumps(saved).replace(str(live.job.root), ".")
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def load_recording(path, folder):
    saved = json.loads(gzip.decompress(path.read_bytes()))
    write(folder, SCRIPTS[path.name.removesuffix(".json.gz")])
    survey = Survey.model_validate(saved["survey"])
    probed = Probed(
        Job("train.py", (), folder, folder),
        Scouting.model_validate(saved["scouting"]),
        Plan.model_validate(saved["plan"]),
        survey,
        Project(folder, survey.sources),
    )
    return Evidence(Environment.model_validate(saved["environment"]), Profile.model_validate(saved["profile"]), probed)
