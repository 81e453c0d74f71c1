from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import (
    MAY_COPY,
    Assumption,
    CopyWillDo,
    NeverUses,
    NoOptimizerStateLoaded,
    Place,
    TensorsKept,
    Use,
    Write,
    during,
    gpu_work,
    is_within,
    may_be_a_weight,
)
from advisor.analysis.models import Home, home_of, set_up
from advisor.analysis.recorded_calls import called_name, operands
from advisor.engine import Declined, Edit, Evidence, Fix, NotApplicable, Problem, Site, rule
from advisor.model.recording import Model, TensorInfo
from advisor.patching import Source, argument, edits, method_name, receiver

SMALLEST_SHARE = 0.2
NEEDS_THE_LAYOUT = (
    *("safetensors", ".save_pretrained", ".parameters_to_vector", ".vector_to_parameters"),
    *(".as_strided", ".data_ptr", ".untyped_storage", ".Conv3d", ".LBFGS"),
)
FRESH_TENSORS = (
    *("arange", "tensor", "zeros", "ones", "rand", "randn", "randint", "randperm"),
    *("linspace", "tril", "triu", "eye", "full", "from_numpy"),
)
BREAKS_FUSED = "makes a fused optimizer update channels-last weights wrongly"


@rule("channels-last", "Convolutions reorder their data on every call")
def channels_last(evidence: Evidence) -> Iterator[Problem]:
    """The fast kernels for convolution, pooling and batch norm want the channels of a pixel side by side in memory.
    With the default layout, each call converts its input there and back.

    **Fix.** Convert the model to `torch.channels_last`. Shapes and checkpoint keys stay. Each `.view` that might meet
    the new layout becomes `.reshape`, also in code that did not run. Class: `rounding`, or `random-stream` with
    dropout, whose masks follow the layout.

    **Assumes** that a copy will do for each `view`, `reshape`, `flatten` and `contiguous` that may meet the layout:
    nothing writes through the result, or to its base while the result is in use. With a fused optimizer, also that no
    line loads its state or swaps a weight or gradient.

    **Refused** when the script saves with safetensors, flattens parameters, reads strides or pointers, or has 3-D
    convolutions.
    """
    models = [model for model in evidence.survey.models if {"Conv2d", "ConvTranspose2d"} & set(model.layers)]
    if not models:
        raise NotApplicable("no model has 2-D convolutions")
    models = [model for model in models if not model.channels_last and model.names]
    gpu = evidence.trace.gpu
    computing = gpu_work.share_of_step(evidence, gpu.compute_ms) if gpu else 1 - evidence.phase_share("data")
    share = evidence.operator_share("conv", "pool", "batch_norm", "group_norm") * computing
    converted = any(source.has_name("channels_last") for source in evidence.project.sources())
    if models and share >= SMALLEST_SHARE and not converted:
        yield Problem(
            site=_site(evidence, models[0]),
            title=f"`{models[0].name}` keeps its images channels-first",
            evidence=[f"Convolution, pooling and normalisation take about {share:.0%} of a step."],
            cost=evidence.cost(share, is_bound=True),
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
    framework = evidence.framework.name if evidence.framework else None
    saves = any(source.calls_to(".save_state", ".save_model") for source in evidence.project.sources())
    if framework == "transformers" or (framework == "accelerate" and saves):
        raise Declined("the framework saves with safetensors, which depends on how weights lie in memory")
    views = list(_views_of_the_layout(evidence))
    corrected = [edit for view in views for edit in _as_reshape(view)]
    assumes: list[Assumption] = [NeverUses(NEEDS_THE_LAYOUT, "depends on how weights lie in memory")]
    assumes += [*(CopyWillDo(view, evidence.training) for view in views), *_about_fused_optimizers(evidence)]
    changes = list(corrected)
    for model in models:
        if model.highest_rank > 4:
            raise Declined(f"`{model.name}` holds tensors of more than four dimensions")
        changes += _convert(evidence, home_of(evidence, model))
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
        precautions=evidence.in_unrun_code(corrected),
        assumes=assumes,
    )


