"""Sets up comparisons and gate checks between sets of fixes, and knows what they cost."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from advisor.analysis.evidence import Probed
from advisor.engine.definition import Fix
from advisor.features.shortening import carrying_loops
from advisor.launch import host
from advisor.launch.launcher import Launcher
from advisor.launch.run import RunFailed
from advisor.model.base import Edit
from advisor.model.job import Job
from advisor.model.recording import Loader, Survey
from advisor.model.report import GateResult
from advisor.model.scouting import Plan, Scouting
from advisor.patching.changed_lines import changed_lines
from advisor.trials.gate import Claim, Gate, Pace, reach, runs_that_fit
from advisor.trials.timing import statistics
from advisor.trials.timing.pairs import Side, SideFailed, TimedPairs
from advisor.trials.timing.schedule import schedule_for

SHORTEST_PATIENCE_SECONDS = 15
LONG_EPOCH_SECONDS = 10
SLOW_START_SECONDS = 10
LEEWAY_SECONDS, LEEWAY_ON_A_GPU_SECONDS = 2, 15
"""Before a candidate counts as a clear loser. A GPU picks its kernels in the first steps."""
LONGEST_LOADING_SECONDS = 4
GATE_SECONDS, EVERY_STEP_SECONDS = 10, 2.5
"""What a gate run may take to visit every epoch, and to run every step. It takes longer only to reach a condition."""
USUAL_GATE_STEPS, MOST_GATE_STEPS = 9, 60


@dataclass
class Bench:
    launcher: Launcher
    probed: Probed
    pace: float = 1.0
    """The time of the script with the kept fixes, over the original's."""
    gate: Gate = field(init=False)
    _kept_workers: int = 0
    _first_starts: list[tuple[Job, float]] = field(default_factory=list)
    _overrun: defaultdict[bool, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Of pairs of late forks, and of other pairs."""
    _shares_setup: list[tuple[Job, bool]] = field(default_factory=list)

    def __post_init__(self) -> None:
        plan = self.probed.plan
        limit = (
            2 * (self.start_seconds + plan.first_step_seconds + GATE_SECONDS)
            + MOST_GATE_STEPS * plan.cycle * plan.step_seconds
        )
        pace = Pace(GATE_SECONDS, EVERY_STEP_SECONDS, self.start_seconds, limit, plan.step, carrying_loops(plan))
        self.gate = Gate(self.launcher, pace, self._gate_runs_at_once(), plan.uncut_loops)

    def _gate_runs_at_once(self) -> int:
        """A GPU's runs mostly wait for their start. A CPU's would only take cores from each other."""
        if not self.on_gpu or self.probed.job.ranks > 1:
            return 1
        return min(host.usable_cores(), runs_that_fit(self.launcher, self.probed.scouting, ranks=1))

    @property
    def start_seconds(self) -> float:
        """What a fresh run takes to reach its first step. The scout had imports to make, and the survey was traced."""
        return min(self.probed.survey.setup_seconds, self.probed.scouting.setup_seconds)

    @property
    def claim_pairs(self) -> int:
        is_slow = self.start_seconds > SLOW_START_SECONDS
        return statistics.CLAIM_PAIRS_OF_A_SLOW_START if is_slow else statistics.CLAIM_PAIRS

    def _start_of(self, job: Job) -> float:
        return self.launcher.snapshot.start_seconds if job.forks_late and self.launcher.snapshot else self.start_seconds

    def _jobs(self, *versions: Sequence[Fix]) -> list[Job]:
        """As late forks if all can be, so that they are started alike."""
        jobs = [self.job(fixes) for fixes in versions]
        return [replace(job, forks_late=True) for job in jobs] if all(map(self._can_fork_late, jobs)) else jobs

    def _can_fork_late(self, job: Job) -> bool:
        snapshot = self.launcher.snapshot
        if not (snapshot and snapshot.run.is_alive):
            return False
        if all(job != known for known, _ in self._shares_setup):
            self._shares_setup.append((job, snapshot.serves(job)))
        return next(shares for known, shares in self._shares_setup if known == job)

    @property
    def on_gpu(self) -> bool:
        return self.probed.scouting.peak_device_bytes is not None

    @property
    def _loading_seconds(self) -> float:
        """What a first step adds, for a GPU's libraries or compiled code. The scout found the caches colder."""
        plan = self.probed.plan
        return min(plan.first_step_seconds, LONGEST_LOADING_SECONDS) if plan.tunes_each_shape else 0

    def job(self, fixes: Sequence[Fix]) -> Job:
        options = {flag: value for fix in fixes for flag, value in fix.options.items()}
        return self.probed.job.patched(self.probed.project.patched(edits_of(fixes)), options)

    def busy_cores(self) -> float:
        return host.busy_cores()

    def keep(self, fix: Fix, speedup: float) -> None:
        self.pace /= speedup
        self._kept_workers = fix.workers or self._kept_workers

    def comparison(self, before: Sequence[Fix], after: Sequence[Fix], for_claim: bool = True) -> TimedPairs:
        workers, rebatched = [self._workers(before), self._workers(after)], any(f.changes_batches for f in after)
        alternate = can_alternate(self.launcher, self.probed.scouting, self.probed.plan, self.probed.survey)
        alternate &= max(workers) <= 4 and not rebatched
        by_steps = not for_claim and not rebatched and self._steps_tell_enough(after[-1])
        paces = [self._pace(before), self._pace(after)]
        if alternate:  # both sides take the same slices
            workers, paces = [math.lcm(*(max(1, count) for count in workers))] * 2, [max(paces)] * 2
        plan = self.probed.plan
        if self._compiles(after):
            plan = plan.model_copy(update={"tunes_each_shape": True})
        jobs = [self.job(before), self.job(after)] if for_claim else self._jobs(before, after)
        first, second = (
            schedule_for(plan, self._start_of(jobs[0]), pace, count, by_steps)
            for pace, count in zip(paces, workers, strict=True)
        )
        sides = (
            Side(jobs[0], first, compiles=self._compiles(before)),
            Side(
                jobs[1],
                second,
                self._patience(after),
                self._compiles(after),
                None if for_claim else self._leeway(after),
            ),
        )
        has_a_start = for_claim and not before and self.claim_pairs < statistics.CLAIM_PAIRS
        held = self._jobs([])[0] if has_a_start else None
        return TimedPairs(self.launcher, *sides, alternate, self._first_starts, self.claim_pairs, held)

    def _leeway(self, fixes: Sequence[Fix]) -> float | None:
        if self._compiles(fixes) or any(fix.changes_batches for fix in fixes):
            return None
        starts = sum(fix.start_seconds + fix.workers for fix in fixes)
        return (LEEWAY_ON_A_GPU_SECONDS if self.on_gpu else LEEWAY_SECONDS) + 3 * starts

    def _compiles(self, fixes: Sequence[Fix]) -> bool:
        return self.probed.plan.compiles or any(fix.compile_seconds for fix in fixes)

    def _steps_tell_enough(self, fix: Fix) -> bool:
        """A race may skip a validation that is a small part of a long epoch, and a large part of a short run."""
        plan = self.probed.plan
        if not plan.epoch_seconds or plan.epoch_seconds < LONG_EPOCH_SECONDS or fix.frees_memory or fix.touches_output:
            return False
        return plan.is_mostly_steps

    @property
    def _wait_share(self) -> float:
        plan = self.probed.plan
        return plan.loops[plan.step].data_seconds / plan.step_seconds

    def _workers(self, fixes: Sequence[Fix]) -> int:
        """Those whose rounds show in the step time."""
        own = (loader.workers for loader in self.probed.survey.loaders if loader.in_step and self._may_stall(loader))
        return max((fix.workers for fix in fixes if fix.workers), default=max(own, default=0))

    def _may_stall(self, loader: Loader) -> bool:
        """Workers that keep up now may not once a fix has made the step faster."""
        fetch = loader.dataset.fetch if loader.dataset else None
        if self.on_gpu or self._wait_share > 0.1 or not fetch:
            return True
        return fetch.batch_seconds(loader.batch_size) > 0.05 * max(1, loader.workers) * self.probed.plan.step_seconds

    def _pace(self, fixes: Sequence[Fix]) -> float:
        """The expected time over the original's, for sizing a run."""
        more_workers = max(1, self._workers(fixes)) / max(1, self._kept_workers or self._workers([]))
        return self.pace * max(1 - self._wait_share, min(1.0, 1 / more_workers)) if fixes else 1.0

    def to_look_at(self, fixes: Sequence[Fix]) -> tuple[Job, float]:
        """The quickest way to start this version, and the seconds until its first step."""
        (job,) = self._jobs(fixes)
        return job, self._start_of(job)

    def add_pair(self, comparison: TimedPairs) -> None:
        planned = self._planned(comparison)
        comparison.add_pair()
        before, after = (result.timing.open_ended_iterations / result.timing.units for result in comparison.pairs[-1])
        if not math.isclose(before, after, rel_tol=0.01):
            raise SideFailed(1, "Its loops run for other lengths than before, so the times cannot be compared.")
        self._overrun[comparison.after.job.forks_late].append(comparison.seconds[-1] - planned)

    def check(self, before: Sequence[Fix], fix: Fix) -> GateResult:
        after = [*before, fix]
        old, new = self._jobs(before, after)
        self.gate.runs.on_trial = new, self._patience(after)
        self.gate.runs.pace = replace(self.gate.runs.pace, start_seconds=self._start_of(old))
        try:
            result = self.gate.check(old, new, self._claim(before, fix))
        except RunFailed:  # of the script without the fix, which may be the fork's doing
            if not (old.forks_late and self.launcher.drop_snapshot()):
                raise
            return self.check(before, fix)
        if old.forks_late and result.coverage:
            coverage = reach.with_setup(result.coverage, new, self.probed.survey.executed)
            result = result.model_copy(update={"coverage": coverage})
        fine = [each for each in before if each.effect != "precision"]
        if result.passed and result.effect == "rounding" and len(fine) < len(before) and not fix.compile_seconds:
            # Beside a fix with fewer bits, rounding is coarse enough to hide a fault.
            strict = self.check(fine, fix)
            return result if strict.passed else strict
        return result

    def _claim(self, before: Sequence[Fix], fix: Fix) -> Claim:
        project, kept = self.probed.project, edits_of(before)
        old, new = project.patched(kept), project.patched([*kept, *fix.edits])
        changed = required = changed_lines(project.root, old, new)
        if fix.precautions:
            without = project.patched([*kept, *(edit for edit in fix.edits if edit not in fix.precautions)])
            spared = changed_lines(project.root, without, new)
            dropped = {each.text for each in spared.removed}
            added = [each for each in changed.added if each not in spared.added]
            required = replace(changed, added=added, removed=[e for e in changed.removed if e.text not in dropped])
        return Claim([fix.effect], changed, required, fix.took_effect, is_a_rules=True)

    def already_does(self, kept: Sequence[Fix], fix: Fix) -> bool:
        """Whether the kept fixes have freed the memory that this one is after."""
        if not (kept and fix.frees_memory and fix.took_effect):
            return False
        return fix.took_effect(self.gate.run(self._jobs(kept, [*kept, fix])[0]))

    def pair_seconds(self, before: Sequence[Fix], after: Sequence[Fix], for_claim: bool = True) -> float:
        """What a pair is expected to take, corrected by what recent pairs took."""
        comparison = self.comparison(before, after, for_claim)
        overrun = self._overrun[comparison.after.job.forks_late]
        overhead = min(overrun[-3:]) if overrun else self._start_of(comparison.after.job) + 2 * self._loading_seconds
        starts = sum(fix.start_seconds for fix in after)
        return self._planned(comparison) + max(overhead, 0.2, starts)

    def gate_seconds(self, before: Sequence[Fix], fix: Fix) -> float:
        plan = self.probed.plan
        steps = max(EVERY_STEP_SECONDS, USUAL_GATE_STEPS * plan.cycle * plan.step_seconds * self.pace)
        old = self._jobs(before, [*before, fix])[0]
        each = self.gate.runs.usual_seconds(old.forks_late) or self._start_of(old) + self._loading_seconds + steps
        runs = (1 if self.gate.runs.has_led(old) else 2) + 2 * (fix.effect == "precision")
        return fix.start_seconds + each * math.ceil(runs / self.gate.runs.at_once)

    def _planned(self, comparison: TimedPairs) -> float:
        return comparison.before.schedule.seconds + comparison.after.schedule.seconds

    def _patience(self, fixes: Sequence[Fix]) -> float:
        """A candidate that hangs must not take the whole budget with it."""
        plan = self.probed.plan
        slowest = max(loop.seconds for loop in plan.loops.values() if loop.role in ("step", "beside"))
        starts = self.start_seconds + sum(fix.start_seconds + fix.compile_seconds for fix in fixes)
        return SHORTEST_PATIENCE_SECONDS + 4 * (starts + plan.tunes_each_shape * plan.first_step_seconds) + 10 * slowest


def edits_of(fixes: Sequence[Fix]) -> list[Edit]:
    return [edit for fix in fixes for edit in fix.edits]


def can_alternate(launcher: Launcher, scouting: Scouting, plan: Plan, survey: Survey | None) -> bool:
    """Not where two copies would not fit, or where steps wait on outside I/O, which no pause holds up."""
    ranks = survey.settings.world_size if survey and survey.settings else 1
    fits_host = 2.4 * ranks * scouting.peak_bytes < host.available_memory()
    fits_gpu = 2.6 * (scouting.peak_device_bytes or 0) <= 0.9 * (scouting.device_capacity_bytes or 0)
    loaders = [loader for loader in survey.loaders if loader.in_step] if survey else []
    fetches = [loader.dataset.fetch if loader.dataset else None for loader in loaders]
    busy = [b.cpu_seconds - a.cpu_seconds > 0.7 * b.seconds for a, b in pairwise(plan.steady)]
    computes = all(f and f.cpu_seconds > 0.7 * f.seconds for f in fetches) if fetches else 2 * sum(busy) > len(busy)
    waits = plan.loops[plan.step].data_seconds > 0.2 * plan.step_seconds and not computes
    return launcher.fits_two_runs and fits_host and fits_gpu and not waits and launcher.tiers[0] != "mirror"
