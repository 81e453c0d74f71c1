from collections.abc import Iterator
from functools import partial
from statistics import fmean

import libcst as cst

from advisor.analysis.gradient_flow import backward_calls
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, Problem, rule
from advisor.model.recording import Variable
from advisor.patching import Source, Statement, argument, edits
from advisor_rules.autograd._carried import feeds_a_model, growing, loop_of, stopped_growing


@rule("rnn-history", "A carried state keeps the graph of every earlier step")
def rnn_history(evidence: Evidence) -> Iterator[Problem]:
    """A hidden state that goes from one batch into the next brings its whole history along. Each backward pass then
    walks through all earlier steps, so time and memory grow as the epoch goes on. With an ordinary optimizer the
    script crashes instead, at its second backward pass.

    **Fix.** Detach the state at the end of the step, and drop `retain_graph`. Class: `training`, because gradients
    no longer reach earlier batches, so it is applied only with `--with rnn-history`. It is `exact` where no gradient
    went through the state.

    **Assumes** that every backward pass was seen. With one that did not run, `retain_graph` stays and the class is
    `training`.

    **Left alone:** state that is carried and differentiated within one step, and state that is already detached.
    """
    carried = [variable for variable in growing(evidence) if _is_carried(evidence, variable)]
    if not carried:
        return
    first, names = carried[0], " and ".join(f"`{variable.name}`" for variable in carried)
    source, loop = loop_of(evidence, first)
    writes = _writes(source, loop, first)
    if evidence.survey.error:
        lines = [
            f"The backward pass at {first.carried_into[0]} goes through {names} into the step before, and crashes."
        ]
    else:
        lines = [f"Its graph grew from {first.nodes[0]} to {max(first.nodes)} nodes in the steps that were watched."]
        lines += [f"The backward pass at {first.carried_into[0]} walks all of it." for _ in first.carried_into[:1]]
    share = _share_of_history(evidence) if first.carried_into and not evidence.survey.error else None
    yield Problem(
        site=source.site(writes[-1]) if writes else first.loop,
        title=f"{names} carries its history from step to step",
        evidence=lines,
        cost=Cost(share=share, ms_per_step=share and share * evidence.step_ms, bytes=first.saved_bytes or None),
        fix=partial(_fix, evidence, carried),
        expected_gain=max(share or 0, 0.3),
    )


def _is_carried(evidence: Evidence, variable: Variable) -> bool:
    if not variable.carried_into:
        return not variable.backpropagated and feeds_a_model(evidence, variable)
    source, loop = loop_of(evidence, variable)
    if "." in variable.name:
        return True
    # An output shares its graph node with the state, but is overwritten before anything reads it.
    mentions = sorted(source.mentions(variable.name, loop), key=source.span)
    first = [each for each in mentions if source.statement(each) is source.statement(mentions[0])]
    read_first = any(not source.is_written(each) or isinstance(source.parent(each), cst.AugAssign) for each in first)
    conditional = bool(first) and any(
        isinstance(a, cst.If) and a in source.find(cst.If, loop) for a in source.ancestors(first[0])
    )
    is_global = any(source.has_name(variable.name, within=each) for each in source.find(cst.Global))
    return (read_first or conditional) if mentions else is_global


def _share_of_history(evidence: Evidence) -> float:
    """How much of a step goes beyond what the quickest, earliest steps take."""
    steps = sorted(evidence.plan.steady, key=lambda step: step.index)
    return max(0.0, 1 - fmean(step.seconds for step in steps[: max(1, len(steps) // 8)]) / evidence.plan.step_seconds)


def _writes(source: Source, loop: Statement, variable: Variable) -> list[Statement]:
    written = (mention for mention in source.mentions(variable.name, loop) if source.is_written(mention))
    return sorted((source.statement(mention) for mention in written), key=source.span)


def _fix(evidence: Evidence, carried: list[Variable]) -> Fix:
    changes: list[Edit] = []
    for variable in carried:
        source, loop = loop_of(evidence, variable)
        inside = [s for s in variable.carried_into if s.file == source.file and s.line in source.lines(loop)]
        places = [*_writes(source, loop, variable), *(source.statement_at(site.line) for site in inside)]
        if not places or not isinstance(loop, cst.For | cst.While) or loop in places:
            raise Declined(f"the loop at {variable.loop} has no line on which `{variable.name}` could be detached")
        last = max(places, key=source.span)
        while (inner := source.loops_around(last)[0]) is not loop:
            last = inner
        changes += edits.insert_after(source, last, f"{variable.name} = {_detached(variable.name, variable.form)}")
    unseen = not evidence.survey.error and backward_calls(evidence, ran=False)
    return Fix(
        title="Detach the state after each step",
        effect="training" if unseen or any(variable.carried_into for variable in carried) else "exact",
        edits=changes if unseen else [*changes, *_drop_retain_graph(evidence, carried)],
        took_effect=partial(stopped_growing, carried),
        frees_memory=True,
    )


def _detached(code: str, form: str, depth: int = 0) -> str:
    container, _, inner = form.partition(" of ")
    if container == "tensor":
        return f"{code}.detach()"
    if container not in ("list", "tuple", "dict"):
        raise Declined(f"`{code}` holds more than tensors")
    item = "part" if depth else "state" if code != "state" else "each"
    value = _detached(item, inner, depth + 1)
    if container == "dict":
        return f"{{key: {value} for key, {item} in {code}.items()}}"
    return f"[{value} for {item} in {code}]" if container == "list" else f"tuple({value} for {item} in {code})"


def _drop_retain_graph(evidence: Evidence, carried: list[Variable]) -> list[Edit]:
    """Unless a later backward pass of the same step still needs the graph."""
    changes: list[Edit] = []
    backwards = evidence.survey.backwards
    for index, backward in enumerate(backwards):
        needed = any(later.shares_graph for later in backwards[index + 1 :]) or backward.shares_graph
        last_of_several = backward is backwards[-1] and backward.calls <= backwards[0].calls and len(backwards) > 1
        if backward.retain_graph and (last_of_several or not needed) and any(v.carried_into for v in carried):
            source = evidence.source(backward.stack[0])
            call = source.call_at(backward.stack[0])
            if given := argument(call, "retain_graph"):
                changes += edits.remove_argument(source, call, given)
    return changes
