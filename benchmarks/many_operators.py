"""Times the survey and the profile run of steps with more and more small operators.

python benchmarks/many_operators.py [ROUNDS ...]

A round of the model's loop makes four torch calls. Use a quiet machine.
"""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

from advisor.gather.probing import Prober
from advisor.launch.launcher import PRELOADABLE, Launcher
from advisor.model.job import Job

SCRIPT = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(16, 16)

    def forward(self, x):
        state = x
        for _ in range({rounds}):
            state = torch.tanh(self.cell(state)) * 0.5 + x
        return state

torch.set_num_threads(1)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(3):
    for x in torch.randn(20, 8, 16):
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def measure(launcher: Launcher, folder: Path, rounds: int) -> str:
    (folder / "train.py").write_text(SCRIPT.format(rounds=rounds))
    prober = Prober(launcher, Job("train.py", (), folder, folder), lambda _: None)
    scouting, plan = prober.scout()
    scouted = perf_counter()
    prober.survey(scouting, plan, {})
    surveyed = perf_counter()
    prober.profile(plan, launcher.scratch / "trace.json")
    return (
        f"{4 * rounds:>7,} calls: step {plan.step_seconds:.3f} s, survey {surveyed - scouted:.1f} s, "
        f"profile {perf_counter() - surveyed:.1f} s"
    )


def main() -> None:
    with Launcher(None, timeout=600) as launcher, tempfile.TemporaryDirectory() as folder:
        launcher.preload(PRELOADABLE[:4])
        for rounds in map(int, sys.argv[1:] or (30, 300, 3000, 10_000)):
            print(measure(launcher, Path(folder).resolve(), rounds), flush=True)


if __name__ == "__main__":
    main()
