from collections.abc import Callable, Iterator
from functools import partial

import libcst as cst

from advisor.analysis import frameworks
from advisor.analysis.line_costs import epoch_share_between_steps, matters, step_share
from advisor.analysis.recorded_calls import called_name
from advisor.analysis.variables import only_part
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, Problem, rule
from advisor.patching import Expression, Rewrite, Source, argument, edits

SWITCHES = ("set_detect_anomaly", "set_anomaly_enabled")
PROFILERS = ("torch.profiler.profile", "torch.autograd.profiler.profile", "torch.autograd.profiler.emit_nvtx")
BLOCKING = "CUDA_LAUNCH_BLOCKING"
SMALLEST_DISTRIBUTION_SHARE = 0.06
"""Validation is about a third of the time on a line that builds or scores a distribution."""

Found = tuple[Source, cst.Call]


@rule("debug-left-on", "A debugging aid is still on")
def debug_left_on(evidence: Evidence) -> Iterator[Problem]:
    """Debugging aids work on every operator. Anomaly detection saves a Python traceback for each one and checks each
    gradient for NaN. `CUDA_LAUNCH_BLOCKING=1` waits for each kernel. Distributions check their arguments whenever one
    is built, and a profiler without a schedule records the whole job.

    **Fix.** Turn it off where it was turned on. Class: `exact`. The report says which check is lost. A profiler gets
    advice only, because the script may use what it recorded.

    **Assumes** that the script does not rely on the errors that the aid raises. A flag that any other line reads keeps
    its value.

    **Refused** where the aid was asked for on the command line or in the shell.
    """
    for problem in (_anomaly(evidence), _launch_blocking(evidence), _validation(evidence), _profiler(evidence)):
        if problem:
            yield problem


def _calls_that_ran(evidence: Evidence, wanted: Callable[[Source, cst.Call], object]) -> list[Found]:
    calls = ((source, call) for source in evidence.project.sources() for call in source.find(cst.Call))
    return [(s, call) for s, call in calls if wanted(s, call) and evidence.ran(s.file, s.lines(call))]


def _anomaly(evidence: Evidence) -> Problem | None:
    def turns_it_on(source: Source, call: cst.Call) -> bool:
        name, is_torch = called_name(source, call), (source.qualified(call.func) or "").startswith("torch.")
        if is_torch and name == "detect_anomaly":
            return isinstance(source.parent(call), cst.WithItem)
        mode = argument(call, "mode", 0) if is_torch and name in SWITCHES else argument(call, "detect_anomaly")
        code = source.code(mode.value) if mode else "False"
        in_block = isinstance(source.parent(call), cst.WithItem)
        return code != "False" and (evidence.settings.anomaly or (in_block and code == "True"))

    found = _calls_that_ran(evidence, turns_it_on)
    if not evidence.survey.backwards or not (found or evidence.settings.anomaly):
        return None
    return Problem(
        site=found[0][0].site(found[0][1]) if found else evidence.step_site,
        title="Anomaly detection is on",
        evidence=["Every operator saves a traceback, and every gradient is checked for NaN."],
        cost=Cost(),
        fix=partial(_end_anomaly_mode, evidence, found),
        expected_gain=0.4,
    )


def _end_anomaly_mode(evidence: Evidence, found: list[Found]) -> Fix:
    trainer = frameworks.named(evidence, "lightning")
    if found:
        change = Rewrite(list(dict.fromkeys(edit for s, call in found for edit in _switch_off(evidence, s, call))))
    elif trainer and trainer.given.get("detect_anomaly"):
        change = frameworks.set_option(evidence, trainer, "detect_anomaly", False)
    else:
        raise Declined("it is turned on outside the script's own files")
    if change.options:
        raise Declined(f"it was asked for on the command line: leave out `{next(iter(change.options))}`")
    return Fix(
        title="Turn anomaly detection off",
        effect="exact",
        edits=change.edits,
        took_effect=lambda run: not (run.settings and run.settings.anomaly),
        caveat="A NaN in the backward pass no longer raises an error that names the operator.",
    )


def _switch_off(evidence: Evidence, source: Source, call: cst.Call) -> list[Edit]:
    if called_name(source, call) == "detect_anomaly":
        # The block stays, so that other fixes can still edit the lines in it.
        name, imports = edits.reference(source, "torch.autograd.set_detect_anomaly")
        return [*imports, *edits.replace(source, call, f"{name}(False)")]
    mode = (argument(call, "detect_anomaly") or call.args[0]).value
    statement = source.statement(call)
    guard = source.parent(source.parent(statement) or statement)
    flag = guard.test if isinstance(guard, cst.If) and source.code(mode) == "True" else mode
    if source.code(flag) != "True":
        name = source.code(flag).rpartition(".")[2]
        if asked := next(
            (each for each in evidence.survey.options if each.name == name and each.given is not None), None
        ):
            raise Declined(f"it was asked for on the command line: leave out `{(asked.flags or [name])[0]}`")
        origin = evidence.origins.origin(Expression(source, flag), True)
        program = evidence.program
        reads = [each for s in program.sources for each in s.mentions(source.code(flag)) if not s.is_written(each)]
        reads += [cst.ensure_type(use.node, cst.BaseExpression) for use in program.uses(name) if use.node not in reads]
        if origin and origin.span and len(reads) == 1:  # a flag that does more must keep its value
            return origin.set_to(False).edits
    if isinstance(only_part(statement), cst.Expr) and called_name(source, call) in SWITCHES:
        return edits.remove_statements(source, [statement])
    return edits.replace(source, mode, "False")


