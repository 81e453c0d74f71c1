"""Collectors of plug-ins, and what becomes of an error in any collector."""

import json
import os
import subprocess
import sys
import zipfile

from advisor.engine.discovery import choose
from advisor.engine.outcomes import diagnose
from advisor.testing import write
from harness import ROOT, advisor

EXAMPLE = ROOT / "examples/reopened-file"
SCRIPT = """
    import torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(12):
        model(torch.ones(2)).backward()
        optimizer.step()
"""
COLLECTORS = """
    from dataclasses import dataclass
    from advisor.probe.collector import Collector

    @dataclass
    class Counts:
        updates: int

    class Updates(Collector):
        name, count = "updates", 0
        def after(self, event):
            self.count += event.kind == "update"
        def result(self) -> Counts:
            return Counts(self.count)

    class Raises(Updates):
        name = "raises"
        def end_step(self):
            1 / 0

    class NoRecord(Collector):
        name = "no-record"
        def result(self):
            return object()

    class WrongType(Collector):
        name = "wrong-type"
        def result(self) -> Counts:
            return Counts("many")

    class Unneeded(Collector):
        name = "unneeded"
        def start(self):
            __import__("os")._exit(1)
"""
RULES = """
    from advisor.engine import Cost, Problem, rule

    def asking_for(name):
        return rule(name, name, needs=[name])(lambda e: [Problem(None, repr(e.collected(name)), [], Cost())])

    a, b, c, d, e = map(asking_for, ["updates", "raises", "no-record", "wrong-type", "absent"])
"""


def test_the_example_is_installed_outside_the_checkout_and_passes_its_own_tests(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=EXAMPLE, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    }
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLE / "tests"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout


def test_a_faulty_collector_fails_its_own_rule_and_nothing_else(tmp_path, monkeypatch):
    site = write(tmp_path / "site", mine__collectors_py=COLLECTORS, mine__rules_py=RULES)
    (site / "mine-1.dist-info").mkdir()
    (site / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (site / "mine-1.dist-info/entry_points.txt").write_text("[advisor.rules]\nmine = mine")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    done = advisor("check", "--budget=0", "--out=out", "train.py", cwd=write(tmp_path / "project", SCRIPT))
    assert "the collector `raises` raised ZeroDivisionError at collectors.py:18" in done.stdout, done.stderr
    report = json.loads((tmp_path / "project/out/report.json").read_text())
    errors = {each["rule"]: each["reason"] for each in report["rules"] if each["state"] == "error"}
    assert errors.keys() == {"raises", "no-record", "wrong-type", "absent"}
    assert "cannot hold" in errors["no-record"] and "no collector `absent` ran" in errors["absent"]
    assert [each["title"] for each in report["findings"] if each["rule"] == "updates"] == ["Counts(updates=7)"]
    assert list(report["source_digests"]) == ["train.py"]


def test_a_rule_does_not_pass_on_the_evidence_of_a_built_in_collector_that_failed(lab):
    odd = """
    class Group(dict):
        def get(self, name, *rest):
            assert "collectors" not in __import__("sys")._getframe(1).f_code.co_filename
            return super().get(name, *rest)
    optimizer.param_groups[0] = Group(optimizer.param_groups[0])
    for step"""
    probe = lab.probe(SCRIPT.replace("\n    for step", odd))
    (outcome,) = diagnose(choose(["unfused-optimizer"], []), probe.evidence).outcomes
    assert outcome.state == "error" and "the collector `optimizers` raised" in outcome.reason
    assert probe.state("debug-left-on") == "passed"
