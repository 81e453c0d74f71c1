"""Decides whether a patched script still trains as the one before it did."""

from advisor.engine.rule import Fix
from advisor.launch.launcher import Launcher
from advisor.launch.run import RunFailed
from advisor.model.base import Effect
from advisor.model.job import Job
from advisor.model.recording import GateRun
from advisor.model.report import GateCheck, GateResult
from advisor.model.scouting import Plan
from advisor.patching.project import is_python
from advisor.trials import invariants
from advisor.trials.deviations import are_identical, losses
from advisor.trials.equivalence import Equivalence
from advisor.trials.gate_runs import GateRuns


class Gate:
    def __init__(self, launcher: Launcher, plan: Plan, at_once: int = 1) -> None:
        self.runs = GateRuns(launcher, plan, at_once)
        self._equivalence = Equivalence(self.runs)

    def run(self, job: Job) -> GateRun:
        return self.runs.of(job)

    def check(self, before: Job, after: Job, fix: Fix, new_lines: dict[str, set[int]]) -> GateResult:
        self._equivalence.prepare(before, after, fix.effect)
        old = self.run(before)
        try:
            new = self.run(after)
        except RunFailed as error:
            failure = GateCheck(name="Runs", passed=False, detail=str(error).splitlines()[0])
            return GateResult(passed=False, effect=fix.effect, checks=[failure])
        effect, checks = fix.effect, [invariants.runs_through(old, new, same_steps=not fix.changes_batches)]
        if checks[0].passed:
            equivalence = []
            if not old.error:
                effect, same_result = self._equivalence.judge(before, after, effect)
                equivalence.append(same_result)
            old, new = self.run(before), self.run(after)  # seeds may be overridden by now
            checks += [_took_effect(fix, new, new_lines), *equivalence, *_invariants(old, new, fix, effect)]
        return GateResult(
            passed=all(check.passed for check in checks),
            effect=effect,
            checks=checks,
            losses_before=losses(old),
            losses_after=losses(new),
        )


def _invariants(old: GateRun, new: GateRun, fix: Fix, effect: Effect) -> list[GateCheck]:
    comparable = effect != "training" and not old.error
    checks = [
        invariants.keeps_checkpoints(old, new),
        invariants.keeps_sampling(old, new) if comparable else None,
        invariants.reaches_the_same_weights(old, new) if effect == "random-stream" else None,
        invariants.still_learns(old, new, same_course=comparable and effect != "random-stream"),
        invariants.prints_the_same(old, new, 1e-4 if are_identical(old, new) else 2e-2) if fix.touches_output else None,
    ]
    return [check for check in checks if check]


def _took_effect(fix: Fix, run: GateRun, new_lines: dict[str, set[int]]) -> GateCheck:
    if fix.took_effect:
        passed = fix.took_effect(run)
        detail = "The patched run shows the change." if passed else "The patched run does not show the change."
    else:
        python = {file: lines for file, lines in new_lines.items() if lines and is_python(file)}
        ran = any(not lines.isdisjoint(run.executed.get(file, ())) for file, lines in python.items())
        passed = ran or (not python and bool(new_lines or fix.options))
        detail = "The patched code ran." if passed else "None of the patched lines ran."
    return GateCheck(name="Took effect", passed=passed, detail=detail)
