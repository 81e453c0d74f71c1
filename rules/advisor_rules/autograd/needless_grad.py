from collections.abc import Container, Iterator
from functools import partial
from itertools import takewhile

import libcst as cst

from advisor.analysis import Assumption, GradientsUnread, InNoOptimizer, NotSwitched, Place, after, during
from advisor.analysis.gradient_flow import (
    BACKWARD_CALLS,
    backward_calls,
    backward_places,
    calls_of,
    flow_from,
    forward_code,
)
from advisor.analysis.models import home_of, set_up, things_of
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, NotMeasured, Problem, Site, rule
from advisor.model.recording import Forward, Model, Observed
from advisor.patching import Source, Statement, edits, is_constant
from advisor_rules.autograd._passed_through import freeze_meanwhile, passing_calls

WORTH_FREEING_BYTES = 1 << 20


@rule("needless-grad", "Graphs are built that nothing differentiates")
def needless_grad(evidence: Evidence) -> Iterator[Problem]:
    """With gradients on, a forward pass keeps every activation for a backward pass. In validation and inference
    none follows. A generator's gradients from a critic's step are thrown away, and so are the critic's from the
    generator's step.

    **Fix.** `torch.no_grad()` on the function or around the call, and `requires_grad_(False)` for parts of a model
    that no optimizer updates, or for one call that only passes gradients on. Class: `exact`, or `rounding` where torch
    then picks another kernel.

    **Assumes** for `no_grad` that the result reaches no backward pass, also by way of an attribute, a global or a
    helper. For freezing, that no line gives these weights to an optimizer, reads their gradients, or freezes or thaws
    them itself.

    **Refused** when any path through the code could lead from the result to a backward pass, whether it ran or not.
    """
    if evidence.plan.kind != "inference" and not evidence.survey.backwards:
        raise NotMeasured("the shortened run did not reach a backward pass")
    shared = forward_code(evidence)
    wasted = [(call, site) for call in evidence.survey.forwards if (site := _waste_site(evidence, call, shared))]
    if wasted:
        worst, site = max(wasted, key=lambda each: each[0].saved_bytes * each[0].graphs)
        name = _model_name(evidence, [call for call, where in wasted if str(where) == str(site)])
        fate = "thrown away" if worst.used else "never computed"
        yield Problem(
            site=site,
            title=f"`{name}` builds a graph whose gradients are {fate}",
            evidence=_what_is_kept(evidence, wasted),
            cost=Cost(bytes=worst.saved_bytes),
            fix=partial(_no_grad, evidence, wasted),
            expected_gain=0.2 if worst.graphs > 2 else 0.01,
        )
    if passing := [call for call in passing_calls(evidence.survey) if call.stack]:
        yield Problem(
            site=passing[0].stack[0],
            title=f"`{_model_name(evidence, passing[:1])}` computes weight gradients that are thrown away",
            evidence=[f"At {call.stack[0]} they are zeroed before any optimizer applies them." for call in passing],
            cost=evidence.cost(evidence.phase_share("backward"), is_bound=True),
            fix=partial(freeze_meanwhile, evidence, passing),
            expected_gain=0.15 * evidence.phase_share("backward"),
        )
    if evidence.survey.optimizers and (idle := [model for model in evidence.survey.models if model.unoptimized]):
        yield Problem(
            site=evidence.survey.optimizers[0].stack[0] if evidence.survey.optimizers[0].stack else evidence.step_site,
            title=f"`{idle[0].name}` computes gradients that no optimizer uses",
            evidence=[f"{len(idle[0].unoptimized)} tensors, such as `{idle[0].unoptimized[0]}`, are in no optimizer."],
            cost=evidence.cost(evidence.phase_share("backward"), is_bound=True),
            fix=partial(_freeze, evidence, idle),
        )


