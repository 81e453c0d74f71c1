"""Turns mixed precision on through a framework, which then brings its own autocast and scaler."""

import libcst as cst

from advisor.analysis.frameworks import set_on_gpu, set_option
from advisor.engine import Declined, Evidence, Fix
from advisor.model.device import HalfType
from advisor.model.recording import Framework
from advisor.patching import Rewrite, Scalar
from advisor_rules.kernels._scaler import refuse_fused_sgd

CLIPS = ("torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_value_")


def switch_on(evidence: Evidence, framework: Framework, device: str, dtype: HalfType) -> Fix:
    short = "bf16" if dtype == "bfloat16" else "fp16"
    _refuse_fragile(evidence, dtype)
    if framework.name == "lightning":
        _refuse_for_lightning(evidence, framework)
    elif framework.name != "transformers" and short == "fp16":
        _refuse_unscaled(evidence)
    if short == "fp16":
        refuse_fused_sgd(evidence)
    name, change = _setting(evidence, framework, device, short)
    notes = ["On a CPU without bf16 units this is many times slower."] * (device == "cpu")
    notes += ["bf16 needs an NVIDIA GPU from Ampere on."] * (device == "cuda" and short == "bf16")
    notes += ["Validation runs in it too."]
    return Fix(
        title=f"Run the model in {short}, with `{name}`",
        effect="precision",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: any(each.mixed for each in run.frameworks),
        caveat=" ".join(notes),
    )


def _setting(evidence: Evidence, framework: Framework, device: str, short: str) -> tuple[str, Rewrite]:
    precision = "precision", "bf16-mixed" if short == "bf16" else "16-mixed", "32-true"
    settings: dict[str, tuple[str, Scalar, Scalar]] = {
        "lightning": precision,
        "fabric": precision,
        "transformers": (short, True, False),
        "accelerate": ("mixed_precision", short, None),
    }
    name, value, otherwise = settings[framework.name]
    is_trainer = framework.name == "transformers"
    if device == "cuda":
        return name, set_on_gpu(evidence, framework, name, value, otherwise, raises_on_cpu=is_trainer)
    if is_trainer and not framework.given.get("use_cpu"):
        raise Declined("on a CPU, `bf16=True` needs `use_cpu=True`, which would keep the script off any GPU")
    return name, set_option(evidence, framework, name, value)


def _refuse_fragile(evidence: Evidence, dtype: HalfType) -> None:
    """The setting covers the whole model, with no exceptions."""
    for call in evidence.survey.low_precision.calls:
        run = call.runs.get(dtype)
        if run and run.failure:
            raise Declined(f"the model called at {call.site} cannot run in {dtype}: {run.failure}")
        if run and run.fragile:
            raise Declined(
                f"`{run.fragile[0].name}` {run.fragile[0].reason} in {dtype}, and the setting would cover it"
            )


def _refuse_for_lightning(evidence: Evidence, framework: Framework) -> None:
    if framework.clips and any(each.fused for each in evidence.survey.optimizers):
        raise Declined("under mixed precision, Lightning refuses to clip the gradients of a fused optimizer")
    for source in evidence.project.sources():
        for call in source.calls_to(".numpy"):
            unseen = source.enclosing(call, cst.ClassDef) and not evidence.ran(source.file, source.lines(call))
            if unseen and not source.calls_to(".float", ".double", within=call):
                raise Declined(f"{source.site(call)} did not run, and `numpy()` raises if it gets a bf16 tensor")


def _refuse_unscaled(evidence: Evidence) -> None:
    """fp16 scales the loss, which is only undone if gradients go through the framework."""
    for source in evidence.project.sources():
        own_backward = [call for call in source.calls_to(".backward") if not call.args]
        for call in (*own_backward, *source.calls_to(*CLIPS)):
            raise Declined(f"{source.site(call)} handles gradients past the framework, whose fp16 scales them")
