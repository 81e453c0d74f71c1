from collections.abc import Iterator
from functools import partial

from advisor.engine import Declined, Evidence, Fix, NotApplicable, Problem, rule
from advisor.model.recording import Optimizer
from advisor_rules._line_costs import matters

SMALLEST_SHARE = 0.025
FUSED_ON_EVERY_DEVICE = ("Adam", "AdamW", "SGD")
"""Adagrad is fused on the CPU only, so its patch would break the script on a GPU."""


@rule("unfused-optimizer", "The optimizer updates one tensor at a time")
def unfused_optimizer(evidence: Evidence) -> Iterator[Problem]:
    """By default an optimizer makes several passes over each parameter, each with a temporary tensor. The fused
    form does the whole update in one pass.

    **Fix.** `fused=True` for Adam, AdamW and SGD, and `foreach=True` for the others that take it. Class: `rounding`.

    **Refused** for sparse gradients and complex parameters, and where the script sets either keyword itself. Where
    optimizer state is loaded, it is not combined with `channels-last`: fused updates would then be silently wrong.
    """
    stepped = [optimizer for optimizer in evidence.survey.optimizers if optimizer.steps and optimizer.stack]
    if not stepped:
        raise NotApplicable("no optimizer of the script's own was stepped")
    slow = [optimizer for optimizer in stepped if _better_form(optimizer)]
    share = evidence.phase_share("update")
    if slow and matters(evidence, share, SMALLEST_SHARE):
        yield Problem(
            site=slow[0].stack[0],
            title=f"{_name(slow[0])} updates one tensor at a time",
            evidence=[f"The update takes {share:.0%} of a step, for {sum(each.tensors for each in slow)} tensors."],
            cost=evidence.cost(share),
            fix=partial(_fuse, evidence, slow),
            expected_gain=share * (0.7 if _better_form(slow[0]) == "fused" else 0.2),
        )


def _name(optimizer: Optimizer) -> str:
    return optimizer.type.rpartition(".")[2]


def _better_form(optimizer: Optimizer) -> str | None:
    if optimizer.fused or not optimizer.dense_floats or not optimizer.type.startswith("torch.optim."):
        return None
    if "fused" in optimizer.accepts and _name(optimizer) in FUSED_ON_EVERY_DEVICE:
        return "fused"
    by_default = optimizer.device != "cpu"
    return "foreach" if "foreach" in optimizer.accepts and not (optimizer.foreach or by_default) else None


def _fuse(evidence: Evidence, optimizers: list[Optimizer]) -> Fix:
    resumes = any(optimizer.state_loaded for optimizer in optimizers) or _loads_optimizer_state(evidence)
    if resumes and not all(optimizer.contiguous for optimizer in optimizers):
        raise Declined("state loaded into a fused optimizer gives wrong updates for a channels-last model")
    changes, forms = [], set()
    for optimizer in {each.stack[0]: each for each in optimizers}.values():
        source, form = evidence.source(optimizer.stack[0]), _better_form(optimizer) or ""
        call = source.call_at(optimizer.stack[0])
        if not (source.qualified(call.func) or "").startswith("torch.optim."):
            raise Declined(f"`{source.code(call.func)}` may build other optimizers, which do not take `{form}`")
        if any(evidence.origins.keyword(optimizer.stack, keyword) for keyword in ("fused", "foreach")):
            raise Declined("the script chooses the optimizer's implementation itself")
        changes += evidence.origins.set_keyword(optimizer.stack, form, "True").edits
        forms.add(form)
    return Fix(
        title=f"Pass {' and '.join(f'`{form}=True`' for form in sorted(forms))} to the optimizer",
        effect="rounding",
        edits=changes,
        took_effect=lambda run: any(each.fused or each.foreach for each in run.optimizers),
        replaces=("channels-last",) if resumes and "fused" in forms else (),
    )


def _loads_optimizer_state(evidence: Evidence) -> bool:
    """Also in code that did not run, such as a `--resume` branch."""
    models = {binding.name for model in evidence.survey.models for binding in model.names}
    return any(
        source.code(call.func).removesuffix(".load_state_dict").removesuffix(".module") not in models
        for source in evidence.project.sources()
        for call in source.calls_to(".load_state_dict", ".load_state")
    )