def _what_is_kept(evidence: Evidence, wasted: list[tuple[Forward, Site]]) -> list[str]:
    """One sentence a line, since a method such as `encode` shows as a call of each of its layers."""
    by_line: dict[str, list[Forward]] = {}
    for call, site in wasted:
        by_line.setdefault(str(site), []).append(call)
    facts = []
    for where, calls in by_line.items():
        size = sum({(call.model, call.stack[0].line): call.saved_bytes for call in calls}.values())
        shown = f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size:,} bytes"
        facts.append(f"Each call of `{_model_name(evidence, calls)}` at {where} keeps {shown} for a backward pass.")
    return facts


def _model_name(evidence: Evidence, calls: list[Forward]) -> str:
    """What the called layers are all part of."""
    names = [evidence.survey.models[call.model].name for call in calls]
    common = takewhile(lambda parts: len(set(parts)) == 1, zip(*(name.split(".") for name in names), strict=False))
    return ".".join(parts[0] for parts in common) or names[0]


def _is_wasted(call: Forward, run: Observed) -> bool:
    trained_elsewhere = any(other.applied for other in run.forwards if other.model == call.model)
    discarded = call.discarded and not call.applied and trained_elsewhere and not call.input_needs_grad
    return bool(call.graphs and (not call.used or discarded))


def _waste_site(evidence: Evidence, call: Forward, shared: set[tuple[str, int]]) -> Site | None:
    """The innermost place that only wasted calls come through."""
    trifling = call.calls == 1 and call.saved_bytes < WORTH_FREEING_BYTES
    if not _is_wasted(call, evidence.survey) or trifling or evidence.survey.error:
        return None
    needed = {
        site
        for each in evidence.survey.forwards
        if each.used and not _is_wasted(each, evidence.survey)
        for site in each.stack
    }
    site = next((site for site in call.stack if site not in needed and (site.file, site.line) not in shared), None)
    if not site or call.used:
        return site
    source = evidence.source(site)
    return None if flow_from(evidence, source, source.statement_at(site.line)).backwards else site


def _no_grad(evidence: Evidence, wasted: list[tuple[Forward, Site]]) -> Fix:
    places: dict[Statement, Source] = {}
    for call, site in wasted:
        source = evidence.source(site)
        statement = source.statement_at(site.line)
        _refuse_unsafe(evidence, call, site, source, statement)
        function = source.scope(statement)
        whole = (
            isinstance(function, cst.FunctionDef) and not call.used and _needs_no_gradients(evidence, source, function)
        )
        places[source.statement(function) if whole else statement] = source
    changes: list[Edit] = []
    for place, source in places.items():
        name, imports = edits.reference(source, "torch.no_grad")
        if isinstance(place, cst.FunctionDef):
            changes += [*imports, *edits.decorate(source, place, f"{name}()")]
        elif not places.keys() & set(source.ancestors(place)) and (last := _end_of_run(source, place, places)):
            changes += [*imports, *edits.wrap_in_with(source, place, last, f"{name}()")]
    before = sum(_is_wasted(call, evidence.survey) for call in evidence.survey.forwards)
    return Fix(
        title="Turn gradients off there",
        effect="rounding",
        edits=changes,
        took_effect=lambda run: sum(_is_wasted(call, run) for call in run.forwards) < before,
        frees_memory=max(call.saved_bytes for call, _ in wasted) > WORTH_FREEING_BYTES,
    )


def _end_of_run(source: Source, statement: Statement, places: Container[Statement]) -> Statement | None:
    """Neighbours share one `with`. None for a statement that the one before it takes along."""

    def is_wrapped(each: Statement) -> bool:
        return each in places and not isinstance(each, cst.FunctionDef)

    block = source.siblings(statement)
    index = block.index(statement)
    return None if index and is_wrapped(block[index - 1]) else list(takewhile(is_wrapped, block[index:]))[-1]


