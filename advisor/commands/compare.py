"""Times two scripts against each other, or sets two saved reports or traces side by side."""

import shlex
from pathlib import Path

from advisor.commands.invocation import Invocation
from advisor.inputs.jobs import job_for
from advisor.model.base import AdvisorError
from advisor.model.comparison import Compared
from advisor.model.job import Job
from advisor.trials.pairing import timed_pair
from advisor.trials.saved_runs import compare_saved
from advisor.trials.search.attempts import Budget
from advisor.trials.timing.pairs import SideFailed


def run_compare(before: str, after: str, asked: Invocation) -> Compared:
    budget, progress = asked.settings.budget, asked.progress
    saved = [_is_saved(Path(text)) for text in (before, after)]
    if saved[0] != saved[1]:
        raise AdvisorError("Give two scripts, or two saved reports or traces, and not one of each.")
    if all(saved):
        return compare_saved(Path(before), Path(after))
    jobs, allowed = [_job(before), _job(after)], Budget(budget)
    with asked.launcher() as launcher:
        comparison = timed_pair(launcher, jobs, progress)
        progress("Timing them against each other")
        if allowed.left < budget / 2:  # finding the steps took long
            allowed = Budget(budget / 2)
        launcher.deadline = allowed.deadline
        try:
            comparison.run_until_settled(allowed.end)
        except SideFailed as failure:
            raise AdvisorError(f"{(before, after)[failure.side]} could not be timed. {failure}") from failure
        except KeyboardInterrupt:
            if not comparison.pairs:
                raise
    measured = comparison.measurement() if comparison.pairs else None
    verdict = measured.verdict if measured else "inconclusive"
    notes = ["A larger --budget gives more pairs of runs."] if verdict == "inconclusive" else []
    notes += [f"Not sent to {each.host}, and so not timed: {each.request}." for each in launcher.traffic.held_back]
    return Compared(verdict=verdict, speedup=measured.speedup if measured else None, measurement=measured, notes=notes)


def _job(text: str) -> Job:
    words = [text] if Path(text).exists() else shlex.split(text) or [text]
    is_module = words[0] == "-m" and len(words) > 1
    return job_for(words[is_module], words[is_module + 1 :], is_module)


def _is_saved(path: Path) -> bool:
    return path.suffix in (".json", ".gz") or path.is_dir()
