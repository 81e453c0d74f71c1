"""Sets the peak that is predicted from smaller batches against the true one, on ten models.

    python benchmarks/forecast.py [NAME ...]

Each model is weighed at a half, a quarter and an eighth of its batch, as after running out of memory, and then runs at
its full batch with no tensor followed. Exits with 1 if a prediction is off by over 15%, or if more than one is too low.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from advisor.gather.shrinking import forecast_from
from advisor.gather.weighing import weigh
from advisor.launch.launcher import PRELOADABLE, Launcher
from advisor.model.job import Job

LARGEST_ERROR = 0.15

SCRIPT = """
import torch, torchvision
from torch import nn

class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]

def attention(width, depth):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), depth)

batch_size = {batch}
model = {model}
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2):
    loss = model({batch_of}).float().log_softmax(-1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
IMAGES = "torch.randn(batch_size, 3, 128, 128)"
MODELS = {
    "resnet": (64, "torchvision.models.resnet18()", IMAGES),
    "mobilenet": (32, "torchvision.models.mobilenet_v2()", IMAGES),
    "efficientnet": (32, "torchvision.models.efficientnet_b0()", IMAGES),
    "squeezenet": (64, "torchvision.models.squeezenet1_1()", IMAGES),
    "vit": (64, "torchvision.models.VisionTransformer(128, 8, 4, 4, 96, 384)", IMAGES),
    "transformer": (
        32,
        "nn.Sequential(nn.Embedding(99, 64), attention(64, 3))",
        "torch.randint(99, (batch_size, 256 + 128 * step))",
    ),
    "vocabulary": (
        32,
        "nn.Sequential(nn.Embedding(99, 32), nn.Linear(32, 20_000))",
        "torch.randint(99, (batch_size, 128))",
    ),
    "lstm": (256, "Recurrent(32, 128, 2, batch_first=True)", "torch.randn(batch_size, 300, 32)"),
    "wide": (
        1024,
        "nn.Sequential(nn.Linear(64, 60_000), nn.GELU(), nn.Linear(60_000, 64))",
        "torch.randn(batch_size, 64)",
    ),
    "points": (
        64,
        "nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())))",
        "torch.randn(batch_size, 8000, 32)",
    ),
}


def error_of(launcher: Launcher, name: str) -> float:
    batch, model, batch_of = MODELS[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        (folder / "train.py").write_text(SCRIPT.format(batch=batch, model=model, batch_of=batch_of))
        job = Job("train.py", (), folder, folder)
        halved = weigh(launcher, replace(job, batch_divisor=2), None)
        predicted = forecast_from(launcher, job, 2, halved, 0).needed_bytes
        true = weigh(launcher, job, None, is_bare=True).peak_bytes
    print(
        f"{name:<13} true {true / 1e6:5.0f} MB  predicted {predicted / 1e6:5.0f} MB  {predicted / true - 1:+.0%}",
        flush=True,
    )
    return predicted / true - 1


def main() -> int:
    with Launcher(None, timeout=120) as launcher:
        launcher.preload(PRELOADABLE[:4])
        launcher.start_forking()
        errors = [error_of(launcher, name) for name in sys.argv[1:] or MODELS]
    return int(max(map(abs, errors)) > LARGEST_ERROR or sum(error < 0 for error in errors) > 1)


if __name__ == "__main__":
    sys.exit(main())
