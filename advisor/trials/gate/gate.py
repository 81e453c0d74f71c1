"""From a comparison of runs to a verdict."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from advisor.launch.launcher import Launcher
from advisor.launch.run import RunFailed
from advisor.model.base import Effect, Site
from advisor.model.gating import GateRun
from advisor.model.job import Job
from advisor.model.recording import Observed
from advisor.model.report import Difference, GateCheck, GateResult, Sameness
from advisor.patching.changed_lines import ChangedLines
from advisor.trials.gate import doubts, invariants, judging, reach
from advisor.trials.gate.comparing import Comparer, PatchedFailed, RunComparison
from advisor.trials.gate.deviations import Deviation, Kind
from advisor.trials.gate.runs import GateRuns, Pace, Part

MOST_LOSSES = 400
MOST_NAMED = 5
TURNED = 0.4
WHOLE_JOB = "Whole job"


@dataclass(frozen=True)
class Claim:
    effects: Collection[Effect]
    """The classes that the patch may be of, beside `exact`. The last is its own, as far as is known."""
    changed: ChangedLines
    required: ChangedLines
    """The changed lines that have to run."""
    took_effect: Callable[[Observed], bool] | None = None
    is_a_rules: bool = False
    """A rule's fix has had its assumptions checked, and must also keep the models' keys."""


class OriginalCrashed(RunFailed):
    def __init__(self, run: GateRun) -> None:
        super().__init__(f"The original crashed: {_last_line(run.error or '')}")
        self.run = run


@dataclass(frozen=True)
class Fault:
    check: str
    words: str
    is_certain: bool
    deviation: Deviation | None = None


class Gate:
    def __init__(self, launcher: Launcher, pace: Pace, at_once: int = 1, uncut_loops: Sequence[str] = ()) -> None:
        self.runs = GateRuns(launcher, pace, at_once, uncut_loops)

    def run(self, job: Job) -> GateRun:
        lead = self.runs.lead(job)
        return self.runs.of(lead, lead.leader)[0]

    def check(self, before: Job, after: Job, claim: Claim) -> GateResult:
        claimed = list(claim.effects)[-1]
        try:
            if claimed == "training":
                return self._check_that_it_runs(before, after, claim)
            patched = Part("patched", after, 0, claim.changed.by_file(), claim.changed.other_files)
            return self._check(Comparer(self.runs, before, patched, claim.changed), claim)
        except PatchedFailed as error:
            failure = GateCheck(name="Runs", passed=False, detail=str(error).splitlines()[0])
            difference = Difference(what=failure.detail)
            return GateResult(
                passed=False, verdict="different", effect=claimed, checks=[failure], first_difference=difference
            )

    def _check(self, comparer: Comparer, claim: Claim) -> GateResult:
        wider = [each for each in ("random-stream", "precision") if each in claim.effects]
        self.runs.share = 0.45 if wider else 1
        as_it_is = comparison = comparer.compare(judging.ROUNDING, fixes_draws=False, is_final=not wider)
        self.runs.share = 1
        if comparison.old[0].error:
            raise OriginalCrashed(comparison.old[0])
        faults = _broken(as_it_is, claim)
        effect: Effect = "exact" if comparison.is_exact else "rounding"
        if wider and comparison.excesses and not faults:
            comparison, effect = self._widen(comparer, as_it_is, claim.effects)
            faults = _broken(comparison, claim)
        faults += _differences(comparison)
        if (
            not faults
            and effect not in ("exact", *claim.effects)
            and not wider
            and _must_be_exact(comparer, comparison)
        ):
            first = next(each for each in comparison.found if each.kind not in ("printed", "saved text"))
            faults.append(Fault("Same result", f"{first.words} An `exact` fix keeps every bit.", True, first))
        return _result(comparison, comparer.patched.job, claim, faults, list(claim.effects)[-1] if faults else effect)

    def _widen(
        self, comparer: Comparer, as_it_is: RunComparison, effects: Collection[Effect]
    ) -> tuple[RunComparison, Effect]:
        """With the random draws fixed, a patch that draws otherwise still has to agree up to rounding."""
        old, new = as_it_is.old[0], as_it_is.new[0]
        has_fewer_bits = judging.unit_roundoff(new) > judging.unit_roundoff(old)
        if "random-stream" in effects and not (has_fewer_bits and "precision" in effects):
            comparison = comparer.compare(judging.ROUNDING, fixes_draws=True, is_final=True)
            if not comparison.excesses or "precision" not in effects:
                return _with_chance_in_mind(comparison), "random-stream"
        comparison = comparer.compare(judging.PRECISION, fixes_draws=True, is_final=True)
        return _with_chance_in_mind(comparison), "precision"

    def _check_that_it_runs(self, before: Job, after: Job, claim: Claim) -> GateResult:
        """A fix that changes what is learned has nothing to be compared with, so it leads a run of its own."""
        old = self.run(before)
        try:
            new = self.run(after)
        except RunFailed as error:
            raise PatchedFailed(str(error)) from error
        comparison = RunComparison([new if old.error else old], [new])
        result = _result(
            comparison, after, replace(claim, required=ChangedLines()), _broken(comparison, claim), "training"
        )
        checks = [each for each in result.checks if each.name not in ("Same result", "Output", WHOLE_JOB)]
        passed = all(each.passed for each in checks)
        return result.model_copy(update={"checks": checks, "passed": passed, "verdict": None, "coverage": None})


def _must_be_exact(comparer: Comparer, comparison: RunComparison) -> bool:
    old, repeat = comparison.old[0], comparer.repeat()
    picks_algorithms = old.settings and old.settings.gpu and old.settings.cudnn_benchmark  # by timing them, each time
    has_other_batches = old.batches == repeat.new[0].batches != comparison.new[0].batches
    return has_other_batches or (repeat.is_exact and not picks_algorithms)


def _with_chance_in_mind(comparison: RunComparison) -> RunComparison:
    """Some draws cannot be fixed: those that a step makes itself, and batches made without a DataLoader."""
    updates = [*comparison.old[0].updates, *comparison.new[0].updates]
    if any(update.drew for update in updates) or any(each.deviation.kind == "inputs" for each in comparison.excesses):
        reason = "the two versions could not be given the same random draws"
        comparison.excesses = [
            each if each.deviation.kind in judging.KEPT else replace(each, doubt=each.doubt or reason)
            for each in comparison.excesses
        ]
    return comparison


def _broken(comparison: RunComparison, claim: Claim) -> list[Fault]:
    old, new = comparison.old[0], comparison.new[0]
    if new.error:
        _, doubt = doubts.about_training(old, new, claim.changed)
        words = f"It crashed: {_last_line(new.error)}" + (f" That proves nothing, since {doubt}." if doubt else "")
        return [
            Fault(
                "Runs",
                words,
                not doubt,
                Deviation("length", len(new.updates), 1, words, changed_lines=new.last_changed_lines),
            )
        ]
    found = {"Loss": invariants.stops_learning(old, new), "Samples": invariants.other_sampling(old.passes, new.passes)}
    first = next((each.deviation for each in comparison.excesses), None)
    return [
        Fault(check, words, True, first and replace(first, words=f"{first.words} {words}"))
        for check, words in found.items()
        if words
    ]


def _differences(comparison: RunComparison) -> list[Fault]:
    """The first in what is computed, and the first in what is left behind."""
    faults, is_certain = dict[str, Fault](), any(not each.doubt for each in comparison.excesses)
    for each in comparison.excesses:
        check = "Output" if each.deviation.kind in judging.LEFT_BEHIND else "Same result"
        words = each.deviation.words + ("" if is_certain else f" That proves nothing, since {each.doubt}.")
        faults.setdefault(check, Fault(check, words, is_certain, replace(each.deviation, words=words)))
    return list(faults.values())


def _result(comparison: RunComparison, patched: Job, claim: Claim, faults: list[Fault], effect: Effect) -> GateResult:
    old, new = comparison.old[0], comparison.new[0]
    first = faults[0] if faults else None
    added, removed = reach.lines_not_run(claim.required, comparison.old, comparison.new)
    if not new.error:
        faults = [*faults, *_shortfalls(comparison, claim, added, removed)]
    coverage = reach.coverage_of(old, comparison.new, patched)
    passing = {
        "Runs": f"It made {len(new.updates)} updates" + ", and ran to its end" * (new.ended == "completed") + ".",
        "Took effect": claim.took_effect and "The patched run shows the change.",
        "Same result": _agreement(comparison, effect),
        "Output": f"The printed lines ({len(old.printed)}) and the files ({len(coverage.files)}) agree, times apart.",
        "Checkpoints": claim.is_a_rules and "The models have the same keys, shapes and types.",
        "Samples": old.passes and "Loaders give as many samples, as shuffled, and with fresh draws as before.",
        "Loss": "It stays finite where the original's does.",
        "Changed lines": claim.required.by_file() and "Every changed line ran.",
        WHOLE_JOB: "Every step was run."
        if coverage.is_whole
        else "It went where the job's conditions flip, and to its end.",
    }
    failed = {fault.check: fault.words for fault in reversed(faults)}
    names = ["Runs"] if new.error else [name for name in passing if passing[name] or name in failed]
    verdict: Sameness = "different" if any(each.is_certain for each in faults) else "unproved" if faults else "same"
    first = first or next((each for each in faults if each.is_certain), None)
    return GateResult(
        passed=not faults,
        verdict=verdict,
        effect=effect,
        checks=[
            GateCheck(name=name, passed=name not in failed, detail=failed.get(name) or str(passing[name]))
            for name in names
        ],
        losses_before=_losses(old),
        losses_after=_losses(new),
        first_difference=_located(first, old, new) if first else None,
        not_run=[] if new.ended != "completed" and first else list(dict.fromkeys([*added, *removed])),
        coverage=coverage,
    )


def _shortfalls(comparison: RunComparison, claim: Claim, added: list[Site], removed: list[Site]) -> list[Fault]:
    old, new, faults = comparison.old[0], comparison.new[0], []
    if claim.took_effect and not claim.took_effect(new):
        faults.append(Fault("Took effect", "The patched run does not show the change.", True))
    if claim.is_a_rules and new.ended == old.ended and (keys := invariants.other_model_keys(old, new)):
        faults.append(Fault("Checkpoints", keys, True))
    if added:
        faults.append(Fault("Changed lines", f"These changed lines never ran: {_some(added)}.", False))
    if removed:
        faults.append(
            Fault("Changed lines", f"These removed lines never ran in the original: {_some(removed)}.", False)
        )
    pairs = zip(comparison.old, comparison.new, strict=False)
    reasons = [reason for a, b in pairs for reason in reach.shortfalls(a, b)]
    if not comparison.excesses:
        reasons += doubts.about_agreement(old, new, claim.required, claim.is_a_rules)
    if reasons and not (new.outlasted and comparison.excesses):
        faults.append(Fault(WHOLE_JOB, f"The proof has a gap: {'; '.join(list(dict.fromkeys(reasons))[:3])}.", False))
    return faults


def _agreement(comparison: RunComparison, effect: Effect) -> str:
    updates = len(comparison.new[0].updates)
    span = f"In {updates} updates from the same weights" if updates else "In every call of a model"
    if comparison.is_exact:
        return f"{span}, the results have the same bits" + (
            ", once the random draws are fixed." if effect == "random-stream" else "."
        )
    listed = ", ".join(_largest(comparison, kind) for kind in ("loss", "outputs", "gradient", "update"))
    words = f"{span}, the largest relative differences are: {listed}."
    words += " Both versions added their long sums in double precision for this." * comparison.has_exact_sums
    if comparison.noise.controls:
        moved = comparison.noise.usual("gradient")
        words += (
            " The tolerances allow for how far the original itself moves when its weights are moved by one rounding."
            f" Its gradients then move by {moved:.1e} in a typical update."
        )
        words += " So in this model only their sizes can be compared, and not their directions." * (moved > TURNED)
    return words


def _largest(comparison: RunComparison, kind: Kind) -> str:
    """With the tolerance that this very difference was held to."""
    worst = max((each for each in comparison.found if each.kind == kind), key=lambda each: each.size, default=None)
    if worst is None:
        return f"{kind} 0"
    allowed = judging.allowed_for(worst, comparison.tolerances, comparison.noise)
    if worst.size > allowed:  # `judging.excesses` excuses what leads to the same gradients
        return f"{kind} {worst.size:.1e} (not held to a tolerance, since the gradients agree)"
    return f"{kind} {worst.size:.1e} (tolerance {allowed:.1e})"


def _located(fault: Fault, old: GateRun, new: GateRun) -> Difference:
    deviation = fault.deviation
    if not deviation:
        return Difference(what=fault.words)
    is_after = (not deviation.in_training and deviation.kind not in ("length", "rates")) or deviation.update >= len(
        old.updates
    )
    index = min(deviation.update - is_after, len(old.updates) - 1)
    place = old.updates[index].place if index >= 0 else []
    around = [done for done, length in place[:-1] if length not in (1, 2)] or [done for done, _ in place[:-1]]
    lines = (
        new.updates[deviation.update].changed_lines if deviation.update < len(new.updates) else new.last_changed_lines
    )
    return Difference(
        what=deviation.words,
        epoch=around[-1] if around else None,
        step=place[-1][0] if place else None,
        is_after_step=is_after,
        tensor=deviation.tensor,
        saved_file=deviation.file,
        changed_lines=[Site(file=file, line=line) for file, line in deviation.changed_lines or lines],
    )


def _losses(run: GateRun) -> list[float | None]:
    """Inference has none, and the size of its outputs stands in."""
    found = [update.loss for update in run.updates] or [call.outputs[0].norm for call in run.last_calls]
    return found[:: 1 + len(found) // MOST_LOSSES]


def _some(sites: list[Site]) -> str:
    return ", ".join(map(str, sites[:MOST_NAMED])) + f" and {len(sites) - MOST_NAMED} more" * (len(sites) > MOST_NAMED)


def _last_line(traceback: str) -> str:
    return traceback.strip().splitlines()[-1][:300]
