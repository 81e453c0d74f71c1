from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from advisor.analysis import Assumption, NeverUses, frameworks, models
from advisor.analysis.memory import NOTABLE_SHARE, TRAINING, Relief, in_words
from advisor.engine import Evidence, Fix, Problem, rule
from advisor.model.weighing import Block
from advisor.patching import Rewrite, edits
from advisor_rules.memory import _checkpointing
from advisor_rules.memory._blocks import Blocks
from advisor_rules.memory._side_effects import refuse_side_effects

SECOND_PASS = 0.33
"""What running all layers again adds to a step."""
MOST_ALTERNATIVES = 8
COPYING = ("torch.nn.DataParallel", "torch.jit.script", "torch.jit.trace", "torch.fx", "torch.export")


@rule("checkpoint-blocks", "Activations are kept that could be computed again")
def checkpoint_blocks(evidence: Evidence) -> Iterator[Problem]:
    """Each block of a deep model keeps its activations until the backward pass. A checkpointed block keeps only its
    input, and runs a second time when its gradient is needed. That works where micro-batches do not, as with BatchNorm
    or a contrastive loss.

    **Found** in a job that is over its memory limit, from what each module keeps.

    **Fix.** Checkpoint as few blocks as it takes, since each costs a second pass. That pass leaves BatchNorm's
    statistics alone, and repeats dropout's draws. A flat `nn.Sequential` is cut into segments. A Hugging Face model
    gets its own switch, for all its layers. Class: `rounding`.

    **Assumes** that no line, run or not, hooks a layer's forward pass, or copies the model with `DataParallel` or
    TorchScript.

    **Refused** where a block's `forward` writes to the block, since it would do so twice, and where a library's
    model is saved whole.
    """
    overweight = evidence.overweight
    working = overweight.working_bytes(TRAINING)
    for index, model in enumerate(overweight.weighing.models if overweight.is_tight(TRAINING) else ()):
        blocks = Blocks([each for each in overweight.weighing.blocks if each.model == index])
        if (saved := blocks.saved_bytes(blocks.chosen)) > NOTABLE_SHARE * working:
            largest = max(blocks.chosen, key=lambda each: each.kept_bytes)
            size, most = (in_words(each * overweight.scale) for each in (saved, largest.kept_bytes))
            yield Problem(
                site=model.names[0].site if model.names else evidence.step_site,
                title=f"The blocks of `{model.type}` keep {size} that could be computed again",
                evidence=[f"The largest, `{largest.path or model.type}`, keeps {most}."],
                cost=overweight.cost(saved),
                fix=partial(_checkpoint, evidence, index, blocks, working),
                advice="Wrap the largest blocks in `torch.utils.checkpoint`. BatchNorm then updates twice.",
            )


def _checkpoint(evidence: Evidence, index: int, blocks: Blocks, working: int) -> list[Fix]:
    def relief(chosen: list[Block]) -> Relief:
        repeated = sum(each.kept_bytes for each in chosen) / blocks.kept_bytes
        return Relief(TRAINING, min(1, blocks.saved_bytes(chosen) / working), slows=SECOND_PASS * min(1, repeated))

    if evidence.overweight.weighing.models[index].can_checkpoint_itself and not blocks.has_batch_norm:
        change = _own_switch(evidence, index)
        title = "Switch the model's gradient checkpointing on"
        return [Fix(title, "rounding", change.edits, change.options, relief=relief(blocks.chosen))]
    refuse_side_effects(evidence, blocks.inside_chosen)
    stride = -(-len(blocks.chosen) // MOST_ALTERNATIVES)
    counts = sorted({*range(stride, len(blocks.chosen), stride), len(blocks.chosen)})
    assumes: list[Assumption] = [
        NeverUses(COPYING, "does not follow a `forward` that was replaced"),
        NeverUses((".register_forward_hook", ".register_forward_pre_hook"), "would be called in the second pass too"),
    ]
    fixes = (_checkpointing.fix_for(evidence, index, blocks, blocks.chosen[:count]) for count in counts)
    return [
        replace(fix, relief=relief(blocks.chosen[:n]), assumes=assumes) for n, fix in zip(counts, fixes, strict=True)
    ]


def _own_switch(evidence: Evidence, index: int) -> Rewrite:
    if trainer := frameworks.named(evidence, "transformers"):
        return frameworks.set_option(evidence, trainer, "gradient_checkpointing", True)
    home = models.home_of(evidence, evidence.overweight.weighing.models[index])
    options = f"{{{home.source.quoted('use_reentrant')}: False}}"
    code = f"{home.name}.gradient_checkpointing_enable(gradient_checkpointing_kwargs={options})"
    return Rewrite(edits.insert_before(home.source, home.first_use, models.set_up(evidence, home, code)))
