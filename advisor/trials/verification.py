"""Gates and times a change to a script of which no survey has been made."""

import math
import time

from advisor.gather.probing import Prober
from advisor.launch.launcher import Launcher
from advisor.launch.run import OutOfTime
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.recording import Settings
from advisor.model.report import GateCheck, GateResult, Measurement
from advisor.model.scouting import Scouting
from advisor.patching.project import Project
from advisor.trials.gate import Claim, Gate, Pace, runs_that_fit
from advisor.trials.gate.gate import OriginalCrashed
from advisor.trials.pairing import timed_pair
from advisor.trials.timing.pairs import SideFailed


def gate_change(prober: Prober, after: Job, glance: Scouting, claim: Claim) -> tuple[GateResult, Settings | None]:
    launcher = prober.launcher
    pace = Pace(seconds=math.inf, every_step_seconds=math.inf, start_seconds=glance.setup_seconds)
    gate = Gate(launcher, pace, runs_that_fit(launcher, glance, prober.job.ranks))
    while True:
        try:
            result = gate.check(prober.job, after, claim)
        except OriginalCrashed as crash:
            if not prober.has_a_remedy(crash.run):
                raise prober.crash(crash.run) from None
            gate.runs.forget_all()
        except OutOfTime:
            detail = "The budget ended before both versions had run. A larger --budget gives them more time."
            checks = [GateCheck(name="Runs", passed=False, detail=detail)]
            return GateResult(passed=False, verdict="unproved", effect="rounding", checks=checks), None
        else:
            read = {
                file
                for lead in gate.runs.leads
                for _, ranks in lead.runs
                for file in ranks[0].sources + ranks[0].configs
            }
            launcher.require_same_files(Project(after.root, read).digests())
            return result, gate.runs.settings


def time_change(launcher: Launcher, jobs: list[Job], seconds: float, notes: list[str]) -> Measurement | None:
    launcher.deadline = None
    try:
        comparison = timed_pair(launcher, jobs, launcher.progress)
        launcher.progress("Timing them against each other")
        launcher.deadline = time.monotonic() + 2 * seconds
        comparison.run_until_settled(time.monotonic() + seconds)
    except (SideFailed, AdvisorError) as failure:
        notes.append(f"The two versions could not be timed: {str(failure).splitlines()[0]}")
        return None
    if comparison.pairs:
        return comparison.measurement()
    notes.append("The budget ended before the two versions were timed. A larger --budget gives them time.")
    return None
