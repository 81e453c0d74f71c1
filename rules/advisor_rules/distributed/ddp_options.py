from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import DifferentiatedOnce, NotSwitched, Program, Thing, during, frameworks
from advisor.analysis.line_costs import SMALLEST_SHARE
from advisor.analysis.models import things_of
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, Problem, rule
from advisor.model.recording import Model, Observed
from advisor.patching import Source, argument, edits
from advisor_rules.distributed._ddp import wrapped_models, wrappings

SEARCH, VIEWS = "find_unused_parameters", "gradient_as_bucket_view"
COPY_BYTES_PER_SECOND = {"cpu": 3e9, "cuda": 3e11}
"""Rough rates, which only decide whether the copies are worth a trial."""
BRANCHES = (cst.If, cst.IfExp, cst.While, cst.Match, cst.Try, cst.BooleanOperation)


@rule("ddp-options", "DistributedDataParallel does needless work")
def ddp_options(evidence: Evidence) -> Iterator[Problem]:
    """`find_unused_parameters=True` walks the whole graph after each forward pass, and adds an exchange to each
    backward pass. Without `gradient_as_bucket_view`, every gradient is copied into a bucket and back. On GPUs, the
    `gloo` backend sends gradients through the host.

    **Fix.** Drop the search and pass `gradient_as_bucket_view=True`. Class: `rounding`. The backend gets advice.

    **Assumes** that every parameter gets a gradient in every step, which a model with several outputs does not promise,
    and that no line replaces a gradient or differentiates twice.

    **Refused.** The search stays where a module has a branch or a layer that it never mentions again, or where
    parameters are frozen along the way, because some step might then leave one unused. Gradients do not become views
    where the script assigns or detaches them.
    """
    models, found = wrapped_models(evidence), wrappings(evidence)
    site = found[0][0].site(found[0][1]) if found else evidence.step_site
    searches = any(model.ddp and model.ddp[SEARCH] for model in models) and _uses_every_parameter(evidence, models)
    copied = [model for model in models if model.ddp and not model.ddp[VIEWS]]
    seconds = sum(2 * m.size_bytes / COPY_BYTES_PER_SECOND["cpu" if evidence.on_cpu else "cuda"] for m in copied)
    copy_share = min(0.3, seconds / evidence.plan.step_seconds)
    copies = copy_share >= SMALLEST_SHARE and not _replaces_gradients(evidence)
    by_framework = bool(evidence.framework and not found)
    copies &= not by_framework  # it has no setting for them
    facts = [
        *["It looks for unused parameters in every step, and no module has a branch that could leave one."] * searches,
        *[f"Gradients of {sum(m.size_bytes for m in copied) / 1e6:.3g} MB are copied to buckets and back."] * copies,
    ]
    if facts:
        yield Problem(
            site=site,
            title="Every step searches for unused parameters"
            if searches
            else "Gradients are copied twice in each exchange",
            evidence=facts,
            cost=Cost(),
            fix=partial(_end_search, evidence) if by_framework else partial(_set_options, found, searches, copies),
            expected_gain=0.05 * searches + copy_share * copies / 2,
        )
    preview = evidence.survey.preview
    if (preview.backend if preview else evidence.settings.gpu and evidence.settings.backend) == "gloo":
        advice = 'Pass `backend="nccl"` to `init_process_group` where NCCL is available, which excludes Windows.'
        yield Problem(
            site, "GPUs exchange gradients through the host", ["The backend is `gloo`."], Cost(), advice=advice
        )


