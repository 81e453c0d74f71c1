"""Makes the runs that the gate compares. The original leads, and the others follow its tape."""

import contextlib
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from advisor.launch import host
from advisor.launch.launcher import Launcher
from advisor.launch.run import Run, RunFailed
from advisor.model.gating import GateRun
from advisor.model.job import Job
from advisor.model.recording import Settings
from advisor.model.scouting import Scouting
from advisor.probe.orders import GateOrders
from advisor.trials.timing.pairs import CROWDED

WITHOUT_A_DEADLINE_SECONDS = 600
MOST_LEADS = 4
RUNS_AT_ONCE = 3
"""Where they fit side by side: the original, the patched script and a control."""
CONTEXT_BYTES = 10**9
"""What a process needs on a card before its first tensor."""
ENDING_SECONDS = 5
"""For a run that meets its limit to finish its step, and for its recording to be read."""

Ranks = list[GateRun]

_tapes = itertools.count()


@dataclass(frozen=True)
class Pace:
    """How much time a leading run may take. It takes less where the launcher's deadline is near."""

    seconds: float
    """For visiting every epoch."""
    every_step_seconds: float
    """For running every step."""
    start_seconds: float = 0
    limit_seconds: float = math.inf
    """After which it gives up, wherever it is."""
    step: str | None = None
    carrying: Sequence[str] = ()
    """The loops whose variables are looked at for graphs, which a fix may need to show that it took effect."""


@dataclass(frozen=True)
class Part:
    """One run's part in a comparison."""

    role: Literal["leader", "patched", "control"]
    job: Job
    jitter: float = 0
    changed_lines: dict[str, list[int]] = field(default_factory=dict)
    changed_files: Sequence[str] = ()
    """Those that hold no Python. The run notes which of them it reads."""


@dataclass
class Lead:
    """A leading run, with those that have followed it."""

    job: Job
    fixes_draws: bool
    makes_up_steps: bool
    """Whether sums and lists grow over skipped steps. The counters that conditions read always do."""
    has_exact_sums: bool
    wishes: str
    tape: str = field(default_factory=lambda: f"tape {next(_tapes)}")
    runs: list[tuple[Part, Ranks]] = field(default_factory=list)
    seconds: float = 0

    def made(self, part: Part) -> Ranks | None:
        return next((ranks for each, ranks in self.runs if each == part), None)

    @property
    def form(self) -> tuple[Job, bool, bool, bool]:
        return self.job, self.fixes_draws, self.makes_up_steps, self.has_exact_sums

    @property
    def leader(self) -> Part:
        return Part("leader", self.job)


