"""What a patch must keep, whatever its class. Each function gives what went wrong, or None."""

from itertools import takewhile

from advisor.model.gating import GateRun, LoaderPass


def other_model_keys(before: GateRun, after: GateRun) -> str | None:
    """Also where the job saves nothing, since it may load a checkpoint on another day."""
    old, new = ({key for model in run.models for key in model.keys} for run in (before, after))
    return f"The models' entries differ, such as `{min(old ^ new)}`." if old != new else None


def stops_learning(before: GateRun, after: GateRun) -> str | None:
    if _is_finite(before) and not _is_finite(after):
        return "The loss or the weights are no longer finite."
    if after.leaves_autocast_on and not before.leaves_autocast_on:
        return "Autocast stays on from one step to the next, so it serves stale copies of the weights."
    return None


def _is_finite(run: GateRun) -> bool:
    moves = (moved.update for update in run.updates for moved in update.parameters.values())
    return all(update.is_finite for update in run.updates) and all(not move or move.norm is not None for move in moves)


def other_sampling(before: list[LoaderPass], after: list[LoaderPass]) -> str | None:
    # Passes that cannot be paired are left out. Their batches still have to agree.
    pairs = list(takewhile(lambda pair: pair[0].update == pair[1].update, zip(before, after, strict=False)))
    for old, new in pairs:
        if old.samples != new.samples or old.in_order != new.in_order:
            return "An epoch has other samples, or is no longer shuffled as it was."
        if new.has_duplicates and not old.has_duplicates:
            return "Samples are duplicated within an epoch."
    old_pattern, new_pattern = _pattern(before[: len(pairs)]), _pattern(after[: len(pairs)])
    if len(set(new_pattern)) < len(set(old_pattern)):
        return "Batches repeat that should differ: samples are duplicated, or augmentation or the dataset is frozen."
    if old_pattern != new_pattern:
        return "The same samples came out differently when asked for again, which they did not before."
    return None


def _pattern(passes: list[LoaderPass]) -> list[int]:
    """Which of the batches that were made from the same samples are equal."""
    digests = [digest for each in passes for digest in each.repeats]
    return [digests.index(digest) for digest in digests]
