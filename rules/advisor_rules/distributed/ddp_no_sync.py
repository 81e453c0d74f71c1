from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import Place, during, frameworks, is_main_guard, is_optimizer
from advisor.analysis.variables import changed_in, contains, names_in, number, only_part
from advisor.engine import Declined, Evidence, Fix, Problem, Site, rule
from advisor.model.recording import Model
from advisor.patching import NEWLINE, Source, Statement, edits, receiver
from advisor_rules.distributed._ddp import wrapped_models, wrappings

Loop = cst.For | cst.While
SKIPS_EXCHANGES = ("no_sync", "require_backward_grad_sync", "no_backward_sync", "toggled_optimizer", "toggle_model")


@rule("ddp-no-sync", "Gradients are exchanged on micro-batches that do not step")
def ddp_no_sync(evidence: Evidence) -> Iterator[Problem]:
    """DistributedDataParallel averages all gradients across processes in every backward pass. With gradient
    accumulation only the last pass before an update needs that, and the other exchanges are wasted.

    **Fix.** `no_sync()` around the forward and backward passes of the other micro-batches. Class: `rounding`.

    **Assumes** that gradients are read, clipped and applied only under the condition that the patch repeats. Helpers
    that the loop calls count, whether they ran or not.

    **Refused** where it cannot be told before the forward pass whether an update follows, where gradients are read or
    clipped between updates, and where the optimizer also steps somewhere else.
    """
    models, survey = wrapped_models(evidence), evidence.survey
    if any(s.has_name(*SKIPS_EXCHANGES) or s.calls_to(".accumulate") for s in evidence.project.sources()):
        return
    by_hand = any(source.calls_to(".manual_backward") for source in evidence.project.sources())
    if frameworks.named(evidence, *frameworks.LOOP_OWNERS) and not by_hand:
        return  # the trainer skips them itself
    backwards = max((backward.calls for backward in survey.backwards), default=0)
    updates = max((optimizer.steps for optimizer in survey.optimizers), default=0)
    if not updates or backwards < 1.5 * updates:
        return
    stack = max(survey.backwards, key=lambda backward: backward.calls).stack
    share = evidence.phase_share("backward") * (1 - updates / backwards)
    yield Problem(
        site=stack[0] if stack else evidence.step_site,
        title="Every micro-batch exchanges its gradients",
        evidence=[
            f"{backwards} backward passes led to {updates} updates, in {evidence.settings.world_size} processes."
        ],
        cost=evidence.cost(share, is_bound=True),
        fix=partial(_skip_exchanges, evidence, models),
        expected_gain=0.7 * share,
    )


def _skip_exchanges(evidence: Evidence, models: list[Model]) -> Fix:
    survey = evidence.survey
    if frameworks.named(evidence, "lightning"):
        raise Declined("Lightning owns the wrapper: use `accumulate_grad_batches`, or the optimizer's `toggle_model`")
    forwards = [each for each in survey.forwards if each.used and survey.models[each.model] in models]
    if len(models) > 1 or len(survey.backwards) > 1 or not forwards:
        raise Declined("there are several wrapped models or backward passes, and each may need its own exchange")
    source, loop, backward = _accumulating_loop(evidence, survey.backwards[0].stack)
    calls = [_inside(source, loop, each.stack) for each in forwards]
    first, last = _span(source, [*calls, backward])
    steps = _optimizer_steps(evidence)
    updates, gate = _last_micro_batch(source, loop, first, last, steps)
    _check_gradients_unread(evidence, source, loop, gate)

    names = [b.name for b in models[0].names if b.site.file == source.file and b.site.line in source.lines(loop)]
    if not names:
        raise Declined(f"the wrapped model has no name in the loop at {source.site(loop)}")
    skip = f"{names[0]}.no_sync()"
    if evidence.framework:
        skip = _through_framework(source, backward, evidence.framework.name, names[0])
    elif any(_is_conditional(each, call) for each, call in wrappings(evidence)):
        updates = f"{updates} or not hasattr({names[0]}, {source.quoted('no_sync')})"
    nothing, imports = edits.reference(source, "contextlib.nullcontext")
    return Fix(
        title="Exchange gradients only before an update",
        effect="rounding",
        edits=[
            *imports,
            *edits.wrap_in_with(source, first, last, f"{nothing}() if {updates} else {skip}"),
        ],
    )


def _through_framework(source: Source, backward: Statement, framework: str, model: str) -> str:
    """Its own form also works in one process, where the model is not wrapped."""
    calls = [call for call in source.calls_to(".backward", within=backward) if call.args]
    if not calls:
        raise Declined("the backward pass does not go through the framework that wrapped the model")
    return f"{source.code(receiver(calls[0]))}.{'no_backward_sync' if framework == 'fabric' else 'no_sync'}({model})"


def _accumulating_loop(evidence: Evidence, stack: list[Site]) -> tuple[Source, Loop, Statement]:
    for site in stack:
        source = evidence.source(site)
        statement = source.statement_at(site.line)
        if loops := source.loops_around(statement):
            return source, loops[0], statement
    raise Declined("the loop over micro-batches is not in the script's own code")


def _inside(source: Source, loop: Loop, stack: list[Site]) -> Statement:
    site = next((each for each in stack if each.file == source.file and each.line in source.lines(loop)), None)
    if not site:
        raise Declined(f"the model is also called outside the loop at {source.site(loop)}")
    return source.statement_at(site.line)


def _span(source: Source, statements: list[Statement]) -> tuple[Statement, Statement]:
    """The shortest run of statements in one block that holds them all."""
    blocks = (each for each in source.ancestors(statements[0]) if isinstance(each, cst.IndentedBlock))
    block = next(each for each in blocks if all(contains(source, each, statement) for statement in statements))
    holders = [source.statement(each) for each in block.body if any(contains(source, each, s) for s in statements)]
    return holders[0], holders[-1]


