"""Runs real scripts through the probe, the rules and the gate."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from advisor.check import gather_evidence
from advisor.engine import Evidence, Fix
from advisor.engine.discovery import choose
from advisor.engine.outcomes import diagnose
from advisor.launch.launcher import Launcher
from advisor.model.base import Edit
from advisor.model.job import Job
from advisor.model.report import Summary
from advisor.model.scouting import Scouting
from advisor.patching.changed_lines import changed_lines
from advisor.probing import Prober
from advisor.trials.bench import Bench
from advisor.trials.gate import Claim, Gate, Pace


def write(folder, script=None, **files):
    """`script` becomes train.py. In other names, `__` stands for `/` and the last `_` for a dot."""
    named = {".".join(name.replace("__", "/").rsplit("_", 1)): text for name, text in files.items()}
    for name, text in ({"train.py": script} if script else {}).items() | named.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return folder


def advisor(*arguments, cwd, **options):
    """The command, as a user runs it."""
    command = [str(Path(sys.executable).with_name("advisor")), *map(str, arguments)]
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **options)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), os.stat(path).st_mode) for path in files}


def job_in(folder, script=None, **files):
    return Job("train.py", (), write(folder, script, **files), folder)


def printed(launcher, job):
    """The words that an isolated run prints."""
    with launcher.start(job, "scout", {"whole": [], "seconds": 10, "in_lockstep": False, "preloadable": []}) as run:
        run.wait()
        error = run.recordings(Scouting)[0].error
        assert error is None, error
        return run.output("stdout").split()


def planted(probe, effect, old, new):
    """A fix that replaces some text of train.py."""
    start = probe.evidence.project.text("train.py").index(old)
    return Fix("planted", effect, [Edit(file="train.py", start=start, end=start + len(old), text=new)])


@dataclass
class Lab:
    launcher: Launcher
    folder: Path

    def probe(self, script=None, arguments=(), ranks=1, **files):
        write(self.folder, script, **files)
        self.launcher.deadline = None
        self.launcher.start_forking()
        job = Job("train.py", tuple(arguments), self.folder.resolve(), self.folder.resolve(), ranks=ranks)
        evidence, summary = gather_evidence(Prober(self.launcher, job, lambda _: None), self.launcher.scratch / "trace")
        return Probe(self, evidence, summary)

    def compare(self, script, *replacements, allow=(), seconds=0, ranks=1):
        """The gate's result for a script with some of its text replaced. With no seconds, it skips all that it may."""
        write(self.folder, script)
        text = (self.folder / "train.py").read_text()
        for old, new in zip(replacements[::2], replacements[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        self.launcher.deadline = None
        self.launcher.start_forking()
        before = Job("train.py", (), self.folder.resolve(), self.folder.resolve(), ranks=ranks)
        after = replace(before, files={"train.py": text.encode()})
        changed = changed_lines(before.root, {}, after.files)
        gate = Gate(self.launcher, Pace(seconds, seconds, limit_seconds=60))
        return gate.check(before, after, Claim(["rounding", *allow], changed, changed))


@dataclass
class Probe:
    lab: Lab
    evidence: Evidence
    summary: Summary

    def pretending(self, settings=None, trace=None, **survey):
        """The same recording with some fields changed, to replay what another machine would have seen."""
        live = self.evidence.live
        changed = live.survey.model_copy(
            update={"settings": live.survey.settings.model_copy(update=settings), **survey}
        )
        profile = self.evidence.profile.model_copy(update={"trace": trace} if trace else None)
        return replace(self, evidence=Evidence(self.evidence.environment, profile, replace(live, survey=changed)))

    def diagnose(self, rule):
        diagnosis = diagnose(choose([rule], []), self.evidence)
        assert diagnosis.outcomes[0].state != "error", diagnosis.outcomes[0].reason
        return diagnosis

    def state(self, rule):
        return self.diagnose(rule).outcomes[0].state

    def findings(self, rule):
        return self.diagnose(rule).findings

    def fix(self, rule):
        diagnosis = self.diagnose(rule)
        assert diagnosis.candidates, (diagnosis.outcomes[0], [finding.declined for finding in diagnosis.findings])
        return diagnosis.candidates[0].alternatives[0]

    def patched(self, fix, file="train.py"):
        return self.evidence.project.patched(fix.edits)[file].decode()

    def bench(self):
        """Its gate spends no time on steps that it need not visit."""
        bench = Bench(self.lab.launcher, self.evidence.live)
        bench.gate.runs.pace = replace(bench.gate.runs.pace, seconds=0, whole_seconds=0)
        return bench

    def gate(self, fix):
        return self.bench().check([], fix)

    def proven(self, rule, file="train.py"):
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
