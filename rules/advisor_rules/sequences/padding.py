from collections.abc import Iterator
from functools import partial
from statistics import fmean

from advisor.analysis import gpu_work
from advisor.engine import Declined, Evidence, Fix, NotApplicable, Problem, Site, rule
from advisor_rules.sequences import _tokenizers, _trimming
from advisor_rules.sequences._positions import Padded, Positions
from advisor_rules.sequences._shares import model_share, spare_columns, wasteful_inputs

ADVICE = (
    "Pad each batch only to its longest row: in the collate function, or by cutting the empty columns off the tokens,"
    " their mask and their labels before the model is called."
)


@rule("padding", "Batches are padded far beyond their longest row", needs=[Positions.name])
def padding(evidence: Evidence) -> Iterator[Problem]:
    """A model does the same work for a padded position as for a real one, and a mask then throws the result away.
    Columns that hold nothing but padding can be left out of a batch.

    **Found** from the batches themselves: a quarter or more of the columns are empty, and either an attention mask
    hides them or their gradient is exactly zero.

    **Fix.** A Hugging Face tokenizer in a collate function gets `padding="longest"`. Under the `Trainer`, padding
    moves from the tokenizer to a collator, or the collator cuts each batch. Elsewhere the step cuts its tensors after
    the last column in use, which it works out for each batch, so a long sample stays whole. Class: `rounding`, or
    `random-stream` with dropout, whose masks get another shape.

    **Refused** where the padding gets a gradient, as with a mean over all positions or a recurrent net's last state,
    and where new shapes cost time: in a compiled model, and for convolutions under cuDNN's benchmark. The gate refuses
    a script whose result depends on the width in another way.
    """
    seen = evidence.collected(Positions.name)
    if not seen.inputs:
        raise NotApplicable("no model is given rows of tokens or a mask")
    by_cause: dict[tuple[str, int], list[Padded]] = {}
    for padded in wasteful_inputs(evidence):
        site = _cause(evidence, padded)
        by_cause.setdefault((site.file, site.line), []).append(padded)
    for (file, line), inputs in by_cause.items():
        padded = inputs[0]
        share = model_share(evidence) * padded.work_share * spare_columns(padded)
        yield Problem(
            site=Site(file=file, line=line),
            title=f"{1 - sum(padded.mean_lengths) / sum(padded.widths):.0%} of the positions in a batch are padding",
            evidence=[
                f"The {len(padded.widths)} batches seen at {padded.stack[0]} are {fmean(padded.widths):.0f} wide on"
                f" average. A row has {fmean(padded.mean_lengths):.0f} positions in use, and a batch's longest"
                f" {fmean(padded.longest):.0f}, so {spare_columns(padded):.0%} of the columns are empty.",
                _why(padded),
            ],
            cost=evidence.cost(share, is_bound=True),
            fix=partial(_shorten, evidence, inputs, seen.draws),
            advice=ADVICE + " Keep the padding out of the loss first, which changes what is learned."
            if padded.reaches_loss
            else ADVICE,
            expected_gain=0.8 * share,
        )


def _why(padded: Padded) -> str:
    if padded.reaches_loss is False:
        return "The model computes them all, and the gradient at every padded position is exactly 0."
    return f"The model computes them all, and `{padded.name}` hides them from attention."


def _cause(evidence: Evidence, padded: Padded) -> Site:
    if calls := _tokenizers.padding_to_the_limit(evidence):
        return calls[0].site
    cut = _trimming.find_cut(evidence, padded)
    return cut.site if cut else padded.stack[0]


def _shorten(evidence: Evidence, inputs: list[Padded], draws: bool) -> Fix:
    if any(each.reaches_loss for each in inputs):
        raise Declined("the padded positions get a gradient, so the result depends on how many there are")
    if evidence.plan.compiles:
        raise Declined("the model is compiled, and each new width may compile it again: pad to a few fixed widths")
    if evidence.settings.cudnn_benchmark and gpu_work.layers(evidence) & gpu_work.CONVOLUTIONS:
        raise Declined("cuDNN's benchmark would search again for each new width")
    changes = _tokenizers.pad_each_batch(evidence, inputs[0]) or _trimming.cut_in_step(evidence, inputs)
    return Fix(
        title="Pad each batch only to its longest row",
        effect="random-stream" if draws else "rounding",
        edits=changes,
        caveat="Batches get different widths. The gain depends on how long the longest row of a batch is in your data.",
        touches_output=True,
        replaces=("compile", "cudnn-benchmark"),
    )
