"""A model that only passes gradients on to its input, as a critic does in a generator's step."""

import libcst as cst

from advisor.analysis import Assumption, GradientsUnread, NotSwitched, Place, during, is_conditional
from advisor.analysis.gradient_flow import backward_calls, backward_places
from advisor.analysis.models import things_of
from advisor.engine import Declined, Edit, Evidence, Fix
from advisor.model.recording import Forward, Observed
from advisor.patching import edits


def passing_calls(run: Observed) -> list[Forward]:
    trained = {call.model for call in run.forwards if call.applied}
    thrown_away = (call for call in run.forwards if call.discarded and not call.applied and call.weights_need_grad)
    return [call for call in thrown_away if call.in_step and call.input_needs_grad and call.model in trained]


def freeze_meanwhile(evidence: Evidence, calls: list[Forward]) -> Fix:
    if unseen := backward_calls(evidence, ran=False):
        raise Declined(f"{unseen[0]} did not run, and may need the gradients")
    for step in evidence.program.calls(".step"):
        is_of_a_scheduler = all(each.name.startswith("torch.optim.lr_scheduler.") for each in step.owners)
        if not is_of_a_scheduler and not evidence.program.ran(step):
            raise Declined(f"{step.site} did not run, and may apply these gradients")
    assumes: list[Assumption] = []
    for model in (evidence.survey.models[call.model] for call in calls):
        weights = things_of(evidence, model)
        assumes += [NotSwitched(model.name, weights), GradientsUnread(model.name, weights)]
    for reset in evidence.program.calls(".zero_grad"):
        if is_conditional(reset) and not _with_its_backward(evidence, reset):
            raise Declined(f"{reset.site} may be skipped, and these gradients then be applied")
    return Fix(
        title="Freeze its weights for that call",
        effect="exact",
        edits=[edit for call in calls for edit in _around(evidence, call)],
        took_effect=lambda run: len(passing_calls(run)) < len(calls),
        assumes=assumes,
    )


def _with_its_backward(evidence: Evidence, reset: Place) -> bool:
    """Whether its branch holds a whole update, as a generator's on every fifth step does."""
    branch = reset.source.enclosing(reset.node, cst.If)
    return branch is not None and any(
        at in during(evidence.program, [Place(reset.source, branch)]) for at in backward_places(evidence)
    )


def _around(evidence: Evidence, call: Forward) -> list[Edit]:
    model, site = evidence.survey.models[call.model], call.stack[0]
    if model.ddp or model.compiled or model.trainable_parameters != model.parameters:
        raise Declined(f"`{model.name}` is wrapped, compiled or partly frozen, so it cannot be switched as a whole")
    source = evidence.source(site)
    statement, called = source.statement_at(site.line), source.call_at(site).func
    same_place = (
        other
        for other in evidence.survey.forwards
        if other is not call and (other.model == call.model or site in other.stack)
        for each in other.stack
        if each.file == site.file and each.line in source.lines(statement)
    )
    is_named = any(binding.name == source.code(called) for binding in model.names)
    is_plain = isinstance(statement, cst.SimpleStatementLine) and all(isinstance(p, cst.Assign) for p in statement.body)
    if any(same_place) or not is_named or not is_plain:
        raise Declined(f"the statement at {site} is not a plain assignment that serves this one call")
    switch = f"{source.code(called)}.requires_grad_"
    before = f"{switch}(False)  # only its input needs gradients here"
    return edits.insert_before(source, statement, before) + edits.insert_after(source, statement, f"{switch}(True)")
