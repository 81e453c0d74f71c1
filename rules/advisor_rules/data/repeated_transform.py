import math
from collections.abc import Iterator
from functools import partial
from itertools import takewhile

import libcst as cst

from advisor.analysis import Assumption, DrawsAsSeen, is_loader, is_random, require
from advisor.analysis.variables import assigned_name, only_part
from advisor.engine import Declined, Edit, Evidence, Fix, NotApplicable, Problem, rule
from advisor.model.recording import Dataset, Fetch, Loader, Stage
from advisor.patching import Rewrite, Source, argument, edits
from advisor_rules.data import _cache_code, _workers
from advisor_rules.data._datasets import (
    breakdown,
    built_by_the_same_call,
    has_unseen_choice,
    is_built_repeatedly,
    methods_of,
    seen_to_change,
    spelled,
    stays_as_built,
    waits_on_io,
    what_is_fetched,
)

SMALLEST_SHARE = 0.04
SMALLEST_SIDE_SHARE = 0.01
MEMORY_SHARE = 0.2
LEAST_LIMIT_MEBIBYTES = 128


@rule("repeated-transform", "The same samples are prepared again in every epoch")
def repeated_transform(evidence: Evidence) -> Iterator[Problem]:
    """A loader fetches, transforms and collates one sample at a time, in Python, and does it all again in the next
    epoch. Where that work has no randomness, it can be done once and whole batches cut from the result.

    **Fix.** A small class in your file that caches the samples, or only the transforms before the first random one,
    or fetches whole batches from a `TensorDataset`. Filling the cache is a one-off cost, and is counted against the
    length of the job. Class: `exact`.

    **Assumes** that no line changes what the dataset reads once the loader is built, and that no random draw in it
    hangs on a condition. The size is not assumed: the class measures the dataset that it is given, and reads a larger
    one uncached.

    **Refused** when the dataset changes while training or as it is read, and when another option of the script
    would build another dataset or transform. Also when the loader is rebuilt, has its own `collate_fn` or its
    `.dataset` is used for more than its length, and when the cache would take over a fifth of the machine's memory.
    Data that is slow because of I/O is left to `loader-stall`.
    """
    loaders = [loader for loader in evidence.survey.loaders if loader.batches and loader.stack]
    if not loaders:
        raise NotApplicable("the script runs no DataLoader of its own")
    shares = [(loader, _avoidable_share(evidence, loader)) for loader in loaders]
    repeating = [loader for loader, share in sorted(shares, key=lambda each: -each[1]) if share >= SMALLEST_SIDE_SHARE]
    share = min(1.0, sum(share for _, share in shares if share >= SMALLEST_SIDE_SHARE))
    if share >= SMALLEST_SHARE:
        yield Problem(
            site=repeating[0].stack[0],
            title="Samples are fetched one by one, with the same result each time",
            evidence=[f"Work that never changes takes about {share:.0%} of the time.", *breakdown(repeating[0])],
            cost=evidence.cost(share),
            fix=partial(_fix, evidence, repeating),
        )


def _avoidable_share(evidence: Evidence, loader: Loader) -> float:
    plan, dataset = evidence.plan, loader.dataset
    fetch, loop = dataset.fetch if dataset else None, plan.loops.get(plan.step if loader.in_step else loader.loop or "")
    if not dataset or not fetch or not loop or waits_on_io(fetch) or _is_cached(evidence, loader):
        return 0.0
    if not _is_tensors(loader) and not _is_revisited(evidence, loader, fetch):
        return 0.0
    whole = fetch.batch_seconds(loader.batch_size)
    constant = (
        whole if fetch.deterministic else sum(stage.seconds for stage in _prefix(fetch)) * (loader.batch_size or 1)
    )
    # Workers hide the work on a GPU, but on a CPU they take it from the model's cores.
    hidden = loader.workers and evidence.on_cpu and (evidence.environment.cores or 1) <= evidence.settings.threads
    seconds = max(loop.data_seconds, whole if hidden else 0) * min(1.0, constant / whole)
    if plan.epoch_seconds and loop.length:
        return seconds * loop.length / plan.epoch_seconds
    return seconds / loop.seconds if loader.in_step else 0.0


def _is_revisited(evidence: Evidence, loader: Loader, fetch: Fetch) -> bool:
    plan = evidence.plan
    if loader.in_step and plan.job_steps:
        return plan.job_steps * (loader.batch_size or 1) > 1.5 * fetch.length
    return plan.epochs != 1


def _is_tensors(loader: Loader) -> bool:
    return loader.dataset_type == "torch.utils.data.dataset.TensorDataset"


def _is_one_array(loader: Loader) -> bool:
    """Whether the transforms can run on all images at once."""
    dataset = loader.dataset
    if loader.dataset_type not in _cache_code.TO_CHANNELS_FIRST or not dataset or not dataset.fetch:
        return False
    stages = [stage.name.rpartition(".")[2] for stage in dataset.fetch.stages] or ["ToTensor"]
    parts = {
        name.rpartition(".")[2]
        for name in dataset.types
        if not name.startswith(("builtins.", "pathlib.", "collections."))
    }
    known = {loader.dataset_type.rpartition(".")[2], "StandardTransform", "Compose", "Normalize", "Tensor", "ndarray"}
    return parts - known == {"ToTensor"} and "builtins.function" not in dataset.types and stages[0] == "ToTensor"


