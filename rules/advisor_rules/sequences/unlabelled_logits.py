from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import NeverPasses, NeverUses, frameworks, variables
from advisor.analysis.taped import CASTS, VIEWS, Taped
from advisor.engine import Declined, Edit, Evidence, Fix, NotApplicable, Problem, rule
from advisor.patching import Source, argument, edits, literal_key, method_name
from advisor_rules.sequences._positions import Head, Positions
from advisor_rules.sequences._shares import SMALLEST_SHARE, model_share, spare_columns, wasteful_inputs
from advisor_rules.sequences._trainer import trainer_call

MOST_LABELLED = 0.5
SHAPING = {*VIEWS, *CASTS, "add", "mul", "div", "masked_fill", "cat", "stack"}
SCORING = ("entropy", "softmax", "logsumexp", "loss", "gather", "sigmoid")
PICKS = ("topk", "sort", "argsort", "kthvalue", "quantile")
HELPER = '''\
def {name}(labels):
    """Arguments with which a causal language model computes logits only where a label follows."""
    targets = labels.roll(-1, 1)
    targets[:, -1] = -100
'''
SELECTIONS = {
    "positions": "    keep = targets != -100\n    return {{{keep}: keep, {shifted}: targets[keep]}}",
    "columns": "    keep = (targets != -100).any(0).nonzero()[:, 0]\n"
    "    return {{{keep}: keep, {shifted}: targets[:, keep].contiguous()}}",
}
TRAINER = """\
class {name}({base}):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        needs_all_logits = return_outputs or self.label_smoother or self.compute_loss_func or self.args.n_gpu > 1
        extra = {{}} if needs_all_logits else {helper}(inputs[{labels}])
        return super().compute_loss(model, {{**inputs, **extra}}, return_outputs, **kwargs)"""


@rule("unlabelled-logits", "Logits are computed where there is no label", needs=[Positions.name, "tape"])
def unlabelled_logits(evidence: Evidence) -> Iterator[Problem]:
    """The last layer of a language model scores the whole vocabulary at every position, and is often its largest.
    Where the loss ignores a position, as in a prompt or an unmasked token, those scores are thrown away.

    **Found** in any model, from the gradient of its logits: it is exactly zero at more than half of the positions.
    Columns that `padding` would remove do not count, and neither does a loss that picks its positions by their scores.

    **Fix.** A Hugging Face causal language model is called with `logits_to_keep` and `shift_labels`. The call still
    goes through PEFT, Accelerate and DDP. The `Trainer` gets a subclass that does so in training only. Class:
    `rounding`.

    **Assumes** that no line, run or not, passes those keywords itself, uses `DataParallel` or hooks a layer's output.

    **Refused** for other models, and where anything but the loss is read from the call's result.
    """
    seen = evidence.collected(Positions.name)
    heads: list[Head] = [
        head for head in seen.heads if head.rows and head.stack and len(head.shape) + bool(seen.inputs) > 2
    ]
    if not heads:
        raise NotApplicable("no model was trained to score many classes")
    for head in (each for each in heads if each.selects or _are_logits(evidence, each)):
        padded = (each for each in wasteful_inputs(evidence) if not each.reaches_loss)
        in_use = 1 - max(map(spare_columns, padded), default=0)
        labelled = head.rows_with_gradient / head.rows
        share = model_share(evidence) * head.work_share * (in_use - labelled)
        if labelled <= MOST_LABELLED * in_use and share >= SMALLEST_SHARE * in_use:
            yield Problem(
                site=head.stack[0],
                title=f"Logits are computed for every position, and the loss uses {labelled:.0%} of them",
                evidence=[
                    f"The logits have the shape {head.shape}, and take {head.work_share:.0%} of the multiplications"
                    " in the model's layers.",
                    f"Their gradient was exactly 0 at {head.rows - head.rows_with_gradient:,} of {head.rows:,}"
                    " positions.",
                ],
                cost=evidence.cost(share, is_bound=True),
                fix=partial(_select, evidence, head),
                advice="Pick the hidden states that have a label before the last layer, as in"
                " `head(hidden[labels != ignored])`, and give the loss the same labels.",
                expected_gain=0.8 * share,
            )


