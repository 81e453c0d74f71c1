"""One comparison of two versions, with as many runs as it takes to be sure of it."""

from dataclasses import dataclass, field, replace

from advisor.launch.run import OutOfTime, RunFailed
from advisor.model.gating import GateRun
from advisor.model.job import Job
from advisor.patching.changed_lines import ChangedLines
from advisor.trials.gate import judging
from advisor.trials.gate.deviations import Deviation, Kind
from advisor.trials.gate.judging import OF_GRADIENTS, Excess, Noise, Tolerance
from advisor.trials.gate.runs import GateRuns, Lead, Part, Ranks

MOST_ROUNDS = 5
USUAL_JITTER = 2**-20
MOST_OF_A_LONG_SUM = 1e-3
NO_TIME = "no time was left, so try a larger `--budget`"


class PatchedFailed(RunFailed):
    """The patched script hung or was killed."""


@dataclass
class RunComparison:
    old: Ranks
    new: Ranks
    found: list[Deviation] = field(default_factory=list)
    excesses: list[Excess] = field(default_factory=list)
    noise: Noise = field(default_factory=Noise)
    tolerances: dict[Kind, Tolerance] = field(default_factory=lambda: judging.ROUNDING)
    has_exact_sums: bool = False

    @property
    def is_exact(self) -> bool:
        is_computed = (each.kind not in ("printed", "saved text", "saved bytes") for each in self.found)
        return not (self.has_exact_sums or any(is_computed))