def _optimizer_steps(evidence: Evidence) -> list[cst.Call]:
    """`optimizer.step()` and `scaler.step(optimizer)`, also where they did not run, and not a scheduler's."""
    sources = evidence.project.sources()
    names = {source.code(receiver(call)) for source in sources for call in source.calls_to(".zero_grad")}
    for site in (site for optimizer in evidence.survey.optimizers for site in optimizer.stack):
        source = evidence.source(site)
        if isinstance(part := only_part(source.statement_at(site.line)), cst.Assign):
            names.add(source.code(part.targets[0].target))
    named = [
        call
        for source in sources
        for call in source.calls_to(".step")
        if names & {source.code(each) for each in (receiver(call), *(arg.value for arg in call.args))}
    ]
    steps = (at for at in evidence.program.calls(".step") if any(is_optimizer(each.name) for each in at.owners))
    return list(dict.fromkeys([*named, *(at.node for at in steps if isinstance(at.node, cst.Call))]))


def _last_micro_batch(
    source: Source, loop: Loop, first: Statement, last: Statement, steps: list[cst.Call]
) -> tuple[str, list[Statement]]:
    """A condition, good before the forward pass, for an update to follow, and the statements of that update."""
    if steps and not any(contains(source, loop, step) for step in steps):
        return _last_iteration(source, loop), []
    later = [source.statement(each) for each in loop.body.body if source.span(each)[0] >= source.span(last)[1]]
    for index, branch in enumerate(later):
        if not isinstance(branch, cst.If):
            continue
        skips = not branch.orelse and isinstance(only_part(branch.body.body[-1]), cst.Continue)
        update: list[Statement] = later[index + 1 :] if skips else [branch]
        holders: list[cst.CSTNode] = [*update] if skips else [branch.body]
        if steps and all(any(contains(source, each, step) for each in holders) for step in steps):
            before = [
                each
                for each in source.find(cst.SimpleStatementLine, loop)
                if source.span(first)[0] <= source.span(each)[0] < source.span(branch)[0]
            ]
            test = _foreseen(source, branch.test, before)
            return f"not ({test})" if skips else test, update
    raise Declined(f"no single condition in the loop at {source.site(loop)} decides every update")


def _last_iteration(source: Source, loop: Loop) -> str:
    header = loop.iter if isinstance(loop, cst.For) else None
    if isinstance(loop, cst.For) and isinstance(header, cst.Call) and len(header.args) == 1:
        given, function = header.args[0].value, source.code(header.func)
        leaves_early = [*source.find(cst.Break, loop), *source.find(cst.Continue, loop)]
        is_steady = not source.find(cst.Call, given) and not names_in(source, given) & changed_in(source, [loop])
        is_plain = is_steady and not leaves_early
        if is_plain and function == "range":
            count = number(source, given)
            return f"{source.code(loop.target)} == {count - 1 if count else f'{edits.operand(source, given)} - 1'}"
        if is_plain and function == "enumerate" and isinstance(loop.target, cst.Tuple):
            return f"{source.code(loop.target.elements[0].value)} == len({source.code(given)}) - 1"
    raise Declined(f"the last micro-batch of the loop at {source.site(loop)} cannot be told in advance")


def _foreseen(source: Source, test: cst.BaseExpression, before: list[cst.SimpleStatementLine]) -> str:
    """The test as it will come out, given the statements that run before it does."""
    code, counters = source.text[slice(*source.span(test))], []
    unknown = Declined(f"the condition at {source.site(test)} is not known before the forward pass")
    if any(source.code(call.func) != "len" for call in source.find(cst.Call, test)) or source.find(cst.NamedExpr, test):
        raise unknown
    for name in names_in(source, test) & changed_in(source, before):
        writes = [each for each in before if name in changed_in(source, [each])]
        is_unconditional = source.parent(writes[0]) is source.parent(source.statement(test))
        if len(writes) > 1 or not is_unconditional or not _counts_up(source, only_part(writes[0])):
            raise unknown
        counters += source.mentions(name, test)
    for counter in sorted(counters, key=source.span, reverse=True):
        start, end = (offset - source.span(test)[0] for offset in source.span(counter))
        code = f"{code[:start]}({code[start:end]} + 1){code[end:]}"
    code = NEWLINE.sub("\n", code)
    return f"({code})" if "\n" in code or isinstance(test, cst.IfExp) else code


def _counts_up(source: Source, part: cst.CSTNode | None) -> bool:
    return (
        isinstance(part, cst.AugAssign) and isinstance(part.operator, cst.AddAssign) and number(source, part.value) == 1
    )


def _check_gradients_unread(evidence: Evidence, source: Source, loop: Loop, update: list[Statement]) -> None:
    program = evidence.program
    parts = [*source.find(cst.BaseSmallStatement, loop), *(branch.test for branch in source.find(cst.If, loop))]
    others = (part for part in parts if not any(contains(source, each, part) for each in update))
    between = during(program, [Place(source, part) for part in others])
    for at in program.mentions(".grad", ".clip_grad_norm_", ".clip_grad_norm", ".clip_grad_value_", ".unscale_"):
        if at in between:
            raise Declined(f"gradients are used between updates, at {at.site}")


def _is_conditional(source: Source, wrapping: cst.Call) -> bool:
    """Whether the script may also run without the wrapper."""
    branches = (each for each in source.ancestors(wrapping) if isinstance(each, cst.If | cst.IfExp))
    return not all(is_main_guard(source, branch) for branch in branches)
