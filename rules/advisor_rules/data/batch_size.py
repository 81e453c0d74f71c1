from collections.abc import Iterator
from functools import partial

from advisor.analysis import gpu_work
from advisor.engine import Declined, Evidence, Fix, NotApplicable, NotMeasured, Problem, rule

SMALLEST_SHARE = 0.25
USABLE_MEMORY = 0.8
FACTORS = (4, 2)


@rule("batch-size", "Batches are too small to keep the GPU busy")
def batch_size(evidence: Evidence) -> Iterator[Problem]:
    """Launching a kernel takes the host the same time whatever its size. With small batches the GPU finishes each
    one before the next arrives, so a larger batch would cost little more per step.

    **Fix.** Four or two times the batch size, as far as memory allows, changed where the script sets it. Whole
    epochs are compared. Class: `training`, because there are fewer updates and the learning rate may need tuning.

    **Assumes** that memory grows no faster than the batch. Whatever else reads the same setting gets the new size too.

    **Refused** where batches do not come from one DataLoader, or where epochs cannot be timed.
    """
    if gpu_work.preview_of(evidence):
        raise NotMeasured("only a real GPU shows whether it is kept busy")
    share = gpu_work.launch_bound_share(evidence)
    if not evidence.probed and not evidence.trace.steps:
        raise NotApplicable("the trace has no steps")
    if share < SMALLEST_SHARE:
        return
    peak, capacity = _memory(evidence)
    if factors := [factor for factor in FACTORS if factor * peak <= USABLE_MEMORY * capacity]:
        yield Problem(
            site=gpu_work.forward_site(evidence),
            title="The GPU waits for launches, and has memory to spare",
            evidence=[
                f"It is idle for {share:.0%} of a step because the next kernel has not been launched.",
                f"Tensors take at most {peak / 1e9:.2g} of its {capacity / 1e9:.0f} GB.",
            ],
            cost=evidence.cost(share, is_bound=True),
            fix=partial(_enlarge, evidence, factors),
            advice=f"Try {factors[0]} times the batch size. It changes what is learned: tune the learning rate again.",
        )


def _memory(evidence: Evidence) -> tuple[int, int]:
    if evidence.probed:
        peaks = [trend.peak_bytes for trend in evidence.profile.memory if trend.device != "host"]
        capacity: int | None = evidence.gpu.bytes
    else:
        peaks = [memory.peak_allocated_bytes for memory in evidence.trace.memory if memory.device != "host"]
        capacity = evidence.trace.device.memory_bytes if evidence.trace.device else None
    if not peaks or not capacity:
        raise NotMeasured("the GPU waits for launches, but its memory is unknown: record with `profile_memory=True`")
    return max(peaks), capacity


def _enlarge(evidence: Evidence, factors: list[int]) -> list[Fix]:
    loaders = [loader for loader in evidence.survey.loaders if loader.in_step and loader.stack]
    if len(loaders) != 1 or not (size := loaders[0].batch_size):
        raise Declined("batches do not come from one DataLoader with a `batch_size`")
    if not evidence.plan.regular_epochs:
        raise Declined("steps of different sizes can only be compared by whole epochs, and none could be timed")
    given = evidence.origins.keyword(loaders[0].stack, "batch_size", 1)
    origin = evidence.origins.origin(given, size) if given else None
    if not origin:
        raise Declined("the place that sets the batch size was not found")

    def at(larger: int) -> Fix:
        change = origin.set_to(larger)
        return Fix(
            title=f"Use batches of {larger} instead of {size}",
            effect="training",
            edits=change.edits,
            options=change.options,
            took_effect=lambda run: any(loader.batch_size == larger for loader in run.loaders),
            caveat="An epoch has fewer updates, so the learning rate may need tuning.",
            changes_batches=True,
        )

    return [at(size * factor) for factor in factors]