@dataclass
class Comparer:
    runs: GateRuns
    before: Job
    patched: Part
    changed: ChangedLines

    def compare(self, tolerances: dict[Kind, Tolerance], fixes_draws: bool, is_final: bool) -> RunComparison:
        """Unless it `is_final`, a gross difference is not looked into."""
        for _ in range(MOST_ROUNDS):
            lead = self.runs.lead(self.before, fixes_draws)
            comparison = self._once(lead, tolerances, is_final)
            has_time = lead.seconds * (1.1 if self.runs.at_once > 1 else 3) < self.runs.seconds_left
            if not has_time or not self._has_a_remedy(comparison, tolerances):
                break
            self.runs.forget(lead)
        if has_time and _may_be_made_up(comparison):
            return self._without_made_up_steps(comparison, tolerances, fixes_draws)
        if has_time and _may_be_a_long_sum(comparison):
            return self._with_exact_sums(comparison, tolerances, fixes_draws)
        return comparison

    def _with_exact_sums(
        self, first: RunComparison, tolerances: dict[Kind, Tolerance], fixes_draws: bool
    ) -> RunComparison:
        """Both versions again, without the error of their long sums. They must meet the step that differed most."""
        second = self._once(self.runs.lead(self.before, fixes_draws, has_exact_sums=True), tolerances, is_final=True)
        worst = max((each.deviation for each in first.excesses), key=lambda each: each.size)
        place = first.old[0].updates[worst.update].place
        went_as_far = all(
            not b.error and b.ended == a.ended and any(each.place == place for each in b.updates)
            for a, b in ((first.old[0], second.old[0]), (first.new[0], second.new[0]))
        )
        return replace(second, has_exact_sums=True) if went_as_far and not second.excesses else first

    def _without_made_up_steps(
        self, first: RunComparison, tolerances: dict[Kind, Tolerance], fixes_draws: bool
    ) -> RunComparison:
        """Two ways to keep a figure may take a made-up step differently. So the real steps alone are compared."""
        second = self._once(self.runs.lead(self.before, fixes_draws, makes_up_steps=False), tolerances, is_final=True)
        agrees = not second.excesses and second.old[0].ended == second.new[0].ended == "completed"
        return replace(first, excesses=[]) if agrees else first

    def repeat(self) -> RunComparison:
        """Of the original with itself. On a GPU, two runs often do not have the same bits."""
        lead = self.runs.lead(self.before)
        old, again = self.runs.of(lead, lead.leader), self.runs.of(lead, Part("control", self.before))
        return RunComparison(old, again, judging.deviations(old[0], again[0]))

    def _once(self, lead: Lead, tolerances: dict[Kind, Tolerance], is_final: bool) -> RunComparison:
        likely = [self.patched, *[Part("control", self.before, USUAL_JITTER)] * (tolerances is judging.ROUNDING)]
        old = self.runs.of(lead, lead.leader, likely)
        if old[0].error:
            return RunComparison(old, old)
        try:
            new = self.runs.of(lead, self.patched, likely[1:])
        except RunFailed as error:
            raise PatchedFailed(str(error)) from error
        if new[0].error:
            return RunComparison(old, new)
        ranks = [self._judge(lead, a, b, tolerances, is_final) for a, b in zip(old, new, strict=False)]
        worst = max(
            ranks, key=lambda each: (any(not e.doubt for e in each.excesses), bool(each.excesses), not each.is_exact)
        )
        others = [(a, b) for a, b in zip(old, new, strict=False) if a is not worst.old[0]]
        worst.old, worst.new = worst.old + [a for a, _ in others], worst.new + [b for _, b in others]
        return worst

    def _judge(
        self, lead: Lead, old: GateRun, new: GateRun, tolerances: dict[Kind, Tolerance], is_final: bool
    ) -> RunComparison:
        comparison = RunComparison([old], [new], judging.deviations(old, new), tolerances=tolerances)
        jitter = max(map(judging.unit_roundoff, (old, new) if tolerances is judging.PRECISION else (old,)))
        for sign in (1, -1, 0):
            comparison.excesses = judging.excesses(
                comparison.found, tolerances, comparison.noise, old, new, self.changed
            )
            is_gross = any(each.deviation.kind == "loss" and each.deviation.size > 1e-2 for each in comparison.excesses)
            if not (sign and comparison.excesses) or (is_gross and not is_final):
                break
            if sign < 0 and not _may_be_a_flip(comparison):
                break
            control = self._control(lead, Part("control", self.before, sign * jitter), old.rank)
            if isinstance(control, GateRun):
                comparison.noise.add(old, control)
                continue
            comparison.noise.failure = control
            if sign < 0:
                reason = f"a ReLU or a maximum may have flipped under rounding, and no control tested that ({control})"
                comparison.excesses = [Excess(each.deviation, each.doubt or reason) for each in comparison.excesses]
                break
        return comparison

    def _control(self, lead: Lead, part: Part, rank: int) -> GateRun | str:
        """The run, or why there is none."""
        if not lead.made(part) and 0.8 * lead.seconds >= self.runs.seconds_left:
            return NO_TIME
        try:
            run = next((each for each in self.runs.of(lead, part) if each.rank == rank), None)
        except OutOfTime:
            return NO_TIME
        except RunFailed as error:
            return f"it failed: {str(error).splitlines()[0]}"
        if run and run.error:
            return f"it crashed with `{run.error.strip().splitlines()[-1][:200]}`"
        return run or f"its rank {rank} left no recording"

    def _has_a_remedy(self, comparison: RunComparison, tolerances: dict[Kind, Tolerance]) -> bool:
        """Changes how the next runs are made, where that may settle what these left open."""
        runs, old, new = self.runs, comparison.old[0], comparison.new[0]
        if old.error:
            runs.uncut_loops |= set(old.cut[-1:])
            return bool(old.cut)
        if comparison.noise.is_no_repeat(tolerances) and not runs.overrides_seeds:
            runs.overrides_seeds = True  # the script seeds itself from the clock
            runs.forget_all()
            return True
        if any(not each.doubt for each in comparison.excesses):
            return False
        is_unsettled = bool(comparison.excesses or new.error)
        evaluates_apart = any(each.kind == "evaluation" for each in new.unreached)
        if not runs.uncut_evaluation and (evaluates_apart or (is_unsettled and any(not s.is_plain for s in old.skips))):
            runs.uncut_evaluation = True
            return True
        return any(each.kind == "stop" for each in new.unreached) and not old.unreached


def _may_be_made_up(comparison: RunComparison) -> bool:
    in_doubt = all(each.doubt and each.deviation.kind in judging.LEFT_BEHIND for each in comparison.excesses)
    return bool(comparison.excesses and comparison.old[0].skips and in_doubt)


def _may_be_a_long_sum(comparison: RunComparison) -> bool:
    """Only gradients differ, and slightly."""
    found = [each.deviation for each in comparison.excesses]
    return bool(found) and all(each.kind in OF_GRADIENTS and each.size < MOST_OF_A_LONG_SUM for each in found)


def _may_be_a_flip(comparison: RunComparison) -> bool:
    """A few small jumps in gradients or in a count, as when a value lies on a threshold. The second control moves
    every weight the other way, so one of the two crosses that threshold too."""
    jumps = [each.deviation for each in comparison.excesses]
    steps = {each.update for each in jumps}
    are_small = all(each.size < (0.3 if each.kind in OF_GRADIENTS else 0.03) for each in jumps)
    are_jumps = all(each.kind in (*OF_GRADIENTS, *judging.LEFT_BEHIND) for each in jumps)
    return are_small and are_jumps and len(steps) <= max(1, len(comparison.old[0].updates) // 5)
