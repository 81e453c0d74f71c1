from collections.abc import Iterator
from functools import partial

from advisor.analysis import (
    AllLayersUsed,
    Assumption,
    NeverPasses,
    NeverUses,
    NoOptimizerStateLoaded,
    NotSwitched,
    TensorsKept,
    frameworks,
    gpu_work,
)
from advisor.analysis.line_costs import matters
from advisor.engine import Declined, Evidence, Fix, NotApplicable, Problem, rule
from advisor.model.recording import Optimizer
from advisor.patching import Rewrite

SMALLEST_SHARE = 0.025
FUSED_ON_EVERY_DEVICE = ("Adam", "AdamW", "SGD")
"""Adagrad is fused on the CPU only, so its patch would break the script on a GPU."""
BREAKS_FUSED = "makes a fused optimizer update channels-last weights wrongly"
NOT_RESUMED, WEIGHTS_KEPT = NoOptimizerStateLoaded(BREAKS_FUSED), TensorsKept(BREAKS_FUSED)
SCALERS = (".GradScaler", ".ShardedGradScaler")


@rule("unfused-optimizer", "The optimizer is not fused")
def unfused_optimizer(evidence: Evidence) -> Iterator[Problem]:
    """By default an optimizer makes several passes over each parameter, each with a temporary tensor. The fused
    form does the whole update in one pass.

    **Fix.** `fused=True` for Adam, AdamW and SGD, and `foreach=True` for the others that take it. Class: `rounding`.
    The Hugging Face Trainer gets `optim="adamw_torch_fused"`.

    **Assumes** that no line makes sparse gradients or assigns `.grad`. Fused SGD also needs every weight to be updated
    in the first step, so SGD gets `foreach=True` beside a `GradScaler` or a framework, and where a layer may thaw or
    come into use later.

    **Refused** for sparse gradients and complex parameters, and where the script sets either keyword itself. Where
    optimizer state is loaded, it is not combined with `channels-last`: fused updates would then be silently wrong.
    """
    stepped = [optimizer for optimizer in evidence.survey.optimizers if optimizer.steps and optimizer.stack]
    if not stepped:
        raise NotApplicable("no optimizer of the script's own was stepped")
    slow = [optimizer for optimizer in stepped if _better_form(evidence, optimizer)]
    share = evidence.phase_share("update")
    if slow and matters(evidence, share, SMALLEST_SHARE):
        yield Problem(
            site=slow[0].stack[0],
            title=_title(evidence, slow[0]),
            evidence=[f"The update takes {share:.0%} of a step, for {sum(each.tensors for each in slow)} tensors."],
            cost=evidence.cost(share, is_bound=True),
            fix=partial(_fuse, evidence, slow),
            expected_gain=share * (0.7 if _better_form(evidence, slow[0]) == "fused" else 0.2),
        )


def _title(evidence: Evidence, optimizer: Optimizer) -> str:
    if optimizer.foreach or _takes_lists_by_default(evidence, optimizer):
        return f"{_name(optimizer)} goes over the weights several times in each update"
    return f"{_name(optimizer)} updates one tensor at a time"


def _takes_lists_by_default(evidence: Evidence, optimizer: Optimizer) -> bool:
    return optimizer.device != "cpu" or bool(evidence.survey.preview)


def _name(optimizer: Optimizer) -> str:
    return optimizer.type.rpartition(".")[2]


def _better_form(evidence: Evidence, optimizer: Optimizer) -> str | None:
    if optimizer.fused or not optimizer.dense_floats or not optimizer.type.startswith("torch.optim."):
        return None
    if "fused" in optimizer.accepts and _name(optimizer) in FUSED_ON_EVERY_DEVICE and _may_fuse(evidence, optimizer):
        return "fused"
    takes_lists = optimizer.foreach or _takes_lists_by_default(evidence, optimizer)
    return "foreach" if "foreach" in optimizer.accepts and not takes_lists else None


