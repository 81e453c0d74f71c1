"""A model that only passes gradients on to its input, as a critic does in a generator's step."""

import re

import libcst as cst

from advisor.engine import Declined, Evidence, Fix
from advisor.model.base import Edit
from advisor.model.recording import Forward, Observed
from advisor.patching import edits
from advisor_rules._gradient_flow import backward_calls

FREEZES_OR_READS = re.compile(
    r"\.requires_grad_\((?!True\)|\))|\.requires_grad\s*=(?!=)|(?<!autograd)\.grad\b|clip_grad"
)


def passing_calls(run: Observed) -> list[Forward]:
    trained = {call.model for call in run.forwards if call.applied}
    thrown_away = (call for call in run.forwards if call.discarded and not call.applied and call.weights_need_grad)
    return [call for call in thrown_away if call.in_step and call.input_needs_grad and call.model in trained]


def freeze_meanwhile(evidence: Evidence, calls: list[Forward]) -> Fix:
    if unseen := backward_calls(evidence, ran=False):
        raise Declined(f"{unseen[0]} did not run, and may need the gradients")
    for source in evidence.project.sources():
        if found := FREEZES_OR_READS.search(source.text):
            raise Declined(f"{source.file} has `{found[0]}`, so it may freeze weights or use these gradients itself")
        for step in source.calls_to(".step"):
            if not step.args and not evidence.ran(source.file, source.lines(step)):
                raise Declined(f"{source.site(step)} did not run, and may apply these gradients")
    return Fix(
        title="Freeze its weights for that call",
        effect="exact",
        edits=[edit for call in calls for edit in _around(evidence, call)],
        took_effect=lambda run: len(passing_calls(run)) < len(calls),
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
