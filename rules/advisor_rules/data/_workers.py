"""Gives loaders worker processes, in a form that keeps their samples and still runs on other systems."""

from dataclasses import dataclass

import libcst as cst

from advisor.analysis import DatasetUnchanged, Place, callbacks, during, is_main_guard, require
from advisor.analysis.recorded_calls import called_name
from advisor.engine import Declined, Edit, Evidence
from advisor.model.recording import Dataset, Loader
from advisor.patching import Origin, Rewrite, Source, edits, literal_key
from advisor_rules.data._datasets import (
    apart_from_generators,
    built_by_the_same_call,
    seen_to_change,
    spelled,
    stays_as_built,
    what_is_fetched,
)

WORKERS_POSITION = 5
RESEEDS = "Give each worker its own random draws, and new ones each time it starts."
RESEED = {
    "python": "{generator}.seed({seed})",
    "numpy-legacy": "{generator}.seed({seed})",
    "torch": "{generator}.manual_seed({seed})",
    "numpy": "bits = {generator}.bit_generator\n    bits.state = type(bits)({seed}).state",
}


@dataclass(frozen=True)
class Setting:
    workers: int
    persistent: bool = False
    prefetch_factor: int | None = None


def most_workers(evidence: Evidence, loader: Loader) -> int:
    """How many workers the loader's call can safely ask for. Raises `Declined` if none."""
    twins = built_by_the_same_call(evidence, loader)
    most = min(_most_for(evidence, each) for each in twins)
    if not loader.workers and len({str(each.dataset and each.dataset.generators) for each in twins}) > 1:
        raise Declined("one call builds loaders whose datasets hold different random generators")
    return most


def _most_for(evidence: Evidence, loader: Loader) -> int:
    dataset = loader.dataset
    if not dataset or not loader.stack:
        raise Declined("the loader is built or run outside the script's own code")
    if not loader.workers:
        _refuse_unsafe(evidence, loader, dataset)
    if loader.is_stream and not loader.workers > 1 and not _shards_itself(evidence, loader):
        return 1  # each worker would replay the whole stream
    room = evidence.environment.shared_memory_bytes
    most = room // (3 * (loader.prefetch_factor or 2) * loader.batch_bytes) if room and loader.batch_bytes else 64
    if most < 1:
        raise Declined("/dev/shm is too small to pass batches through. In Docker, raise --shm-size")
    return most


def can_persist(evidence: Evidence, loader: Loader) -> bool:
    """Persistent workers keep the copy of the dataset that they started with."""
    unchanged = (
        each.dataset
        and not each.has_worker_init
        and not seen_to_change(each.dataset)
        and stays_as_built(evidence, each).holds(evidence.program)
        for each in built_by_the_same_call(evidence, loader)
    )
    return loader.built == 1 and loader.passes > 1 and all(unchanged)


def configure(evidence: Evidence, settings: dict[int, Setting]) -> Rewrite:
    """Apply a setting to each loader, by its index in the survey."""
    change, done = Rewrite(), set()
    for index, setting in settings.items():
        loader = evidence.survey.loaders[index]
        if (loader.stack[0], loader.supply) in done:
            continue
        done.add((loader.stack[0], loader.supply))
        count, code = _set_count(evidence, loader, setting.workers, settings)
        change += count
        if setting.workers and not loader.workers and loader.dataset and loader.dataset.generators:
            change += _reseed(evidence, loader, loader.dataset)
        if code and setting.persistent != loader.persistent:
            value = "False" if not setting.persistent else "True" if code.isdigit() else f"{code} > 0"
            change += _give(evidence, loader, "persistent_workers", value)
        if code and setting.prefetch_factor:
            value = f"{setting.prefetch_factor}" + ("" if code.isdigit() else f" if {code} else None")
            change += _give(evidence, loader, "prefetch_factor", value)
        if not setting.workers and evidence.origins.is_given(loader, _keyword(loader, "prefetch_factor")[0]):
            change += _give(evidence, loader, "prefetch_factor", "None")
    return change


def _keyword(loader: Loader, name: str) -> tuple[str, int | None]:
    """A `DataLoader` argument's name and position at the call that sets the loader up."""
    if loader.by_trainer:
        return f"dataloader_{name}", None
    return name, WORKERS_POSITION if name == "num_workers" and loader.supply.kind == "call" else None


def _give(evidence: Evidence, loader: Loader, name: str, code: str) -> Rewrite:
    keyword, position = _keyword(loader, name)
    return evidence.origins.give(loader, keyword, code, position)