def _uses_every_parameter(evidence: Evidence, models: list[Model]) -> bool:
    """On any path, by the code. Should one be unused on the path that runs, DDP raises and the gate sees it."""
    layers, sources = {layer for model in models for layer in model.layers}, evidence.project.sources()
    program = evidence.program
    if not NotSwitched("the model", frozenset()).holds(program):
        return False
    known = program.solved.heap.classes
    lineage = {each for layer in layers for node in known.by_name.get(layer, ()) for each in known.lineage[node]}
    classes = [(s, each) for s in sources for each in s.find(cst.ClassDef) if each in lineage]
    methods = (each for source, owner in classes for each in source.find(cst.FunctionDef, owner))
    called = during(program, [], [each for each in methods if each.name.value != "__init__"]).functions
    if any(program.solved.functions[each].find(kind, each) for each in called for kind in BRANCHES):
        return False
    returns_the_loss = frameworks.named(evidence, *frameworks.LOOP_OWNERS)
    outermost = (each for model in models for each in things_of(evidence, model))
    if not returns_the_loss and any(_returns_several(program, each) for each in outermost):
        return False  # a later loss may leave one of them out
    foreign = layers - {each.name.value for _, each in classes}
    imports_models = any(
        name.startswith(("transformers", "timm", "torchvision.models")) for s in sources for name in s.imports.values()
    )
    return not (foreign and imports_models) and all(_runs_straight(source, each) for source, each in classes)


def _returns_several(program: Program, module: Thing) -> bool:
    forwards = program.solved.heap.attribute([module], "forward")
    return any(each.kind == "container" for forward in forwards for each in program.returned(forward))


def _runs_straight(source: Source, module: cst.ClassDef) -> bool:
    methods = [each for each in source.find(cst.FunctionDef, module) if each.name.value != "__init__"]
    indexed = (each.value for method in methods for each in source.find(cst.Subscript, method))
    if any(isinstance(each, cst.Attribute) and source.has_name("self", within=each) for each in indexed):
        return False  # it may pick one of several layers
    built = [each for each in source.find(cst.Attribute, module) if source.is_written(each)]
    return all(
        len(source.mentions(source.code(each), module)) > 1 for each in built if source.code(each.value) == "self"
    )


def _replaces_gradients(evidence: Evidence) -> bool:
    program, why = evidence.program, "a view into a bucket does not survive"
    written = any(write.name == "grad" for write in program.writes)
    users = (use.source.parent(use.node) for use in program.uses("grad"))
    detached = any(isinstance(each, cst.Attribute) and each.attr.value in ("detach_", "data") for each in users)
    twice = any(each.create_graph for each in evidence.survey.backwards) or not DifferentiatedOnce(why).holds(program)
    return written or detached or twice


def _end_search(evidence: Evidence) -> Fix:
    framework = evidence.framework
    assert framework
    strategy = str(framework.given.get("strategy"))
    if framework.name == "transformers":
        change = frameworks.set_option(evidence, framework, f"ddp_{SEARCH}", False)
    elif strategy.endswith(f"_{SEARCH}_true"):
        change = frameworks.set_option(evidence, framework, "strategy", strategy.removesuffix(f"_{SEARCH}_true"))
    else:
        raise Declined("the wrapper's options are not written at a call in the script's own files")
    return Fix(
        title="Stop the search for unused parameters",
        effect="rounding",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: not any(model.ddp and model.ddp[SEARCH] for model in run.models),
    )


def _set_options(found: list[tuple[Source, cst.Call]], searches: bool, copies: bool) -> Fix:
    if not found or any(arg.star for _, call in found for arg in call.args):
        raise Declined("the wrapper's options are not written at a call in the script's own files")
    changes: list[Edit] = []
    for source, call in found:
        search = argument(call, SEARCH) if searches else None
        if search and copies and not argument(call, VIEWS):
            changes += edits.splice(source, source.span(search)[0], source.span(search.value)[1], f"{VIEWS}=True")
            continue
        if search:
            changes += edits.remove_argument(source, call, search)
        if copies:
            changes += edits.set_keyword(source, call, VIEWS, "True")

    def took_effect(run: Observed) -> bool:
        options = [model.ddp for model in run.models if model.ddp]
        return all(not (searches and each[SEARCH]) and (each[VIEWS] or not copies) for each in options)

    parts = [*[f"drop `{SEARCH}`"] * searches, *[f"pass `{VIEWS}=True`"] * copies]
    title = " and ".join(parts)
    return Fix(title=title[0].upper() + title[1:], effect="rounding", edits=changes, took_effect=took_effect)
