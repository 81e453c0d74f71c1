import shutil
from dataclasses import replace

import pytest
import torch

from advisor.engine import Evidence
from advisor.model.trace import GpuProfile, IdleTime, TraceProfile

pytestmark = pytest.mark.slow

SCRIPT = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(256))

        def forward(self, x):
            for _ in range(6):
                x = (x * self.gain).tanh() + x / 2
            return x

    def train(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        batch = torch.randn(256, 256)
        for step in range(10_000_000):
            optimizer.zero_grad()
            net(batch).mean().backward()
            optimizer.step()

    torch.set_num_threads(1)
    model = Net()
    train(model)
"""


def with_steps(probe, length):
    live = probe.evidence.live
    plan = live.plan.model_copy(update={"job_steps": length})
    return replace(probe, evidence=replace(probe.evidence, probed=replace(live, plan=plan)))


def test_a_long_job_is_compiled_where_a_compiler_is(lab, monkeypatch):
    probe = lab.probe(SCRIPT)
    monkeypatch.setattr("shutil.which", lambda name: f"/bin/{name}")
    fix = probe.fix("compile")
    assert (fix.effect, fix.compile_seconds > 0) == ("rounding", True)
    assert "    model.compile(dynamic=False)\n\ntrain(model)" in probe.patched(fix)
    assert with_steps(probe, 200).state("compile") == "not applicable"
    assert "not known" in with_steps(probe, None).findings("compile")[0].declined

    idle = IdleTime(loader_ms=0, sync_ms=0, communication_ms=0, launch_ms=6, other_ms=0)
    times = dict.fromkeys(("busy_ms", "compute_ms", "idle_ms", "kernel_ms", "blocked_ms", "kernel_launches"), 4)
    unknown = dict.fromkeys(("median_kernel_us", "pageable_upload_ms", "pinned_upload_ms"))
    trace = TraceProfile(step_ms=10, gpu=GpuProfile(idle=idle, **times, **unknown))
    alone = Evidence(probe.evidence.environment, probe.evidence.profile.model_copy(update={"trace": trace}))
    (finding,) = replace(probe, evidence=alone).findings("compile")
    assert finding.cost.share == 0.6 and finding.advice

    monkeypatch.setattr("shutil.which", lambda name: None)
    assert probe.state("compile") == "not measured"


def test_compiling_goes_where_it_runs_once_and_spares_none(lab, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: f"/bin/{name}")
    optional = lab.probe(SCRIPT.replace("model = Net()", "model = Net() if torch.get_num_threads() else None"))
    assert "    if model is not None:\n        model.compile(" in optional.patched(optional.fix("compile"))

    helper = "def score(net, batch):\n        return net(batch).mean()\n\n    def train(nets):"
    script = SCRIPT.replace("net(batch).mean()", "score(nets[0], batch)").replace("def train(net):", helper)
    script = script.replace("net.parameters", "nets[0].parameters").replace("model = Net()", "model = [Net()]")
    assert "again and again" in lab.probe(script).findings("compile")[0].declined


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling needs g++")
@pytest.mark.thorough
def test_the_compiled_script_passes_the_gate_and_its_first_start_is_the_one_reported(lab):
    probe = lab.probe(SCRIPT)
    bench, fix = probe.bench(), probe.fix("compile")
    comparison = bench.comparison([], [fix])
    comparison.add_pair()
    libraries = sorted(lab.launcher.compiled.rglob("*.so"))
    ((_, cold_seconds),), ((before, _),) = comparison.first_starts, comparison.pairs
    assert comparison.measurement().one_off_seconds >= cold_seconds - before.timing.ready_seconds

    result = bench.check([], fix)
    assert result.passed, result.checks
    assert libraries and sorted(lab.launcher.compiled.rglob("*.so")) == libraries


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
def test_a_script_that_compiles_is_watched_uncompiled_and_timed_compiled(lab):
    probe = lab.probe(SCRIPT.replace("train(model)", 'train(torch.compile(model, backend="aot_eager"))'))
    survey = probe.evidence.survey
    assert probe.evidence.plan.compiles and not survey.faults
    (tanh,) = (operation for operation in survey.operations if operation.name == "tanh")
    assert tanh.calls_in_steps and tanh.site.line not in {line.line for line in survey.lines}
    assert not probe.findings("compile")