def _refuse_unsafe(evidence: Evidence, loader: Loader, dataset: Dataset) -> None:
    fetched = apart_from_generators(dataset, dataset.fetch.changes if dataset.fetch else dataset.changed_between_passes)
    in_steps = apart_from_generators(dataset, dataset.changed_within_pass)
    if dataset.handles:
        raise Declined(f"workers would share the open handle {spelled(dataset.handles[0])}, and read each other's data")
    if dataset.on_device:
        raise Declined("the dataset holds tensors on the GPU, which workers cannot use")
    if fetched:
        raise Declined(f"fetching changes {spelled(fetched[0])}, and each worker would change only its own copy")
    if in_steps:
        raise Declined(f"{spelled(in_steps[0])} changes during an epoch, and workers would not see that")
    if loader.is_stream and (dataset.generators or "builtins.generator" in dataset.types):
        raise Declined("the stream holds a generator, which a worker would restart in each epoch")
    require(evidence.program, [_stays_within_a_pass(evidence, loader)])


def _stays_within_a_pass(evidence: Evidence, loader: Loader) -> DatasetUnchanged:
    """Workers copy the dataset when a pass begins."""
    program, fetched = evidence.program, what_is_fetched(evidence, loader)
    loop = evidence.plan.loops.get(evidence.plan.step if loader.in_step else loader.loop or "")
    functions, places = set(fetched.code.functions), []
    if loop and loop.site:
        source = evidence.source(loop.site)
        places.append(Place(source, source.statement_at(loop.site.line)))
    elif loop:  # a trainer's loop, which calls methods such as `training_step` and `on_train_batch_end`
        named = (each for each in callbacks(program) if isinstance(each, cst.FunctionDef))
        functions |= {each for each in named if {"step", "batch"} & set(each.name.value.split("_"))}
    return DatasetUnchanged(
        fetched, during(program, places, functions), "during an epoch, and workers would not see that"
    )


def _shards_itself(evidence: Evidence, loader: Loader) -> bool:
    name = loader.dataset_type.rpartition(".")[2]
    return any(
        source.calls_to("torch.utils.data.get_worker_info", within=owner)
        for source in evidence.project.sources()
        for owner in source.find(cst.ClassDef)
        if owner.name.value == name
    )


def _set_count(
    evidence: Evidence, loader: Loader, count: int, settings: dict[int, Setting]
) -> tuple[Rewrite, str | None]:
    """The change, and an expression for the count that is valid at the call, if there is one."""
    source = evidence.source(loader.stack[0])
    call = source.call_at(loader.stack[0])
    if (
        count
        and not loader.workers
        and not all(_survives_spawn(evidence, each) for each in built_by_the_same_call(evidence, loader))
    ):
        return _only_with_fork(evidence, loader, source, call, count)
    place = evidence.origins.keyword(loader.stack, *_keyword(loader, "num_workers"))
    origin = _origin(evidence, loader)
    if count == loader.workers or (origin and _may_move(evidence, origin, count, settings)):
        visible = place and place.source is source and source.scope(place.node) is source.scope(call)
        code = edits.operand(source, place.node) if place and visible else None
        if (
            not place
            and not loader.by_trainer
            and (spread := evidence.origins.spread_from_a_file(loader.stack, "num_workers"))
        ):
            is_plain = len([arg for arg in call.args if arg.star == "**"]) == 1 and not source.find(
                cst.Call, spread.node
            )
            code = f"{edits.operand(source, spread.node)}[{source.quoted('num_workers')}]" if is_plain else None
        is_configured = loader.supply.kind != "call" or evidence.origins.config_node(loader) is not None
        is_literal = (visible and isinstance(place.node, cst.Integer)) if place else is_configured
        change = origin.set_to(count) if origin and count != loader.workers else Rewrite()
        return change, str(count) if is_literal else code
    return _give(evidence, loader, "num_workers", str(count)), str(count)


def _origin(evidence: Evidence, loader: Loader) -> Origin | None:
    name, position = _keyword(loader, "num_workers")
    return evidence.origins.origin_of(loader, name, loader.workers, position) if loader.stack else None


def _may_move(evidence: Evidence, origin: Origin, count: int, settings: dict[int, Setting]) -> bool:
    """A shared setting may change only if that suits every loader that takes it, seen or unseen."""
    for index, other in enumerate(evidence.survey.loaders):
        theirs = _origin(evidence, other)
        if not theirs or (theirs.span, theirs.flag) != (origin.span, origin.flag):
            continue
        if index in settings:
            if settings[index].workers != count:
                return False
        elif not _takes_as_it_is(evidence, other, count):
            return False
    unseen = (
        (source, call)
        for source in evidence.project.sources()
        for call in source.find(cst.Call)
        if (called_name(source, call) or "").endswith("Loader") and not evidence.ran(source.file, source.lines(call))
    )
    return not count or not any(_names(source, call, origin.names) for source, call in unseen)