def _is_cached(evidence: Evidence, loader: Loader) -> bool:
    is_ours = loader.dataset_type.rstrip("_").endswith(_cache_code.NAMES)
    return is_ours or bool(methods_of(evidence, loader, "__getitems__"))


def _prefix(fetch: Fetch) -> list[Stage]:
    return list(takewhile(lambda stage: stage.deterministic, fetch.stages))


def _fix(evidence: Evidence, loaders: list[Loader]) -> Fix:
    change, start_seconds, room, whole = Rewrite(), 0.0, MEMORY_SHARE * (evidence.environment.memory_bytes or 0), False
    limit, classes = _limit_mebibytes(evidence, loaders, room), list[Edit]()
    assumes: list[Assumption] = []
    for site in dict.fromkeys(each.stack[0] for each in loaders):
        loader = next(each for each in loaders if each.stack[0] == site)
        twins = [(each, _fetch_of(each)) for each in built_by_the_same_call(evidence, loader)]
        try:
            size = _cache_bytes_if_safe(evidence, twins)
            require(evidence.program, own := [each for twin, _ in twins for each in _assumptions(evidence, twin)])
            if size > room:
                raise Declined(f"the cache would take {size / 10**9:.1f} GB")
            definition, use = _cache(evidence, *twins[0], loaders, limit)
        except Declined:
            if loader is loaders[0]:
                raise
            continue
        change += Rewrite(definition) + use
        assumes += own
        classes += [edit for edit in definition if edit.kind != "import"]
        room, whole = room - size, whole or twins[0][1].deterministic
        start_seconds += sum(
            f.length * f.seconds for each, f in twins if not _is_tensors(each) and not _is_one_array(each)
        )
    return Fix(
        title="Fetch whole batches" if all(map(_is_tensors, loaders)) else "Prepare the samples once, and keep them",
        effect="random-stream" if any(loader.workers for loader in loaders) else "exact",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: any(each.dataset_type.rstrip("_").endswith(_cache_code.NAMES) for each in run.loaders),
        start_seconds=start_seconds,
        caveat=None if all(map(_is_tensors, loaders)) else _caveat(loaders, limit),
        precautions=classes,
        assumes=assumes,
        replaces=("loader-stall",) if whole and not loaders[0].workers else (),
    )


def _assumptions(evidence: Evidence, loader: Loader) -> list[Assumption]:
    if _is_tensors(loader):
        return []  # nothing is kept
    datasets = (each.dataset for each in evidence.survey.loaders if each.dataset)
    seen = frozenset(name.rpartition(".")[2] for each in datasets for name in each.types)
    unchanged = stays_as_built(evidence, loader)
    return [unchanged, DrawsAsSeen(unchanged.dataset, seen)]


def _limit_mebibytes(evidence: Evidence, loaders: list[Loader], room: float) -> int:
    """The most that the patched script keeps of a dataset: a round figure above what the probed ones need."""
    twins = (each for loader in loaders for each in built_by_the_same_call(evidence, loader))
    fetches = [(each, each.dataset.fetch) for each in twins if each.dataset and each.dataset.fetch]
    sizes = [(_cache_bytes(each, f), f) for each, f in fetches if f.deterministic or _prefix(f)]
    kept = max((size / (2 if f.deterministic else 1) for size, f in sizes if size <= room), default=0)
    return max(LEAST_LIMIT_MEBIBYTES, 1 << math.ceil(1.1 * kept / 2**20).bit_length())


def _caveat(loaders: list[Loader], limit: int) -> str:
    slower = ", and without workers" if any(loader.workers for loader in loaders) else ""
    return (
        f"A dataset of over {limit} MiB is read uncached{slower}: raise `most_bytes` if you have the memory. "
        "A random transform that you add later would be cached too."
    )


def _fetch_of(loader: Loader) -> Fetch:
    if not loader.dataset or not loader.dataset.fetch:
        raise Declined("the same call builds a loader whose dataset could not be examined")
    return loader.dataset.fetch


def _cache_bytes_if_safe(evidence: Evidence, twins: list[tuple[Loader, Fetch]]) -> int:
    forms = {(each.dataset_type, _is_one_array(each), f.deterministic, f.layout, len(_prefix(f))) for each, f in twins}
    if len(forms) > 1:
        raise Declined("one call builds loaders that would need different caches")
    for loader, fetch in twins:
        assert loader.dataset
        _refuse_unsafe(evidence, loader, loader.dataset, fetch)
    return sum(_cache_bytes(*twin) for twin in twins)


def _cache_bytes(loader: Loader, fetch: Fetch) -> int:
    if _is_tensors(loader):
        return 0
    return fetch.length * (2 * (fetch.bytes or 0) if fetch.deterministic else _prefix(fetch)[-1].bytes or 10**9)


