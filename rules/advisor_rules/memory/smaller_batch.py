from collections.abc import Iterator
from functools import partial

from advisor.analysis.memory import TRAINING, Relief, in_words, part_sizes
from advisor.engine import Declined, Evidence, Fix, Problem, rule


@rule("smaller-batch", "A smaller batch would fit")
def smaller_batch(evidence: Evidence) -> Iterator[Problem]:
    """Activations grow with the batch, so a smaller batch is the plainest way to fit. It also changes what is learned,
    and is tried only where no fix that keeps the result was enough.

    **Fix.** The largest power of two that fits, changed where the script sets the batch size. Class: `training`.

    **Assumes** nothing. Whatever else reads the same setting gets the new size too.

    **Refused** where batches do not come from one DataLoader.
    """
    overweight = evidence.overweight
    loaders = [loader for loader in evidence.survey.loaders if loader.in_step and loader.stack and loader.batch_size]
    if len(loaders) != 1 or not overweight.is_tight(TRAINING):
        return
    full = (overweight.weighing.batch_sizes or [loaders[0].batch_size or 1])[0]
    reliefs = {size: Relief(TRAINING, share=1 - size / full) for size in part_sizes(full)}
    if fitting := {s: r for s, r in reliefs.items() if overweight.expected_bytes([r]) < overweight.limit_bytes}:
        working = overweight.working_bytes(TRAINING)
        yield Problem(
            site=loaders[0].stack[0],
            title=f"Batches of {max(fitting)} would probably fit, where those of {full} do not",
            evidence=[f"About {in_words(working * overweight.scale)} of the peak grows with the batch."],
            cost=overweight.cost(working * fitting[max(fitting)].share),
            fix=partial(_reduce, evidence, full, fitting),
            advice="A smaller batch changes what is learned: tune the learning rate again.",
            expected_gain=-1,
        )


def _reduce(evidence: Evidence, full: int, sizes: dict[int, Relief]) -> list[Fix]:
    loader = next(each for each in evidence.survey.loaders if each.in_step and each.stack and each.batch_size)
    keyword = ("per_device_train_batch_size", None) if loader.by_trainer else ("batch_size", 1)
    given = evidence.origins.keyword(loader.stack, *keyword)
    origin = evidence.origins.origin(given, full) if given else None
    if not origin:
        raise Declined("the place that sets the batch size was not found")
    changes = {size: origin.set_to(size) for size in sizes}
    return [
        Fix(
            title=f"Use batches of {size} instead of {full}",
            effect="training",
            edits=change.edits,
            options=change.options,
            caveat="An epoch has more updates, so the learning rate may need tuning.",
            changes_batches=True,
            relief=sizes[size],
        )
        for size, change in changes.items()
    ]