def _are_logits(evidence: Evidence, head: Head) -> bool:
    """A wide layer that feeds an activation is no head. A loss on the hardest positions needs all their logits."""
    taped = Taped(evidence)
    layers = (each for each in taped.calls if each.name == "linear" and each.output and each.output.shape == head.shape)
    ends = [end for each in layers for end in taped.onward(each, lambda call: call.name in SHAPING)[1]]
    if ends and not any(word in end.name for end in ends for word in SCORING):
        return False
    return not any(each.name in PICKS and each.calls_in_steps for each in evidence.survey.operations)


def _select(evidence: Evidence, head: Head) -> Fix:
    if not head.selects:
        raise Declined("the model is not a Hugging Face causal language model that takes `logits_to_keep`")
    if evidence.plan.compiles:
        raise Declined("the model is compiled, and each new number of labels may compile it again")
    by_trainer = frameworks.named(evidence, "transformers") and len(_model_calls(evidence, head)) == 0
    source, call = trainer_call(evidence) if by_trainer else _own_call(evidence, head)
    name = source.unused_name("logits_at_labels")
    helper = (HELPER + SELECTIONS[head.selects]).format(
        name=name, keep=source.quoted("logits_to_keep"), shifted=source.quoted("shift_labels")
    )
    return Fix(
        title="Compute logits only where there is a label",
        effect="rounding",
        edits=(_in_trainer if by_trainer else _in_call)(source, call, name, helper),
        caveat="It relies on the installed version of `transformers`, or a later one.",
        replaces=("compile",),
        assumes=[
            NeverPasses("logits_to_keep", "the patch passes too"),
            NeverPasses("shift_labels", "the patch passes too"),
            NeverUses(("torch.nn.DataParallel",), "would split the chosen labels wrongly"),
            NeverUses((".register_forward_hook",), "may read the logits"),
        ],
    )


def _model_calls(evidence: Evidence, head: Head) -> list[cst.Call]:
    found = evidence.source(head.stack[0]).expressions_at(head.stack[0])
    return [each for each in found if isinstance(each, cst.Call) and method_name(each) != "train"]


def _own_call(evidence: Evidence, head: Head) -> tuple[Source, cst.Call]:
    source = evidence.source(head.stack[0])
    return source, source.call_at(head.stack[0])


def _in_trainer(source: Source, call: cst.Call, helper_name: str, helper: str) -> list[Edit]:
    if source.qualified(call.func) != "transformers.Trainer":
        raise Declined("the trainer is a subclass, which may read the logits")
    base = source.code(call.func)
    imports = (each for each in source.find(cst.ImportAlias) if source.has_name(base.partition(".")[0], within=each))
    if any(source.scope(each) is not source.module for each in imports):
        raise Declined(f"`{base}` is not imported at the top of {source.file}")
    name = source.unused_name("LabelledLogitsTrainer")
    subclass = TRAINER.format(name=name, base=base, helper=helper_name, labels=source.quoted("labels"))
    return [*edits.define_before(source, call, f"{helper}\n\n\n{subclass}"), *edits.replace(source, call.func, name)]


def _in_call(source: Source, call: cst.Call, helper_name: str, helper: str) -> list[Edit]:
    for use in _uses(source, call):
        if not _takes_the_loss(source, use):
            raise Declined(f"{source.site(use)} may read more of the model's result than its loss")
    spreads = [arg.value for arg in call.args if arg.star == "**"]
    given = argument(call, "labels")
    holder = given.value if given else spreads[0] if len(spreads) == 1 else None
    if not holder or any(method_name(each) not in ("to", "cuda", "long") for each in source.find(cst.Call, holder)):
        raise Declined("the labels that the model gets have no name")
    labels = source.code(holder) if given else f"{edits.operand(source, holder)}[{source.quoted('labels')}]"
    extra = edits.append_item(source, call.args[-1], f"**{helper_name}({labels})")
    return [*edits.define_before(source, call, helper), *extra]


def _uses(source: Source, call: cst.Call) -> list[cst.BaseExpression]:
    name = variables.assigned_name(source.parent(call))
    if not name:
        return [call]
    return variables.readers(source, source.statement(call), name)


def _takes_the_loss(source: Source, result: cst.BaseExpression) -> bool:
    parent = source.parent(result)
    if isinstance(parent, cst.Subscript) and isinstance(index := parent.slice[0].slice, cst.Index):
        return literal_key(index.value) in ("loss", "0")
    return isinstance(parent, cst.Attribute) and parent.attr.value == "loss"
