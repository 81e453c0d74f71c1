"""Whether `advisor compare` finds the true speed-up of work that is queued on a device. It needs no GPU.

    python benchmarks/queued_work.py

The device is `tests/simulated_gpu.py`, so each step's time is known: the longer of the host's and the device's
share, or their sum where the script waits in between. Exits 1 if a speed-up is off by more than 2%.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

SIMULATOR = Path(__file__).parents[1] / "tests" / "support" / "simulated_gpu.py"
LARGEST_ERROR = 0.02
BUDGET = 25
SCRIPT = """
import sys, torch
sys.path.append("site-packages")
import simulated_gpu as gpu

torch.set_num_threads(1)
gpu.start({step.card})
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range({epochs}):
    for step in range({steps}):
        with gpu.on_host({step.host_ms} / 1000):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        gpu.launch({step.device_ms} / 1000)
        if {step.waits}:
            gpu.wait()
"""


@dataclass(frozen=True)
class Step:
    host_ms: float
    device_ms: float
    waits: bool = False
    card: int = 0

    @property
    def ms(self) -> float:
        return self.host_ms + self.device_ms if self.waits else max(self.host_ms, self.device_ms)


CASES = {
    "a faster loader": (Step(115, 80), Step(15, 80)),
    "a faster loader that the device hid": (Step(60, 80), Step(15, 80)),
    "a wait removed": (Step(40, 80, waits=True), Step(40, 80)),
    "faster kernels": (Step(15, 80), Step(15, 40)),
    "a wait removed on the second card": (Step(10, 80, waits=True, card=1), Step(10, 80, card=1)),
}
LOOPS = {"epochs": {"epochs": 100, "steps": 500}, "one loop": {"epochs": 1, "steps": 50_000}}


def measured_speedup(before: Step, after: Step, loops: dict[str, int]) -> float:
    with tempfile.TemporaryDirectory() as project:
        Path(project, "site-packages").mkdir()
        shutil.copy(SIMULATOR, Path(project, "site-packages"))
        for name, step in (("before.py", before), ("after.py", after)):
            Path(project, name).write_text(SCRIPT.format(step=step, **loops))
        command = [sys.executable, "-m", "advisor", "compare", "--json", "--budget", str(BUDGET)]
        answer = subprocess.run(
            [*command, "before.py", "after.py"], cwd=project, stdin=subprocess.DEVNULL, capture_output=True, check=True
        )
    return json.loads(answer.stdout)["speedup"]["estimate"]


def main() -> int:
    print(f"{'':36}{'true':>6}" + "".join(f"{name:>10}" for name in LOOPS))
    errors = []
    for name, (before, after) in CASES.items():
        true, measured = before.ms / after.ms, [measured_speedup(before, after, loops) for loops in LOOPS.values()]
        errors += [abs(each / true - 1) for each in measured]
        print(f"{name:36}{true:6.2f}" + "".join(f"{each:10.2f}" for each in measured), flush=True)
    return int(max(errors) > LARGEST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
