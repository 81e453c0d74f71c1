"""The script must not notice the probe, and the probe must find the script's steps."""

import json
import os
import subprocess
import sys

import pytest

from advisor.launch.launcher import Launcher
from advisor.model.job import Job
from advisor.probe.orders import ScoutOrders
from advisor.testing import write

INTROSPECTION = """
    import os, sys
    torch_was_loaded = "torch" in sys.modules
    names_at_start = sorted(globals())
    import builtins, json, multiprocessing, pickle, threading
    import advisor, helper

    class Point:
        pass

    def in_child(point):
        return type(point).__name__

    def loops():
        seen = []
        for i in range(3):
            n = 0
            while n < 2:
                n += 1
                if i == 1:
                    continue
                seen.append((i, n, sys._getframe().f_lineno))
        else:
            seen.append(sum(x for x in range(4)))
        return seen, sorted(locals())

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(in_child, (Point(),))
        main = sys.modules["__main__"]
        print(json.dumps({
            "names": names_at_start, "torch": torch_was_loaded, "file": __file__, "argv": sys.argv,
            "spec": __spec__ and __spec__.name, "package": __package__, "loader": type(__loader__).__name__,
            "doc": __doc__, "is_main": vars(main) is globals(), "path": sys.path, "cwd": os.getcwd(),
            "pickled": type(pickle.loads(pickle.dumps(Point()))).__module__, "spawned": spawned,
            "own_module": advisor.OWNER, "helper": helper.__file__, "loops": loops(), "uid": os.getuid(),
            "builtins": sorted(vars(builtins)), "threads": threading.active_count(), "flags": str(sys.flags),
            "environment": {k: v for k, v in os.environ.items() if k not in ("TMPDIR", "PYTEST_CURRENT_TEST")},
        }))
"""


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]], ids=" ".join)
def test_a_script_sees_the_same_under_python_and_under_the_probe(tmp_path, command, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # torch sets it in this process, and a run's differs
    folder = write(tmp_path / "é dir", INTROSPECTION, advisor_py="OWNER = 'user'", helper_py="").resolve()
    arguments = ("--flag", "a b")
    plain = subprocess.run([sys.executable, *command, *arguments], cwd=folder, env=os.environ, capture_output=True)
    job = Job(command[-1], arguments, folder, folder, is_module=len(command) == 2)
    with Launcher("overlay", 60) as launcher, launcher.start(job, ScoutOrders(seconds=10)) as run:
        run.wait()
        assert json.loads(run.output("stdout")) == json.loads(plain.stdout)


SETUP = """
import itertools, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
model, other = nn.Linear(8, 1), nn.Linear(8, 1)
x = torch.randn(4, 8)
loader = DataLoader(TensorDataset(torch.randn(80, 8)), batch_size=4)
"""
SHAPES = {
    "optimizer": (
        """
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(3):
    for i, (batch,) in enumerate(loader):
        opt.zero_grad(); model(batch).sum().backward(); opt.step()
""",
        ("optimizer", 1, 20, 3),
    ),
    "by hand, in a while loop": (
        """
w, step = torch.zeros(8, requires_grad=True), 0
while step < 25:
    (x @ w).sum().backward()
    w.data -= 0.1 * w.grad
    step += 1
""",
        ("manual update", 1, None, None),
    ),
    "inference in a comprehension": (
        """
with torch.no_grad():
    outputs = [model(batch) for batch, in loader]
""",
        ("inference", 1, None, None),
    ),
    "accumulation": (
        """
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(2):
    for i, (batch,) in enumerate(loader):
        model(batch).sum().backward()
        if i % 4 == 3:
            opt.step(); opt.zero_grad()
""",
        ("optimizer", 4, 20, 2),
    ),
    "a generator every fifth batch": (
        """
critic, generator = torch.optim.SGD(model.parameters(), lr=0.01), torch.optim.SGD(other.parameters(), lr=0.01)
for epoch in range(2):
    for i, (batch,) in enumerate(loader):
        model(batch).sum().backward(); critic.step()
        if i % 5 == 0:
            other(batch).sum().backward(); generator.step()
""",
        ("optimizer", 5, 20, 2),
    ),
    "closures": (
        """
opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
def closure():
    opt.zero_grad(); loss = model(x).square().sum(); loss.backward(); return loss
for step in range(12):
    opt.step(closure)
""",
        ("optimizer", 1, None, None),
    ),
    "rollouts": (
        """
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for iteration in range(6):
    with torch.no_grad():
        rollout = torch.stack([model(x) for t in range(16)]).view(64)
    for repeat in range(2):
        for start in range(4):
            opt.zero_grad(); (model(x).sum() * rollout.mean()).backward(); opt.step()
""",
        ("optimizer", 1, 4, 6),
    ),
    "a loop that is not the script's": (
        """
opt = torch.optim.SGD(model.parameters(), lr=0.01)
def step(_):
    opt.zero_grad(); model(x).sum().backward(); opt.step()
list(map(step, range(30)))
""",
        ("optimizer", 1, None, None),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_steps_are_recognised_and_can_be_timed(lab, shape):
    script, expected = SHAPES[shape]
    probe = lab.probe(SETUP + script)
    plan = probe.evidence.plan
    assert (plan.kind, plan.cycle, plan.steps_per_epoch, plan.epochs) == expected
    assert not probe.evidence.survey.faults
    comparison = probe.bench().comparison([], [])
    comparison.add_pair()
    before, after = comparison.pairs[0]
    assert before.timing.units == after.timing.units > 0
    assert len(before.slices) == len(after.slices)


def test_the_profile_names_phases_lines_modules_operators_and_memory(lab):
    probe = lab.probe(SETUP + SHAPES["optimizer"][0])
    profile, summary = probe.evidence.profile, probe.summary
    assert sum(profile.phases.model_dump().values()) == pytest.approx(summary.step_ms)
    assert all(value > 0 for value in profile.phases.model_dump().values())
    assert {line.line for line in profile.lines} >= {11}
    assert [(module.name, module.input_shape, module.parameters) for module in profile.modules] == [
        ("model", [4, 8], 9)
    ]
    assert "aten::addmm" in [operator.name for operator in profile.trace.operators]
    assert [model.parameters for model in profile.models] == [9]
    assert summary.peak_memory_bytes > 10**7
    assert summary.gpu_busy_share is None


def test_long_loops_are_shortened_and_the_jobs_length_is_still_known(lab):
    probe = lab.probe(
        SETUP
        + """
opt, step, last = torch.optim.SGD(model.parameters(), lr=0.01), 0, 10**7
while True:
    opt.zero_grad(); model(x).sum().backward(); opt.step()
    step += 1
    if step >= last:
        break
torch.save(model.state_dict(), "end.pt")
"""
    )
    assert probe.evidence.plan.job_steps == 10**7
    assert probe.evidence.survey.checkpoints


def test_a_loop_that_the_script_needs_whole_is_left_whole(lab):
    probe = lab.probe(
        SETUP
        + """
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(3):
    seen = []
    for batch, in loader:
        opt.zero_grad(); model(batch).sum().backward(); opt.step()
        seen.append(batch)
    torch.cat(seen).view(80, 8)
"""
    )
    plan = probe.evidence.plan
    assert not plan.loops[plan.step].may_cut
    assert probe.evidence.survey.error is None


def test_a_scripts_own_profiler_keeps_its_events_and_ours_too(lab):
    probe = lab.probe(
        SETUP
        + """
opt = torch.optim.SGD(model.parameters(), lr=0.01)
with torch.profiler.profile() as profiler:
    for step in range(12):
        opt.zero_grad(); model(x).sum().backward(); opt.step()
        profiler.step()
assert len(profiler.key_averages())
"""
    )
    assert probe.evidence.survey.ended == "completed"
    assert probe.evidence.trace.operators


def test_ranks_are_probed_and_timed_together(lab):
    script = SETUP + "torch.distributed.init_process_group('gloo')\nmodel = nn.parallel.DistributedDataParallel(model)"
    probe = lab.probe(script + SHAPES["optimizer"][0], ranks=2)
    assert probe.evidence.settings.world_size == 2
    comparison = probe.bench().comparison([], [])
    comparison.add_pair()
    assert comparison.logs
