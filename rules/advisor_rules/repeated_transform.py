import re
from collections.abc import Iterator
from functools import partial
from itertools import takewhile

import libcst as cst

from advisor.engine import Declined, Evidence, Fix, NotApplicable, Problem, Site, rule
from advisor.model.recording import Dataset, Fetch, Loader, Stage
from advisor.patching import edits
from advisor.patching.origins import Change
from advisor.patching.source import argument
from advisor_rules import _cache_code, _workers
from advisor_rules._datasets import (
    breakdown,
    built_by_the_same_call,
    change_after_setup,
    spelled,
    waits_on_io,
)

SMALLEST_SHARE = 0.04
SMALLEST_SIDE_SHARE = 0.01
MEMORY_SHARE = 0.2


@rule("repeated-transform", "The same samples are prepared again in every epoch")
def repeated_transform(evidence: Evidence) -> Iterator[Problem]:
    """A loader fetches, transforms and collates one sample at a time, in Python, and does it all again in the next
    epoch. Where that work has no randomness, it can be done once and whole batches cut from the result.

    **Fix.** A small class in your file that caches the samples, or only the transforms before the first random one,
    or fetches whole batches from a `TensorDataset`. Filling the cache is a one-off cost, and is counted against the
    length of the job. Class: `exact`.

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
    if not dataset or not fetch or not loop or waits_on_io(fetch) or "__getitems__" in _class_code(evidence, loader):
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


def _has_unseen_choice(evidence: Evidence) -> bool:
    """Whether another option of the script builds a dataset or a transform that was not examined."""
    for source in evidence.project.sources():
        for call in source.find(cst.Call):
            scope = source.scope(call)
            is_method = isinstance(scope, cst.FunctionDef) and isinstance(source.scope(scope), cst.ClassDef)
            of_unused_class = is_method and not evidence.ran(source.file, source.lines(scope)[1:])
            skipped = not of_unused_class and not evidence.ran(source.file, source.lines(call))
            if skipped and _builds_data(evidence, source.qualified(call.func) or ""):
                return True
    return False


def _builds_data(evidence: Evidence, name: str) -> bool:
    own = (
        owner.name.value
        for source in evidence.project.sources()
        for owner in source.find(cst.ClassDef)
        if any("Dataset" in source.code(base) for base in owner.bases)
    )
    return name.startswith(("torchvision.datasets.", "torchvision.transforms.")) or name.rpartition(".")[2] in own


def _class_code(evidence: Evidence, loader: Loader) -> str:
    name = loader.dataset_type.rpartition(".")[2]
    owners = ((source, owner) for source in evidence.project.sources() for owner in source.find(cst.ClassDef))
    code = "".join(source.code(owner) for source, owner in owners if owner.name.value == name)
    return code + "__getitems__" * (_cache_code.PREFIX_MARK in code)


def _prefix(fetch: Fetch) -> list[Stage]:
    return list(takewhile(lambda stage: stage.deterministic, fetch.stages))


def _fix(evidence: Evidence, loaders: list[Loader]) -> Fix:
    change, start_seconds, room, whole = Change(), 0.0, MEMORY_SHARE * (evidence.environment.memory_bytes or 0), False
    for site in dict.fromkeys(each.stack[0] for each in loaders):
        loader = next(each for each in loaders if each.stack[0] == site)
        twins = [(each, _fetch_of(each)) for each in built_by_the_same_call(evidence, loader)]
        try:
            size = _cache_bytes_if_safe(evidence, twins)
            if size > room:
                raise Declined(f"the cache would take {size / 10**9:.1f} GB")
            change += _cache(evidence, *twins[0], loaders)
        except Declined:
            if loader is loaders[0]:
                raise
            continue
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
        caveat=None if all(map(_is_tensors, loaders)) else "A random transform that you add later would be cached too.",
        replaces=("loader-stall",) if whole and not loaders[0].workers else (),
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
    in_training = any(_in_a_planned_loop(evidence, site) for site in loader.stack)
    if (loader.built > 1 or in_training) and not _is_tensors(loader):
        raise Declined("the loader is built again and again, and so would the cache be")
    if _has_unseen_choice(evidence):
        raise Declined("other options of the script build another dataset or transform, which may be random")
    if fetch.changes:
        raise Declined(f"fetching changes {spelled(fetch.changes[0])}")
    if not _is_tensors(loader) and (reason := change_after_setup(evidence, dataset)):
        raise Declined(reason)
    if fetch.deterministic and not (loader.default_collate and fetch.layout and loader.batch_size):
        raise Declined("its batches are not plain stacks of tensors")
    if not fetch.deterministic:
        later = fetch.stages[len(_prefix(fetch)) :]
        plain = all(stage.name.startswith("torchvision.") and not stage.in_place for stage in later)
        from_torchvision = loader.dataset_type.startswith("torchvision.datasets.")
        if not (plain and ".transform" in dataset.held and (from_torchvision or _only_transforms(evidence, loader))):
            raise Declined("the dataset does more than apply torchvision transforms that leave their input alone")
    for source in evidence.project.sources():
        for node in source.find(cst.Attribute):
            user = source.parent(node)
            reaches_in = isinstance(user, cst.Subscript) or (
                isinstance(user, cst.Attribute) and user.attr.value not in dir(str)
            )
            is_option = any(option.name == "dataset" for option in evidence.survey.options) and not reaches_in
            in_length = isinstance(user, cst.Arg) and source.code(source.parent(user) or user).startswith("len(")
            if node.attr.value == "dataset" and source.code(node.value) != "self" and not (in_length or is_option):
                raise Declined(f"{source.site(node)} uses the loader's dataset, which the cache would stand in for")


def _in_a_planned_loop(evidence: Evidence, site: Site) -> bool:
    source, repeating = (
        evidence.source(site),
        {each.site for each in evidence.plan.loops.values() if each.role != "outer"},
    )
    return any(source.site(loop) in repeating for loop in source.loops_around(source.statement_at(site.line)))


def _only_transforms(evidence: Evidence, loader: Loader) -> bool:
    """Whether `__getitem__` returns the transform's result first, untouched, and draws nothing itself."""
    code = _class_code(evidence, loader).partition("def __getitem__")[2].partition("def ")[0]
    direct = re.search(r"return self\.transform\(.*\), ", code)
    assigned = re.search(r"(\w+) = self\.transform\(.*\)\s+return \1, ", code)
    return bool(direct or assigned) and code.count("self.transform(") == 1 and "rand" not in code