def _about_fused_optimizers(evidence: Evidence) -> list[Assumption]:
    """Their kernels take weights, gradients and state to lie alike in memory. Adagrad makes its state at once."""
    if not any(each.fused for each in evidence.survey.optimizers) and not evidence.program.switched_on("fused"):
        return []
    return [NoOptimizerStateLoaded(BREAKS_FUSED), TensorsKept(BREAKS_FUSED), NeverUses((".Adagrad",), BREAKS_FUSED)]


def _convert(evidence: Evidence, home: Home) -> list[Edit]:
    source, value = home.source, home.assignment.value if home.assignment else None
    layout, imports = edits.reference(source, "torch.channels_last")
    if isinstance(value, cst.Call) and not _is_initialised_later(evidence, home):
        if method_name(value) == "to" and not argument(value, "memory_format"):
            return [*imports, *edits.set_keyword(source, value, "memory_format", layout)]
        return [*imports, *edits.call_method(source, value, f"to(memory_format={layout})")]
    code = set_up(evidence, home, f"{home.name}.to(memory_format={layout})")
    return [*imports, *edits.insert_before(source, home.first_use, code)]


def _is_initialised_later(evidence: Evidence, home: Home) -> bool:
    """Random initialisation follows the layout, so the conversion has to come after it."""
    assert home.assignment
    program, source = evidence.program, home.source
    start, end = source.span(home.assignment)[1], source.span(home.first_use)[0]
    parts = (each for each in source.find(cst.BaseSmallStatement) if start <= source.span(each)[0] < end)
    between = during(
        program, [Place(source, each) for each in parts if source.scope(each) is source.scope(home.first_use)]
    )
    model = program.inside(program.named(home.place, home.name))
    changes: list[Write | Use] = [*program.writes, *program.uses("apply", "reset_parameters")]
    return any(at in between and is_within(at.owners, model) for at in changes)


def _views_of_the_layout(evidence: Evidence) -> Iterator[Place]:
    """The calls that may stop being a view, or become one."""
    for source in evidence.program.sources:
        for call in source.find(cst.Call):
            name = called_name(source, call)
            is_view = name in MAY_COPY or method_name(call) in ("view", "view_as")
            if is_view and operands(source, call) and _may_meet_the_layout(evidence, source, call):
                yield Place(source, call)


def _as_reshape(view: Place) -> list[Edit]:
    call = cst.ensure_type(view.node, cst.Call)
    if method_name(call) not in ("view", "view_as"):
        return []
    name = cst.ensure_type(call.func, cst.Attribute).attr
    size = argument(call, "size")
    renamed = edits.replace(view.source, size.keyword, "shape") if size and size.keyword else []
    return edits.replace(view.source, name, name.value.replace("view", "reshape")) + renamed


def _may_meet_the_layout(evidence: Evidence, source: Source, call: cst.Call) -> bool:
    subject = operands(source, call)[0]
    if (method_name(call) == "view" and _changes_type(source, call)) or _is_laid_out_afresh(source, subject):
        return False
    seen = [
        operation.inputs[0]
        for operation in evidence.operations_on(source.file, source.lines(call))
        if operation.name == called_name(source, call)
        and operation.inputs
        and call in source.expressions_at(operation.site)
    ]
    # Only the first call was recorded, and a loop over weights may begin with a bias.
    return not seen or any(map(_could_be_strided, seen)) or any(map(may_be_a_weight, evidence.program.things(subject)))


def _changes_type(source: Source, view: cst.Call) -> bool:
    name = source.qualified(view.args[0].value) or "" if len(view.args) == 1 else ""
    is_type = name.rpartition(".")[0] in ("torch", "numpy") or name.rpartition(".")[2] == "dtype"
    return is_type or not view.args or argument(view, "dtype") is not None


def _is_laid_out_afresh(source: Source, tensor: cst.BaseExpression) -> bool:
    if method_name(tensor) == "contiguous":
        return True
    while isinstance(tensor, cst.Call) and method_name(tensor) and not source.qualified(tensor.func):
        tensor = receiver(tensor)
    return isinstance(tensor, cst.Call) and source.qualified(tensor.func) in {f"torch.{name}" for name in FRESH_TENSORS}


def _could_be_strided(tensor: TensorInfo) -> bool:
    return "float" in tensor.dtype and sum(size > 1 for size in tensor.shape[1:]) > 1 and tensor.shape[1] > 1