def runs_that_fit(launcher: Launcher, seen: Scouting, ranks: int) -> int:
    """Side by side, in the memory of the machine and of the card. A gate run may take twice what the scout saw."""
    fitting = [
        RUNS_AT_ONCE if launcher.fits_two_runs else 1,
        host.available_memory() // (2 * ranks * seen.peak_bytes + 1),
    ]
    if seen.peak_device_bytes is not None:
        fitting.append((seen.device_capacity_bytes or 0) // (2 * seen.peak_device_bytes + CONTEXT_BYTES))
    return max(1, min(fitting))


class GateRuns:
    def __init__(self, launcher: Launcher, pace: Pace, at_once: int, uncut_loops: Sequence[str]) -> None:
        self.launcher, self.pace, self.at_once = launcher, pace, at_once
        self.uncut_loops = set(uncut_loops)
        """Loops that the script cannot do without any iteration of."""
        self.uncut_evaluation = self.overrides_seeds = False
        self.share = 1.0
        """Of the time left, for the next comparison."""
        self.on_trial: tuple[Job, float] | None = None
        """The patched job, and the seconds without a step after which it counts as hung."""
        self.leads: list[Lead] = []

    @property
    def seconds_left(self) -> float:
        return self.launcher.deadline - time.monotonic() if self.launcher.deadline else WITHOUT_A_DEADLINE_SECONDS

    def usual_seconds(self, forks_late: bool) -> float | None:
        """What a leading run takes."""
        alike = (lead for lead in reversed(self.leads) if lead.job.forks_late == forks_late)
        return next((lead.seconds for lead in alike if lead.seconds), None)

    @property
    def settings(self) -> Settings | None:
        return next((ranks[0].settings for lead in self.leads for _, ranks in lead.runs), None)

    def has_led(self, job: Job) -> bool:
        return any(lead.job == job and lead.runs for lead in self.leads)

    def lead(
        self, job: Job, fixes_draws: bool = False, makes_up_steps: bool = True, has_exact_sums: bool = False
    ) -> Lead:
        form = job, fixes_draws, makes_up_steps, has_exact_sums
        known = next((each for each in self.leads if each.form == form), None)
        if known and known.runs:
            return known
        self.leads = [each for each in self.leads if each is not known]
        self.leads.append(Lead(*form, known.wishes if known else f"wishes {next(_tapes)}"))
        for stale in self.leads[:-MOST_LEADS]:  # tapes take room
            self.forget(stale)
        return self.leads[-1]

    def forget(self, lead: Lead) -> None:
        """The next run of this job leads anew, and heeds the wishes of those that followed."""
        lead.runs.clear()
        for tape in self.launcher.tapes.glob(f"{lead.tape} *"):
            tape.unlink()
        lead.tape = f"tape {next(_tapes)}"

    def forget_all(self) -> None:
        for lead in self.leads:
            self.forget(lead)

    def of(self, lead: Lead, part: Part, likely: Sequence[Part] = ()) -> Ranks:
        """Where runs can go side by side, those that are `likely` to be needed are made with it."""
        while not (ranks := lead.made(part)):
            missing = [each for each in (lead.leader, *[part] * (part != lead.leader), *likely) if not lead.made(each)]
            self._record(lead, missing[: self.at_once])
        return ranks

    def _record(self, lead: Lead, parts: list[Part]) -> None:
        try:
            made = self._side_by_side(lead, parts)
        except RunFailed:
            if len(parts) == 1:
                raise
            made = []
        crashed = any(CROWDED.search(ranks[0].error or "") for _, ranks in made)
        if len(parts) > 1 and (not made or crashed):  # perhaps for want of memory, so each is made again alone
            self.at_once, made = 1, []
            if not lead.runs:
                self.forget(lead)
        lead.runs += made

    def _side_by_side(self, lead: Lead, parts: list[Part]) -> list[tuple[Part, Ranks]]:
        started, made = time.monotonic(), []
        with contextlib.ExitStack() as stack:
            runs = [stack.enter_context(self._start(lead, part, len(parts))) for part in parts]
            for part, run in zip(parts, runs, strict=True):
                run.wait()
                made.append((part, run.recordings(GateRun)))
        if parts[0].role == "leader":
            lead.seconds = time.monotonic() - started
        return made

    def _start(self, lead: Lead, part: Part, together: int) -> Run:
        left = self.seconds_left - ENDING_SECONDS
        if part.role == "leader" and together == 1:  # the patched script and a control come after it
            left /= 3
        working = self.share * left - self.pace.start_seconds
        orders = GateOrders(
            role=part.role,
            tape=lead.tape,
            wishes=lead.wishes,
            is_followed_live=together > 1,
            fixes_draws=lead.fixes_draws,
            makes_up_steps=lead.makes_up_steps,
            has_exact_sums=lead.has_exact_sums,
            jitter=part.jitter,
            changed_lines=part.changed_lines,
            changed_files=[*part.changed_files],
            uncut_loops=sorted(self.uncut_loops),
            uncut_evaluation=self.uncut_evaluation,
            seconds=min(self.pace.seconds, 0.85 * working),
            every_step_seconds=min(self.pace.every_step_seconds, 0.35 * working),
            limit_seconds=max(1.0, min(left, self.pace.limit_seconds) if part.role == "leader" else left),
            step=self.pace.step,
            carrying=list(self.pace.carrying),
        )
        run = self.launcher.start(part.job, orders, override_seeds=self.overrides_seeds)
        if self.on_trial and self.on_trial[0] == part.job:
            run.timeout = min(run.timeout, self.on_trial[1])
        return run