def _launch_blocking(evidence: Evidence) -> Problem | None:
    if not evidence.settings.launch_blocking or not (evidence.settings.gpu or evidence.survey.preview):
        return None
    strings = ((source, each) for source in evidence.project.sources() for each in source.find(cst.SimpleString))
    found = [(s, each) for s, each in strings if each.raw_value == BLOCKING and evidence.ran(s.file, s.lines(each))]
    setting = [(source, each) for source, each in found if _sets_variable(source, each)]

    def fix() -> Fix:
        if not setting:
            raise Declined(f"no statement of the script sets only `{BLOCKING}`: unset it where it is set")
        return Fix(
            title=f"Stop setting `{BLOCKING}`",
            effect="exact",
            edits=[edit for s, each in setting for edit in edits.remove_statements(s, [s.statement(each)])],
            took_effect=lambda run: not (run.settings and run.settings.launch_blocking),
            caveat="A CUDA error may now be raised some lines after the one that caused it.",
        )

    return Problem(
        site=found[0][0].site(found[0][1]) if found else None,
        title=f"`{BLOCKING}=1` makes the host wait for every kernel",
        evidence=["The variable was set while the script trained."],
        cost=Cost(),
        fix=fix,
        expected_gain=0.3,
    )


def _sets_variable(source: Source, name: cst.SimpleString) -> bool:
    part = only_part(source.statement(name))
    if isinstance(part, cst.Assign) and len(part.targets) == 1:
        target = part.targets[0].target
        return isinstance(target, cst.Subscript) and source.qualified(target.value) == "os.environ"
    call = part.value if isinstance(part, cst.Expr) else None
    return isinstance(call, cst.Call) and source.qualified(call.func) in ("os.environ.setdefault", "os.putenv")


def _validation(evidence: Evidence) -> Problem | None:
    def validates(source: Source, call: cst.Call) -> bool:
        module, _, name = (source.qualified(call.func) or "").rpartition(".")
        is_distribution = module.startswith("torch.distributions") and name[:1].isupper() and "Transform" not in name
        return is_distribution and not argument(call, "validate_args") and not any(arg.star for arg in call.args)

    built = _calls_that_ran(evidence, validates) if evidence.settings.validates_distributions else []
    if not built:
        return None
    scored = _calls_that_ran(evidence, lambda source, call: called_name(source, call) == "log_prob")
    lines = [(source.file, line) for source, call in (*built, *scored) for line in source.lines(call)]
    share, in_rollouts = step_share(evidence, lines), epoch_share_between_steps(evidence, lines)
    in_steps = matters(evidence, share, SMALLEST_DISTRIBUTION_SHARE)
    if not in_steps and in_rollouts < SMALLEST_DISTRIBUTION_SHARE:
        return None
    spent = f"{share:.0%} of a step" if in_steps else f"{in_rollouts:.0%} of an epoch, between its steps"
    return Problem(
        site=built[0][0].site(built[0][1]),
        title=f"Distributions check their arguments {'in every step' if in_steps else 'each time they are built'}",
        evidence=[f"The lines that build and score them take {spent}."],
        cost=evidence.cost(share, is_bound=True) if in_steps else Cost(),
        fix=lambda: Fix(
            title="Pass `validate_args=False` to the distributions",
            effect="exact",
            edits=[
                edit for source, call in built for edit in edits.set_keyword(source, call, "validate_args", "False")
            ],
            caveat="A NaN or a value outside the distribution's support no longer raises an error.",
        ),
        expected_gain=max(share, in_rollouts) / 3,
    )


def _profiler(evidence: Evidence) -> Problem | None:
    survey = evidence.survey
    found = _calls_that_ran(
        evidence, lambda s, call: s.qualified(call.func) in PROFILERS and not argument(call, "schedule")
    )
    if not found or not 0 < survey.timed_steps == survey.own_profiler_steps:
        return None
    source, call = found[0]
    if any(source.loops_around(stop) for stop in source.calls_to(".stop", ".__exit__")):
        return None  # it is stopped by hand after some steps
    return Problem(
        site=source.site(call),
        title="A profiler records every step",
        evidence=["It has no schedule, and was recording in each step that was timed."],
        cost=Cost(),
        advice="Give it `schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)` and call `step()`.",
    )
