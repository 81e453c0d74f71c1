import re
from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.engine import Declined, Evidence, Fix, NotApplicable, Problem, Site, rule
from advisor.model.base import Edit
from advisor.model.recording import Model, TensorInfo
from advisor.patching import edits
from advisor.patching.source import Source, argument, method_name, receiver
from advisor_rules import _gpu
from advisor_rules._models import Home, home_of

SMALLEST_SHARE = 0.2
NEEDS_THE_LAYOUT = re.compile(r"safetensors|save_pretrained|parameters_to_vector|as_strided|data_ptr|Conv3d|LBFGS")
SETS_WEIGHTS = re.compile(r"\.apply\(|init|modules\(|\.data\b|\.\w+(\[.*\])? = ")
FRESH_TENSORS = re.compile(r"torch\.(arange|tensor|zeros|ones|rand\w*|linspace|tril|triu|eye|full|from_numpy)\b")


@rule("channels-last", "Convolutions reorder their data on every call")
def channels_last(evidence: Evidence) -> Iterator[Problem]:
    """The fast kernels for convolution, pooling and batch norm want the channels of a pixel side by side in memory.
    With the default layout, each call converts its input there and back.

    **Fix.** Convert the model to `torch.channels_last`. Shapes and checkpoint keys stay. Each `.view` that might meet
    the new layout becomes `.reshape`, also in code that did not run. Class: `rounding`, or `random-stream` with
    dropout, whose masks follow the layout.

    **Refused** when the script saves with safetensors, flattens parameters, reads strides or pointers, has 3-D
    convolutions, or writes through a view.
    """
    models = [model for model in evidence.survey.models if {"Conv2d", "ConvTranspose2d"} & set(model.layers)]
    if not models:
        raise NotApplicable("no model has 2-D convolutions")
    models = [model for model in models if not model.channels_last and model.names]
    gpu = evidence.trace.gpu
    computing = _gpu.share_of_step(evidence, gpu.compute_ms) if gpu else 1 - evidence.phase_share("data")
    share = evidence.operator_share("conv", "pool", "batch_norm", "group_norm") * computing
    converted = any("channels_last" in source.text for source in evidence.project.sources())
    if models and share >= SMALLEST_SHARE and not converted:
        yield Problem(
            site=_site(evidence, models[0]),
            title=f"`{models[0].name}` keeps its images channels-first",
            evidence=[f"Convolution, pooling and normalisation take about {share:.0%} of a step."],
            cost=evidence.cost(share),
            fix=partial(_fix, evidence, models),
            expected_gain=0.25 * share,
        )


def _site(evidence: Evidence, model: Model) -> Site:
    try:
        home = home_of(evidence, model)
    except Declined:
        return model.names[-1].site
    return home.source.site(home.assignment or home.first_use)


def _fix(evidence: Evidence, models: list[Model]) -> Fix:
    changes = []
    framework = evidence.framework.name if evidence.framework else None
    saves = any(source.calls_to(".save_state", ".save_model") for source in evidence.project.sources())
    if framework == "transformers" or (framework == "accelerate" and saves):
        raise Declined("the framework saves with safetensors, which depends on how weights lie in memory")
    for source in evidence.project.sources():
        if found := NEEDS_THE_LAYOUT.search(source.text):
            raise Declined(f"{source.file} uses `{found[0]}`, which depends on how weights lie in memory")
        changes += _mend_views(evidence, source)
    for model in models:
        if model.highest_rank > 4:
            raise Declined(f"`{model.name}` holds tensors of more than four dimensions")
        changes += _convert(home_of(evidence, model))
    drops = any("Dropout" in layer for model in models for layer in model.layers)
    drops |= any(
        "dropout" in operation.name or operation.name.startswith(("rand_", "randn_"))
        for operation in evidence.survey.operations
    )
    return Fix(
        title="Convert the model to channels-last",
        effect="random-stream" if drops else "rounding",
        edits=changes,
        took_effect=lambda run: any(model.channels_last for model in run.models),
    )


def _convert(home: Home) -> list[Edit]:
    source, value = home.source, home.assignment.value if home.assignment else None
    layout, imports = edits.reference(source, "torch.channels_last")
    if isinstance(value, cst.Call) and not _is_initialised_later(home):
        if method_name(value) == "to" and not argument(value, "memory_format"):
            return [*imports, *edits.set_keyword(source, value, "memory_format", layout)]
        return [*imports, *edits.call_method(source, value, f"to(memory_format={layout})")]
    return [*imports, *edits.insert_before(source, home.first_use, f"{home.name}.to(memory_format={layout})")]


def _is_initialised_later(home: Home) -> bool:
    """Random initialisation follows the layout, so the conversion has to come after it."""
    assert home.assignment
    start, end = home.source.span(home.assignment)[1], home.source.span(home.first_use)[0]
    between = home.source.text[start:end].splitlines()
    return any(re.search(rf"\b{re.escape(home.name)}\b", line) and SETS_WEIGHTS.search(line) for line in between)


def _mend_views(evidence: Evidence, source: Source) -> list[Edit]:
    changes = []
    for call in source.calls_to(".view", ".view_as"):
        if _may_meet_the_layout(evidence, source, call):
            if _is_written_through(source, call):
                raise Declined(f"{source.site(call)} writes through a view, and `reshape` would write to a copy")
            name = cst.ensure_type(call.func, cst.Attribute).attr
            changes += edits.replace(source, name, name.value.replace("view", "reshape"))
    return changes


def _may_meet_the_layout(evidence: Evidence, source: Source, call: cst.Call) -> bool:
    seen = [
        operation.inputs[0]
        for operation in evidence.operations_on(source.file, source.lines(call))
        if operation.name.startswith("view") and call in source.expressions_at(operation.site)
    ]
    if seen:
        return any(map(_could_be_strided, seen))
    changes_type = len(call.args) == 1 and re.match(r"(torch|np|numpy)\.\w+$", source.code(call.args[0].value))
    subject = source.code(receiver(call))
    return bool(call.args) and not (changes_type or FRESH_TENSORS.match(subject) or subject.endswith(".contiguous()"))


def _could_be_strided(tensor: TensorInfo) -> bool:
    return "float" in tensor.dtype and sum(size > 1 for size in tensor.shape[1:]) > 1 and tensor.shape[1] > 1


def _is_written_through(source: Source, call: cst.Call) -> bool:
    parent = source.parent(call)
    uses: list[cst.CSTNode] = [call]
    if isinstance(parent, cst.Assign) and source.code(parent.targets[0].target) != source.code(receiver(call)):
        uses += source.mentions(source.code(parent.targets[0].target), source.scope(call))
    for use in uses:
        user = source.parent(use)
        in_place = isinstance(user, cst.Attribute) and re.fullmatch(r"[a-z]\w*[a-z]_", user.attr.value)
        indexed = isinstance(user, cst.Subscript) and user.value is use and source.is_written(user)
        if in_place or indexed or (isinstance(user, cst.AugAssign) and user.target is use):
            return True
    return False