def _names(source: Source, call: cst.Call, names: tuple[str, ...]) -> bool:
    """As a variable, an attribute or a key."""
    keys = map(literal_key, source.find(cst.SimpleString, call))
    return source.has_name(*names, within=call) or any(key in names for key in keys)


def _takes_as_it_is(evidence: Evidence, loader: Loader, count: int) -> bool:
    if not count:
        return not loader.persistent
    try:
        return count <= most_workers(evidence, loader) and not (loader.dataset and loader.dataset.generators)
    except Declined:
        return False


def _survives_spawn(evidence: Evidence, loader: Loader) -> bool:
    """On macOS and Windows a worker imports the script afresh, and gets the dataset by pickle."""
    entry, dataset = evidence.entry, loader.dataset
    if entry.file.endswith(".ipynb"):
        return False  # a worker cannot import what a cell defines
    guards = [node for node in entry.find(cst.If) if is_main_guard(entry, node)]
    guarded = {line for guard in guards for line in entry.lines(guard)}
    starts = [call.stack[-1] for call in evidence.survey.forwards if call.stack]
    if not dataset or not dataset.picklable or any(site.line not in guarded for site in starts):
        return False
    needed = {path[1:] for path in dataset.held if path.startswith(":")} | {n.rpartition(".")[2] for n in dataset.types}
    for guard in guards:
        defined = [node.name.value for node in entry.find(cst.ClassDef, guard)]
        defined += [node.name.value for node in entry.find(cst.FunctionDef, guard)]
        assigned = [node.value for node in entry.find(cst.Name, guard) if entry.is_written(node)]
        if not needed.isdisjoint(defined + assigned):
            return False
    return True


def _only_with_fork(
    evidence: Evidence, loader: Loader, source: Source, call: cst.Call, count: int
) -> tuple[Rewrite, str]:
    if evidence.settings.start_method != "fork":
        raise Declined("workers here import the script afresh, so it needs a main guard and a dataset that pickles")
    if loader.supply.kind == "command":  # it is for this machine
        return _give(evidence, loader, "num_workers", str(count)), str(count)
    module, imports = edits.reference(source, "multiprocessing")
    name = source.unused_name("loader_workers")
    code = (
        "# Where workers are not forked, they need a main guard and a dataset that pickles.\n"
        f"{name} = {count} if {module}.get_all_start_methods()[0] == {source.quoted('fork')} else 0"
    )
    keyword = _give(evidence, loader, "num_workers", name)
    return Rewrite([*imports, *edits.after_imports(source, code)]) + keyword, name


def _reseed(evidence: Evidence, loader: Loader, dataset: Dataset) -> Rewrite:
    """Each worker gets a copy of the dataset's generators, and would repeat the others' draws."""
    source = evidence.source(loader.stack[0])
    if loader.by_trainer:
        raise Declined("the dataset holds a random generator, and the Trainer's workers would each repeat its draws")
    if loader.has_worker_init:
        raise Declined("the dataset holds a random generator, and the loader has a `worker_init_fn` of its own")
    info, imports = edits.reference(source, "torch.utils.data.get_worker_info")
    lines = []
    for number, (path, kind) in enumerate(dataset.generators.items()):
        variable = path[1:].partition(".")[0].partition("[")[0]
        at_top = [each for each in source.assignments(variable) if source.scope(each) is source.module]
        if path.startswith(":") and not at_top:
            raise Declined(f"workers would each repeat the draws of {spelled(path)}, which is out of reach here")
        seed = f"(info.seed + {1000 * number}) % 2**32" if number else "info.seed % 2**32"
        lines.append(RESEED[kind].format(generator=path[1:] if path[0] == ":" else f"info.dataset{path}", seed=seed))
    same = [each.dataset.generators for each in evidence.survey.loaders if each.dataset and each.dataset.generators]
    name = source.unused_name(
        "seed_worker" + (f"_{same.index(dataset.generators)}" if same[0] != dataset.generators else "")
    )
    function = f'def {name}(worker_id):\n    """{RESEEDS}"""\n    info = {info}()\n' + "\n".join(
        f"    {line}" for line in lines
    )
    first = next(each for each in evidence.survey.loaders if each.stack and each.stack[0].file == source.file)
    definition = edits.define_before(source, source.call_at(first.stack[0]), function)
    return Rewrite([*imports, *definition]) + _give(evidence, loader, "worker_init_fn", name)


def run_only_in_workers(change: Rewrite) -> list[Edit]:
    """The definitions of `worker_init_fn`s, whose lines run in no process that is watched."""
    return [edit for edit in change.edits if RESEEDS in edit.text]