def _refuse_unsafe(evidence: Evidence, call: Forward, site: Site, source: Source, statement: Statement) -> None:
    if not isinstance(statement, cst.SimpleStatementLine):
        raise Declined(f"the call at {site} is part of a statement that holds other code")
    others = (each for each in evidence.survey.forwards if each.used and not _is_wasted(each, evidence.survey))
    if any(s.file == site.file and s.line in source.lines(statement) for each in others for s in each.stack):
        raise Declined(f"the statement at {site} also calls a model that needs its gradients")
    if call.used:
        flow = flow_from(evidence, source, statement)
        if unseen := [*flow.unseen, *(each for each in flow.backwards if each in backward_calls(evidence, ran=False))]:
            raise Declined(f"{unseen[0]} did not run, and may need the gradients")
    called = during(evidence.program, [Place(source, statement)])
    if unrun := [at for at in backward_places(evidence) if at in called and not evidence.program.ran(at)]:
        raise Declined(f"{unrun[0].site} did not run, and may need the gradients")
    for inner in call.stack[: call.stack.index(site)]:
        callee = evidence.source(inner)
        trains = callee.calls_to(*BACKWARD_CALLS, within=callee.scope(callee.statement_at(inner.line)))
        if trains and not _always_evaluates(source, source.call_at(site)):
            raise Declined(f"the function at {inner} can run a backward pass, and this call might reach it")


def _always_evaluates(source: Source, call: cst.Call) -> bool:
    """A function that both trains and evaluates is told which by a constant, or by being given no optimizer."""
    constant = any(
        is_constant(a.value, "True", "False", "None") or isinstance(a.value, cst.SimpleString) for a in call.args
    )
    longest = max(len(each.args) for each in source.find(cst.Call) if source.code(each.func) == source.code(call.func))
    return constant or len(call.args) < longest


def _needs_no_gradients(evidence: Evidence, source: Source, function: cst.FunctionDef) -> bool:
    lines = source.lines(function)
    stacks = [each.stack for each in evidence.survey.forwards if each.used] + [
        b.stack for b in evidence.survey.backwards
    ]
    if any(site.file == source.file and site.line in lines for stack in stacks for site in stack):
        return False
    if source.find(cst.Yield, function) or function.name.value in ("main", "forward"):
        return False
    inside = during(evidence.program, [], [function])
    about_gradients = evidence.program.mentions(
        ".grad", ".backward", ".requires_grad_", ".enable_grad", ".set_grad_enabled"
    )
    if any(at in inside for at in about_gradients):
        return False
    # The decorator also covers its branches that did not run.
    unrun = (
        each for each in source.find(cst.SimpleStatementLine, function) if not evidence.program.ran(Place(source, each))
    )
    if any(flow_from(evidence, source, each).backwards for each in unrun):
        return False
    return bool(calls_of(evidence, function)) and not backward_calls(evidence, ran=False)


def _freeze(evidence: Evidence, models: list[Model]) -> Fix:
    changes, assumes = [], list[Assumption]()
    for model in models:
        home, parts = home_of(evidence, model), _idle_parts(model)
        if not 0 < len(parts) <= 12:
            raise Declined(f"the idle parameters of `{model.name}` are not a few whole parts of it")
        later, lines = after(evidence.program, [each.site for each in model.names]), []
        for steps in parts:
            name = home.name + "".join(f"[{step}]" if step.isdigit() else f".{step}" for step in steps)
            weights = things_of(evidence, model, "".join(f".{step}" for step in steps))
            assumes += [InNoOptimizer(name, weights), GradientsUnread(name, weights)]
            assumes.append(NotSwitched(name, weights, later, or_asked=True))
            lines.append(f"{name}.requires_grad_(False)")
        code = set_up(evidence, home, "\n".join(lines))
        changes += edits.insert_before(home.source, home.first_use, f"# No optimizer updates these.\n{code}")
    return Fix(
        title="Freeze what is not updated",
        effect="rounding",
        edits=changes,
        took_effect=lambda run: sum(len(m.unoptimized) for m in run.models) < sum(len(m.unoptimized) for m in models),
        assumes=assumes,
    )


def _idle_parts(model: Model) -> list[tuple[str, ...]]:
    """The paths of the largest submodules that hold only idle parameters."""
    parts = []
    for name in model.unoptimized:
        steps = name.split(".")
        for depth in range(len(steps) + 1):
            prefix = steps[:depth]
            if not any(other.split(".")[:depth] == prefix for other in model.optimized):
                parts.append(tuple(prefix))
                break
    return list(dict.fromkeys(parts))
