from collections.abc import Iterator
from functools import partial
from math import log2

import libcst as cst

from advisor.analysis import Assumption, NeverUses, frameworks, variables
from advisor.analysis.memory import TRAINING, Relief, in_words, part_sizes
from advisor.engine import Declined, Evidence, Fix, Problem, Site, rule
from advisor.model.weighing import WeighedLoss
from advisor_rules.memory._accumulation import Accumulation
from advisor_rules.memory._heap import with_a_tight_heap
from advisor_rules.memory._side_effects import refuse_side_effects
from advisor_rules.memory._trainer_parts import TrainerParts

PRICE_OF_HALVING = 0.01
MIXING = (
    *(f"torch.nn.{name}" for name in ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm")),
    "torch.nn.functional.batch_norm",
)
HOOKS = (
    *(".register_hook", ".register_post_accumulate_grad_hook"),
    *(".register_forward_hook", ".register_backward_hook", ".register_full_backward_hook"),
)


@rule("micro-batches", "The whole batch goes through the model at once")
def micro_batches(evidence: Evidence) -> Iterator[Problem]:
    """A training step keeps every layer's activations for the whole batch until the backward pass. The gradient of a
    mean is the sum of the gradients of its parts, so the batch can go through in parts, with one update at the end.

    **Found** in a job that is over its memory limit, where activations hold much of the peak.

    **Fix.** A loop around the lines from the model's call to the backward pass. Each part is weighted by its share of
    the rows, or of the labels where the loss ignores some. A sum that is divided by a count, such as a mask's, is
    divided by the whole batch's count. Clipping, the scheduler and the update still run once for each batch.
    The Hugging Face Trainer gets a small subclass, if the model divides its loss by the Trainer's count of labels.
    Class: `rounding`, or `random-stream` where the step draws random numbers, as dropout does.

    **Assumes** that the loss is made of means or of sums, which the probe reads from its graph, and that no layer mixes
    the samples of a batch, which the gate tests.

    **Refused** with BatchNorm, with a mean that has class weights or is over a selection, with hooks or a
    `forward` that writes to its module, with several ranks, and where Lightning runs the backward pass.
    """
    overweight = evidence.overweight
    working = overweight.working_bytes(TRAINING)
    for loss in overweight.weighing.losses if overweight.is_tight(TRAINING) else ():
        if loss.rows > 1 and overweight.is_notable(working):
            yield Problem(
                site=loss.site,
                title=f"Activations and temporaries of one batch take {in_words(working * overweight.scale)}",
                evidence=[f"They are held for all {round(loss.rows * overweight.scale)} rows of a batch at once."],
                cost=overweight.cost(working),
                fix=partial(_accumulate, evidence, loss),
                advice="Run the batch in parts and add up their gradients, if no sample's loss depends on the others.",
            )


def _accumulate(evidence: Evidence, loss: WeighedLoss) -> list[Fix]:
    if loss.uses_batch_statistics:
        raise Declined("BatchNorm would see other statistics in a part of the batch")
    if evidence.settings.world_size > 1:
        raise Declined("each part would exchange its gradients with the other ranks")
    rewrite = TrainerParts(evidence, loss) if frameworks.named(evidence, "transformers") else _loop(evidence, loss)
    refuse_side_effects(evidence, evidence.overweight.weighing.blocks)
    assumes: list[Assumption] = [
        NeverUses(MIXING, "may be switched to train mode, and then mixes the samples of a batch"),
        NeverUses(HOOKS, "would see each part by itself"),
    ]
    rows = loss.rows * evidence.overweight.scale
    fixes = [
        Fix(
            title=f"Run each batch in parts of {size}",
            effect="random-stream" if loss.draws else "rounding",
            edits=rewrite.edits(size),
            relief=Relief(TRAINING, share=1 - size / rows, slows=PRICE_OF_HALVING * log2(rows / size)),
            assumes=assumes,
        )
        for size in part_sizes(loss.rows)
    ]
    return with_a_tight_heap(evidence, fixes)


def _loop(evidence: Evidence, loss: WeighedLoss) -> Accumulation:
    loop = Accumulation(evidence, loss)
    if loss.ignoring and not loss.ignoring.labels:
        raise Declined("the loss leaves out some labels, and they cannot be counted where the backward pass starts")
    if loop.is_weighted and not (loss.ignoring or loss.is_a_sum) and (place := _mention_of_ignored_labels(evidence)):
        raise Declined(f"{place} may mark labels as ignored, which no batch that was run had")
    return loop


def _mention_of_ignored_labels(evidence: Evidence) -> Site | None:
    numbers = ((source, node) for source in evidence.project.sources() for node in source.find(cst.UnaryOperation))
    return next((source.site(node) for source, node in numbers if variables.number(source, node) == -100), None)