def _refuse_unsafe(evidence: Evidence, loader: Loader, dataset: Dataset, fetch: Fetch) -> None:
    if is_built_repeatedly(evidence, loader) and not _is_tensors(loader):
        raise Declined("the loader is built again and again, and so would the cache be")
    if has_unseen_choice(evidence):
        raise Declined("other options of the script build another dataset or transform, which may be random")
    if fetch.changes:
        raise Declined(f"fetching changes {spelled(fetch.changes[0])}")
    if not _is_tensors(loader) and (reason := seen_to_change(dataset)):
        raise Declined(reason)
    if fetch.deterministic and loader.batch_size == 1 and not _is_tensors(loader):
        raise Declined("samples that come one at a time may differ in shape, and could not be stacked")
    if fetch.deterministic and not (loader.default_collate and fetch.layout and loader.batch_size):
        raise Declined("its batches are not plain stacks of tensors")
    if not fetch.deterministic:
        later = fetch.stages[len(_prefix(fetch)) :]
        plain = all(stage.name.startswith("torchvision.") and not stage.in_place for stage in later)
        from_torchvision = loader.dataset_type.startswith("torchvision.datasets.")
        if not (plain and ".transform" in dataset.held and (from_torchvision or _only_transforms(evidence, loader))):
            raise Declined("the dataset does more than apply torchvision transforms that leave their input alone")
    _refuse_reaching_in(evidence)


def _refuse_reaching_in(evidence: Evidence) -> None:
    program = evidence.program
    for use in program.uses("dataset"):
        user = use.source.parent(use.node)
        call = use.source.parent(user) if isinstance(user, cst.Arg) else None
        in_length = isinstance(call, cst.Call) and use.source.qualified(call.func) == "len"
        reaches_in = isinstance(user, cst.Subscript) or (
            isinstance(user, cst.Attribute) and user.attr.value not in dir(str)
        )
        is_option = any(option.name == "dataset" for option in evidence.survey.options) and not reaches_in
        of_a_loader = any(map(is_loader, use.owners)) or (program.is_foreign(use.owners) and not is_option)
        if of_a_loader and not in_length:
            raise Declined(f"{use.site} uses the loader's dataset, which the cache would stand in for")


def _only_transforms(evidence: Evidence, loader: Loader) -> bool:
    """Whether `__getitem__` returns the transform's result first, untouched, and draws nothing itself."""
    methods, code = methods_of(evidence, loader, "__getitem__"), what_is_fetched(evidence, loader).code
    if not methods or any(is_random(call.name) and call in code for call in evidence.program.library_calls):
        return False
    source, method = methods[0]
    calls, returns = source.calls_to("self.transform", within=method), source.find(cst.Return, method)
    if len(calls) != 1 or len(returns) != 1 or not isinstance(returns[0].value, cst.Tuple):
        return False
    first = returns[0].value.elements[0].value
    return first is calls[0] or _comes_straight_from(source, first, calls[0])


def _comes_straight_from(source: Source, returned: cst.BaseExpression, call: cst.Call) -> bool:
    assignment = only_part(source.statement(call))
    if not (isinstance(assignment, cst.Assign) and assignment.value is call):
        return False
    later = [each for each in source.find(cst.Name, source.scope(call)) if source.span(each) > source.span(call)]
    same = [
        each
        for each in later
        if each.value == assigned_name(assignment) and source.span(each)[0] >= source.span(call)[1]
    ]
    return same == [returned]


def _cache(
    evidence: Evidence, loader: Loader, fetch: Fetch, loaders: list[Loader], limit: int
) -> tuple[list[Edit], Rewrite]:
    """The definition of the cache's class, and its use."""
    source = evidence.source(loader.stack[0])
    call = source.call_at(loader.stack[0])
    given = argument(call, "dataset", 0)
    if not given or not (source.qualified(call.func) or "").startswith("torch.utils.data."):
        raise Declined("the loader is not torch's own DataLoader, called with its dataset")
    calls = [source.call_at(each.stack[0]) for each in loaders if each.stack[0].file == source.file]
    caches = _cache_code.Caches(source, min(calls, key=source.span), limit)
    if not fetch.deterministic:
        name, definition = caches.of_a_prefix()
        return definition, Rewrite(edits.surround(source, given.value, f"{name}(", f", {len(_prefix(fetch))})"))
    assert fetch.layout
    if _is_one_array(loader):
        name, definition = caches.of_an_array(loader.dataset_type)
    else:
        name, definition = caches.of_batches(None if _is_tensors(loader) else fetch.layout)
    convert, imports = edits.reference(source, "torch.utils.data.default_convert")
    change = Rewrite([*imports, *edits.surround(source, given.value, f"{name}(", ")")])
    if loader.workers:
        change += _workers.configure(evidence, {evidence.survey.loaders.index(loader): _workers.Setting(0)})
    return definition, change + evidence.origins.set_keyword(loader.stack, "collate_fn", convert)
