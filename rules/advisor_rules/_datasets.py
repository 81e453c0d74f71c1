"""What the rules about loaders need to know of a dataset."""

import re
from collections.abc import Iterator

import libcst as cst

from advisor.engine import Evidence, Site
from advisor.model.recording import Dataset, Fetch, Loader
from advisor.patching.source import Source, method_name, receiver

MUTATORS = ("append", "extend", "insert", "pop", "remove", "clear", "update", "add", "sort", "reverse", "copy_")


def wait_share(evidence: Evidence, loader: Loader) -> float:
    """The share of an epoch, or else of a step, spent waiting for this loader."""
    plan = evidence.plan
    loop = plan.loops.get(plan.step if loader.in_step else loader.loop or "")
    if not loop:
        return 0.0
    if plan.epoch_seconds and loop.length:
        return min(1.0, loop.data_seconds * loop.length / plan.epoch_seconds)
    return loop.data_seconds / loop.seconds if loader.in_step else 0.0


def built_by_the_same_call(evidence: Evidence, loader: Loader) -> list[Loader]:
    """A patch to the call reaches all of these, the loader itself included."""
    return [other for other in evidence.survey.loaders if other.stack[:1] == loader.stack[:1]]


def waits_on_io(fetch: Fetch) -> bool:
    return fetch.seconds > 2e-4 and fetch.cpu_seconds < 0.5 * fetch.seconds


def breakdown(loader: Loader) -> list[str]:
    """Where the time for one batch goes."""
    fetch = loader.dataset.fetch if loader.dataset else None
    if not fetch:
        return []
    size = 1000 * (loader.batch_size or 1)
    parts = [
        f"{size * fetch.cpu_seconds:.1f} ms of CPU work",
        f"{size * (fetch.collate_seconds or 0):.1f} ms to collate",
    ]
    if waits_on_io(fetch):
        parts.insert(0, f"{size * (fetch.seconds - fetch.cpu_seconds):.1f} ms of I/O wait")
    lines = [f"A batch takes {', '.join(parts)}."]
    if fetch.stages:
        slowest = max(fetch.stages, key=lambda stage: stage.seconds)
        name = slowest.name.rpartition(".")[2]
        lines.append(f"The slowest transform is `{name}`, at {size * slowest.seconds:.1f} ms a batch.")
    return lines


def spelled(path: str) -> str:
    return f"`{path[1:]}`" if path.startswith(":") else f"`dataset{path}`"


def apart_from_generators(dataset: Dataset, paths: list[str]) -> list[str]:
    return [path for path in paths if path not in dataset.generators]


def change_after_setup(evidence: Evidence, dataset: Dataset) -> str | None:
    """Why the dataset may change while training, from what was seen or from code that did not run."""
    if seen := apart_from_generators(dataset, dataset.changed_between_passes + dataset.changed_within_pass):
        return f"{spelled(seen[0])} changes while the script trains"
    site = next(writes_to(evidence, dataset), None)
    return f"{site} may change the dataset while the script trains" if site else None


def writes_to(evidence: Evidence, dataset: Dataset) -> Iterator[Site]:
    attributes = {name for path in dataset.held for name in re.findall(r"\.(\w+)", path)}
    variables = {path[1:] for path in dataset.held if re.fullmatch(r":\w+", path)}
    classes = {name.rpartition(".")[2] for name in dataset.types}
    for source in evidence.project.sources():
        for node in source.find(cst.Attribute):
            if (
                node.attr.value in attributes
                and _is_changed(source, node)
                and _may_be_late(evidence, source, node, classes)
            ):
                yield source.site(node)
        for name in variables:
            declared = {source.scope(g) for g in source.find(cst.Global) if name in re.findall(r"\w+", source.code(g))}
            for use in source.mentions(name):
                at_top = source.scope(use) is source.module and source.loops_around(use)
                if _is_changed(source, use) and (
                    source.scope(use) in declared or (at_top and _in_training(evidence, source, use))
                ):
                    yield source.site(use)


def _is_changed(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Subscript) and parent.value is node:
        return _is_changed(source, parent)
    call = source.parent(parent) if parent else None
    if isinstance(call, cst.Call) and isinstance(parent, cst.Arg):
        return source.code(call.func).endswith("shuffle")
    mutated = isinstance(call, cst.Call) and method_name(call) in MUTATORS and receiver(call) is node
    return mutated or source.is_written(node)


def _in_training(evidence: Evidence, source: Source, node: cst.CSTNode) -> bool:
    planned = {loop.site for loop in evidence.plan.loops.values()}
    return any(source.site(loop) in planned for loop in source.loops_around(node))


def _may_be_late(evidence: Evidence, source: Source, node: cst.Attribute, classes: set[str]) -> bool:
    scope = source.scope(node)
    if source.code(node.value) != "self":
        over_weights = (
            isinstance(loop, cst.For) and re.search(r"parameters|modules", source.code(loop.iter))
            for loop in source.loops_around(node)
        )
        unseen = isinstance(scope, cst.FunctionDef) and not evidence.ran(source.file, source.lines(node))
        return not any(over_weights) and (_in_training(evidence, source, node) or unseen)
    owner = source.scope(scope)
    if not (isinstance(scope, cst.FunctionDef) and isinstance(owner, cst.ClassDef) and owner.name.value in classes):
        return False
    if scope.name.value in ("__getitem__", "__call__") or scope.decorators:
        return not evidence.ran(source.file, source.lines(node))
    return scope.name.value != "__init__" and any(
        getattr(getattr(other.scope(call), "name", None), "value", None) != "__init__"
        for other in evidence.project.sources()
        for call in other.calls_to(f".{scope.name.value}")
    )
