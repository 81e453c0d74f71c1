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
from cards import HAS_GPU

TEMPLATE = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

{card}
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
DEFAULTS |= dict.fromkeys(("card", "setup", "before", "between", "after"), "")


def sized(for_a_gpu, for_the_stand_in):
    return for_a_gpu if HAS_GPU else for_the_stand_in


def card_with(**properties):
    """A line of a script that sets the stand-in's properties. A real GPU takes no notice."""
    variables = {f"STUBCUDA_{name.upper()}": str(value) for name, value in properties.items()}
    return f"import os; os.environ.update({variables})"


def script(workload, **changes):
    return TEMPLATE.format(**DEFAULTS | workload | changes).lstrip()


WIDTH, ROWS, CHANNELS, SIDE = sized((2048, 512, 64, 96), (256, 32, 16, 24))
SLOW_CARD, FAST_CARD, SLOW_BUS = card_with(slowdown=8), card_with(speedup=50), card_with(bus_mbps=50)
PRODUCTS = {
    "body": f"nn.Sequential(*[nn.Linear({WIDTH}, {WIDTH}) for _ in range({sized(8, 3)})])",
    "batch": 8,
    "shape": f"{ROWS}, {WIDTH}",
    "batches": sized(12, 8),
    "card": SLOW_CARD,
}
CONVOLUTIONS = {
    "body": f"nn.Sequential(*[nn.Conv2d({CHANNELS}, {CHANNELS}, 5, padding=2) for _ in range({sized(8, 2)})])",
    "batch": sized(8, 2),
    "shape": f"{CHANNELS}, {SIDE}, {SIDE}",
    "card": card_with(slowdown=5),
}
SMALL = {
    "body": "nn.Sequential(*[nn.Linear(256, 256) for _ in range(6)])",
    "batch": 8,
    "shape": 256,
    "batches": sized(100, 30),
}
RECURRENT = {
    "body": sized("nn.LSTM(1024, 1024, 2)", "nn.LSTM(256, 256)"),
    "forward": "self.body(x)[0]",
    "batch": sized(16, 4),
    "shape": sized("256, 1024", "16, 256"),
    "batches": sized(12, 8),
    "card": SLOW_CARD,
}
RUNNING_SUM = "total += loss.item()"

SCRIPTS = {
    "products": script(PRODUCTS),
    "recurrent": script(RECURRENT, between="nn.utils.clip_grad_norm_(model.parameters(), 1.0)"),
    "convolutions": script(CONVOLUTIONS),
    "cudnn-off": script(CONVOLUTIONS, setup="torch.backends.cudnn.enabled = False"),
    "uploads": script(PRODUCTS, body=f"nn.Linear({WIDTH}, 8)", card=SLOW_BUS),
    "reads": script(PRODUCTS, body=f"nn.Linear({WIDTH}, {WIDTH})", after=RUNNING_SUM, card=card_with(slowdown=4)),
    "made-on-cpu": script(SMALL, before="x = x + torch.ones(4096, 256).to(device).mean(0)"),
    "round-trip": script(
        SMALL, batch=sized(2048, 256), batches=12, before="x = x.cpu().clamp(-1, 1).to(device)", card=SLOW_BUS
    ),
    "unused-gpu": script(SMALL, device="cpu", batch=512, batches=12),
    "launch-bound": script(SMALL, epochs=sized(50_000, 6), card=FAST_CARD),
}


def save_recording(evidence, path):
    live = evidence.live
    records = {"environment": evidence.environment, "profile": evidence.profile}
    records |= {"scouting": live.scouting, "plan": live.plan, "survey": live.survey}
    saved = {name: record.model_dump(mode="json", exclude_defaults=True) for name, record in records.items()}
    saved["script"] = live.project.text("train.py")
    text = json.dumps(saved).replace(str(live.job.root), ".")
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def load_recording(path, folder):
    saved = json.loads(gzip.decompress(path.read_bytes()))
    write(folder, saved["script"])
    survey = Survey.model_validate(saved["survey"])
    probed = Probed(
        Job("train.py", (), folder, folder),
        Scouting.model_validate(saved["scouting"]),
        Plan.model_validate(saved["plan"]),
        survey,
        Project(folder, survey.sources),
    )
    return Evidence(Environment.model_validate(saved["environment"]), Profile.model_validate(saved["profile"]), probed)
