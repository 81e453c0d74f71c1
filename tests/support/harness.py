"""What our own tests need beyond `advisor.testing`."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from advisor.engine import Fix
from advisor.model.base import Edit
from advisor.model.job import Job
from advisor.model.scouting import Scouting
from advisor.patching.changed_lines import changed_lines
from advisor.probe.orders import ScoutOrders
from advisor.testing import write
from advisor.trials.gate import Claim, Gate, Pace

TESTS = Path(__file__).parents[1]
ROOT, SAVED_RUN = TESTS.parent, TESTS / "data/report-v1"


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
    with launcher.start(job, ScoutOrders(seconds=10)) as run:
        run.wait()
        error = run.recordings(Scouting)[0].error
        assert error is None, error
        return run.output("stdout").split()


def planted(probe, effect, old, new):
    """A fix that replaces some text of train.py."""
    start = probe.evidence.project.text("train.py").index(old)
    return Fix("planted", effect, [Edit(file="train.py", start=start, end=start + len(old), text=new)])


def compared(lab, script, *replacements, allow=(), seconds=0, ranks=1):
    """The gate's result for a script with some of its text replaced. With no seconds, it skips all that it may."""
    write(lab.folder, script)
    text = (lab.folder / "train.py").read_text()
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    lab.launcher.deadline = None
    lab.launcher.start_forking()
    before = Job("train.py", (), lab.folder.resolve(), lab.folder.resolve(), ranks=ranks)
    after = replace(before, files={"train.py": text.encode()})
    changed = changed_lines(before.root, {}, after.files)
    gate = Gate(lab.launcher, Pace(seconds, seconds, limit_seconds=60))
    return gate.check(before, after, Claim(["rounding", *allow], changed, changed))
