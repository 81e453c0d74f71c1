"""What the rules about loaders need to know of a dataset."""

import re

import libcst as cst

from advisor.analysis import DatasetUnchanged, Fetching, Thing, after, fetching
from advisor.engine import Evidence, Site
from advisor.model.recording import Dataset, Fetch, Loader
from advisor.patching import Source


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


def what_is_fetched(evidence: Evidence, loader: Loader) -> Fetching:
    assert loader.dataset
    program, held = evidence.program, loader.dataset.held
    calls = evidence.source(loader.stack[0]).expressions_at(loader.stack[0]) if loader.stack else []
    built = frozenset[Thing]().union(*(program.things(each) for each in calls if isinstance(each, cst.Call)))
    attributes = {name for path in held for name in re.findall(r"\.(\w+)", path)}
    return fetching(program, built, {name.rpartition(".")[2] for name in loader.dataset.types}, attributes)


def stays_as_built(evidence: Evidence, loader: Loader) -> DatasetUnchanged:
    later = after(evidence.program, loader.stack) if loader.stack else evidence.training
    return DatasetUnchanged(what_is_fetched(evidence, loader), later, "once the loader is built")


def seen_to_change(dataset: Dataset) -> str | None:
    seen = apart_from_generators(dataset, dataset.changed_between_passes + dataset.changed_within_pass)
    return f"{spelled(seen[0])} changes while the script trains" if seen else None


def methods_of(evidence: Evidence, loader: Loader, name: str) -> list[tuple[Source, cst.FunctionDef]]:
    """Those that the project gives the dataset's class, its own before those that it inherits."""
    solved = evidence.program.solved
    classes = solved.heap.classes
    owners = (
        each
        for node in classes.by_name.get(loader.dataset_type.rpartition(".")[2], ())
        for each in classes.lineage[node]
    )
    methods = (each for owner in owners for each in owner.body.body if isinstance(each, cst.FunctionDef))
    return [(solved.functions[each], each) for each in methods if each.name.value == name]


def is_built_repeatedly(evidence: Evidence, loader: Loader) -> bool:
    return loader.built > 1 or any(_in_a_planned_loop(evidence, site) for site in loader.stack)


def has_unseen_choice(evidence: Evidence) -> bool:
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
        if any(base.endswith("Dataset") for base in evidence.program.solved.heap.classes.library_bases(owner))
    )
    return name.startswith(("torchvision.datasets.", "torchvision.transforms.")) or name.rpartition(".")[2] in own


def _in_a_planned_loop(evidence: Evidence, site: Site) -> bool:
    source, repeating = (
        evidence.source(site),
        {each.site for each in evidence.plan.loops.values() if each.role != "outer"},
    )
    return any(source.site(loop) in repeating for loop in source.loops_around(source.statement_at(site.line)))
