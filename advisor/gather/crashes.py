"""Finds out whose fault a crash is, and says what to do about it."""

import re
import time

from advisor.gather import previewing
from advisor.launch.launcher import Launcher
from advisor.launch.run import OutOfTime, RunFailed
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.scouting import Outcome
from advisor.probe.orders import BareOrders

REFUSED_WRITE = re.compile(r"(?:Read-only file system|Permission denied)[^'\"\n]*['\"](/[^'\"\n]+)")
MAY_BE_THE_ISOLATION = re.compile(
    "Read-only file system|Value too large for defined data type|Too many levels of symbolic links"
    "|Invalid cross-device link|Operation not permitted"
)
SPARE_SECONDS = 15
"""For a run that starts from a new interpreter, where the one that crashed may have been forked."""
SCRIPTS_OWN = "It fails without the advisor's measuring too. Fix that, then check again."


class ScriptCrashed(AdvisorError):
    def __init__(self, traceback: str, hint: str = SCRIPTS_OWN) -> None:
        super().__init__(f"The script crashed:\n\n{traceback.strip()}\n\n{hint}")


def cleaned(traceback: str, launcher: Launcher) -> str:
    """With the user's own paths in place of the mirror's."""
    return re.sub(re.escape(str(launcher.scratch)) + r"[/\\]\d+[/\\]fs", "", traceback)


def explain(run: Outcome, launcher: Launcher, job: Job, error_without_preview: str, was_held: bool) -> AdvisorError:
    traceback = cleaned(run.error or "", launcher)
    if hint := _known_cause(traceback, launcher, job, cleaned(error_without_preview, launcher)):
        return ScriptCrashed(traceback, hint)
    launcher.progress("It crashed, so running it once more without the advisor's measuring")
    seconds = 2 * run.seconds + SPARE_SECONDS
    try:
        bare = _run_bare(launcher, job, seconds)
    except RunFailed:
        return ScriptCrashed(traceback, "It fails without the advisor's measuring too.")
    if bare and bare.error:
        same = _kind(bare.error) == _kind(traceback)
        return ScriptCrashed(traceback if same else cleaned(bare.error, launcher), "" if was_held else SCRIPTS_OWN)
    finding = (
        "Without the advisor's measuring the script runs to its end, so this is a fault of train-advisor."
        if bare
        else f"Without the advisor's measuring the script did not fail in {seconds:.0f} s. So this is a fault of "
        "train-advisor, unless the script fails like this later in a real run: a check reaches late code early."
    )
    return AdvisorError(
        f"A run of the script failed:\n\n{traceback.strip()}\n\n{finding} The last line of ours that the error "
        f"passed through is advisor/{run.our_place}. Please report it with this message."
    )


def _known_cause(traceback: str, launcher: Launcher, job: Job, error_without_preview: str) -> str | None:
    tier = launcher.tiers[0]
    if refused := REFUSED_WRITE.search(traceback):
        return (
            f"If the script may write to {refused[1]} when you run it, the `{tier}` isolation refused that write to "
            "keep your files safe. Point this output at a folder inside the project."
        )
    if MAY_BE_THE_ISOLATION.search(traceback):
        other = "mirror" if tier == "landlock" else "landlock"
        return f"If it runs without the advisor, our `{tier}` isolation is the cause. Try `--isolation {other}`."
    if "\nEOFError" in traceback and not launcher.stdin:
        return "If it asks for input, pipe that in: `advisor check train.py < answers`."
    hint = previewing.missing_package(traceback)
    return hint or (previewing.why_it_failed(traceback, error_without_preview) if job.preview else None)


def _run_bare(launcher: Launcher, job: Job, seconds: float) -> Outcome | None:
    """None if it is still running after that time."""
    launcher.start_forking(False)
    with launcher.start(job, BareOrders()) as run:
        run.timeout, run.deadline = 2 * seconds, time.monotonic() + seconds
        try:
            run.wait()
        except OutOfTime:
            return None
        return run.recordings(Outcome)[0]


def _kind(traceback: str) -> str:
    """The type of the exception."""
    return "exit" if "The script called exit" in traceback else traceback.strip().splitlines()[-1].partition(":")[0]