def _cache(evidence: Evidence, loader: Loader, fetch: Fetch, loaders: list[Loader]) -> Change:
    source = evidence.source(loader.stack[0])
    call = source.call_at(loader.stack[0])
    given = argument(call, "dataset", 0)
    if not given or not (source.qualified(call.func) or "").startswith("torch.utils.data."):
        raise Declined("the loader is not torch's own DataLoader, called with its dataset")
    calls = [source.call_at(each.stack[0]) for each in loaders if each.stack[0].file == source.file]
    first = min(calls, key=source.span)
    if not fetch.deterministic:
        name, definition = _cache_code.prefix_cache(source, first)
        return Change([*definition, *edits.surround(source, given.value, f"{name}(", f", {len(_prefix(fetch))})")])
    assert fetch.layout
    if _is_one_array(loader):
        name, definition = _cache_code.array_cache(source, first, loader.dataset_type)
    else:
        name, definition = _cache_code.batch_cache(source, first, None if _is_tensors(loader) else fetch.layout)
    convert, imports = edits.reference(source, "torch.utils.data.default_convert")
    change = Change([*imports, *definition, *edits.surround(source, given.value, f"{name}(", ")")])
    if loader.workers:
        change += _workers.configure(evidence, {evidence.survey.loaders.index(loader): _workers.Setting(0)})
    return change + evidence.origins.set_keyword(loader.stack, "collate_fn", convert)