def _may_fuse(evidence: Evidence, optimizer: Optimizer) -> bool:
    """Fused SGD makes all its momentum in the first step, and leaves it unset if a scaler skips that step."""
    if _name(optimizer) != "SGD":
        return True
    settings = evidence.settings
    has_rnn = bool(gpu_work.layers(evidence) & gpu_work.RNNS)
    amp_would_scale = not evidence.on_cpu and (has_rnn or bool(settings.gpu and settings.gpu.capability < (8, 0)))
    if evidence.framework or amp_would_scale:
        return False
    assumptions = [
        NeverUses(SCALERS, "may skip the first step"),
        NotSwitched("the model", frozenset(), evidence.training),
        AllLayersUsed(),
    ]
    return all(each.holds(evidence.program) for each in assumptions)


def _fuse(evidence: Evidence, optimizers: list[Optimizer]) -> Fix:
    program = evidence.program
    resumes = any(optimizer.state_loaded for optimizer in optimizers) or not NOT_RESUMED.holds(program)
    assumes: list[Assumption] = [
        NeverPasses("sparse", "gives gradients that a fused optimizer does not take"),
        TensorsKept("may lie otherwise in memory than a fused optimizer expects", ("grad",)),
    ]
    if not all(optimizer.contiguous for optimizer in optimizers) or program.mentions(".channels_last"):
        if any(optimizer.state_loaded for optimizer in optimizers):
            raise Declined("state loaded into a fused optimizer gives wrong updates for a channels-last model")
        assumes += [NOT_RESUMED, WEIGHTS_KEPT]
    if optimizers[0].by_trainer:
        return _fuse_in_trainer(evidence, assumes)
    change, forms = Rewrite(), set()
    for optimizer in {(each.stack[0], each.supply): each for each in optimizers}.values():
        source, form = evidence.source(optimizer.stack[0]), _better_form(evidence, optimizer) or ""
        call, is_configured = source.call_at(optimizer.stack[0]), _has_a_target(evidence, optimizer)
        if form == "fused" and _clips_in_mixed_precision(evidence):
            raise Declined("under mixed precision, Lightning refuses to clip the gradients of a fused optimizer")
        if not is_configured and not (source.qualified(call.func) or "").startswith("torch.optim."):
            raise Declined(f"`{source.code(call.func)}` may build other optimizers, which do not take `{form}`")
        if any(evidence.origins.is_given(optimizer, keyword) for keyword in ("fused", "foreach")):
            raise Declined("the script chooses the optimizer's implementation itself")
        change += evidence.origins.give(optimizer, form, "True")
        forms.add(form)
    return Fix(
        title=f"Pass {' and '.join(f'`{form}=True`' for form in sorted(forms))} to the optimizer",
        effect="rounding",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: any(each.fused or each.foreach for each in run.optimizers),
        replaces=("channels-last",) if "fused" in forms and (resumes or not WEIGHTS_KEPT.holds(program)) else (),
        assumes=assumes if "fused" in forms else [],
    )


def _fuse_in_trainer(evidence: Evidence, assumes: list[Assumption]) -> Fix:
    trainer = frameworks.named(evidence, "transformers")
    if not trainer or trainer.given.get("optim") != "adamw_torch":
        raise Declined("the Trainer has no fused form of this optimizer")
    change = frameworks.set_option(evidence, trainer, "optim", "adamw_torch_fused")
    return Fix(
        title="Use the Trainer's `adamw_torch_fused`",
        effect="rounding",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: any(each.fused for each in run.optimizers),
        replaces=("channels-last",),
        assumes=assumes,
    )


def _has_a_target(evidence: Evidence, optimizer: Optimizer) -> bool:
    """Whether a node of Hydra's names the optimizer's class, so that a keyword beside it reaches no other."""
    node = evidence.origins.config_node(optimizer)
    return node is not None and evidence.origins.hydra.holds(node, "_target_")


def _clips_in_mixed_precision(evidence: Evidence) -> bool:
    """Here, or on another machine, or once `amp` is applied."""
    trainer = frameworks.named(evidence, "lightning")
    return bool(trainer and trainer.clips and ("precision" in trainer.given or not evidence.on_cpu))
