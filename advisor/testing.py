"""Runs real scripts through the probe, the rules and the gate, for the tests of a rule.

With `pytest_plugins = ["advisor.testing"]` in a conftest.py, a test can ask for the fixture `lab`.
"""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from advisor.analysis.evidence import Evidence
from advisor.engine.definition import Fix
from advisor.engine.discovery import all_rules, choose
from advisor.engine.outcomes import Diagnosis, diagnose
from advisor.gather.evidence import gather_evidence
from advisor.gather.probing import Prober
from advisor.launch.launcher import PRELOADABLE, Launcher
from advisor.model.job import Job
from advisor.model.report import Finding, GateResult, RuleState, Summary
from advisor.model.trace import TraceProfile
from advisor.trials.search.bench import Bench

__all__ = ["Lab", "Probe", "lab", "launcher", "write"]


@pytest.fixture(scope="session")
def launcher() -> Iterator[Launcher]:
    """One parent with torch imported, so that each run of each test starts in a moment."""
    with Launcher(None, timeout=120) as shared:
        shared.preload(PRELOADABLE[:4])
        yield shared


@pytest.fixture
def lab(launcher: Launcher, tmp_path: Path) -> "Lab":
    return Lab(launcher, tmp_path)


def write(folder: Path, script: str | bytes | None = None, **files: str | bytes) -> Path:
    """`script` becomes train.py. In other names, `__` stands for `/` and the last `_` for a dot."""
    named = {".".join(name.replace("__", "/").rsplit("_", 1)): text for name, text in files.items()}
    for name, text in ({"train.py": script} if script else {}).items() | named.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return folder


@dataclass
class Lab:
    launcher: Launcher
    folder: Path

    def probe(
        self,
        script: str | None = None,
        arguments: Sequence[str] = (),
        ranks: int = 1,
        *,
        memory_bytes: int | None = None,
        **files: str | bytes,
    ) -> "Probe":
        write(self.folder, script, **files)
        self.launcher.deadline = None
        self.launcher.start_forking()
        job = Job("train.py", tuple(arguments), self.folder.resolve(), self.folder.resolve(), ranks=ranks)
        prober = Prober(self.launcher, job, lambda _: None, limit_bytes=memory_bytes)
        evidence, summary = gather_evidence(prober, self.launcher.scratch / "trace", list(all_rules().values()))
        return Probe(self, evidence, summary)


@dataclass
class Probe:
    lab: Lab
    evidence: Evidence
    summary: Summary

    def pretending(
        self, settings: dict[str, Any] | None = None, trace: TraceProfile | None = None, **survey: Any
    ) -> "Probe":
        """The same recording with some fields changed, to replay what another machine would have seen."""
        live = self.evidence.live
        changed = live.survey.model_copy(
            update={"settings": self.evidence.settings.model_copy(update=settings), **survey}
        )
        profile = self.evidence.profile.model_copy(update={"trace": trace} if trace else None)
        return replace(self, evidence=Evidence(self.evidence.environment, profile, replace(live, survey=changed)))

    def diagnose(self, rule: str) -> Diagnosis:
        diagnosis = diagnose(choose([rule], []), self.evidence)
        assert diagnosis.outcomes[0].state != "error", diagnosis.outcomes[0].reason
        return diagnosis

    def state(self, rule: str) -> RuleState:
        return self.diagnose(rule).outcomes[0].state

    def findings(self, rule: str) -> list[Finding]:
        return self.diagnose(rule).findings

    def fix(self, rule: str) -> Fix:
        diagnosis = self.diagnose(rule)
        assert diagnosis.candidates, (diagnosis.outcomes[0], [finding.declined for finding in diagnosis.findings])
        return diagnosis.candidates[0].alternatives[0]

    def patched(self, fix: Fix, file: str = "train.py") -> str:
        return self.evidence.project.patched(fix.edits)[file].decode()

    def bench(self) -> Bench:
        """Its gate spends no time on steps that it need not visit."""
        bench = Bench(self.lab.launcher, self.evidence.live)
        bench.gate.runs.pace = replace(bench.gate.runs.pace, seconds=0, every_step_seconds=0)
        return bench

    def gate(self, fix: Fix) -> GateResult:
        return self.bench().check([], fix)

    def proven(self, rule: str, file: str = "train.py") -> str:
        """Hold the rule's fix to what every fix must do: pass the gate, and not be proposed again. Returns the code."""
        fix = self.fix(rule)
        result = self.gate(fix)
        assert result.passed, ([check for check in result.checks if not check.passed], self.patched(fix, file))
        for name, content in self.evidence.project.patched(fix.edits).items():
            (self.lab.folder / name).write_bytes(content)
        job = self.bench().job([fix])
        again = self.lab.probe(arguments=job.arguments, ranks=1 if job.rank_function else job.ranks).diagnose(rule)
        assert fix.title not in [each.alternatives[0].title for each in again.candidates]
        return self.patched(fix, file)
