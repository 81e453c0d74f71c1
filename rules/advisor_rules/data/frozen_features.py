import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import libcst as cst

from advisor.analysis import Assumption, Place, Unhooked, WeightsKept, require
from advisor.engine import Declined, Edit, Evidence, Fix, NotApplicable, Problem, Site, rule
from advisor.model.recording import Loader
from advisor.model.samples import FrozenCall, FrozenPart
from advisor.patching import Source, receiver
from advisor_rules.data import _feature_code, _frozen_guards
from advisor_rules.data._feature_moves import Extraction
from advisor_rules.data._feature_slice import FeatureSlice, batch_loop
from advisor_rules.data._sample_costs import cost_of

SMALLEST_SHARE = 0.1
FEWEST_VISITS = 1.5
HOST_MEMORY_SHARE, GPU_MEMORY_SHARE = 0.1, 0.05
"""Twice this is needed for a moment, while the parts are joined."""
LEAST_LIMIT_MEBIBYTES = 256


@dataclass(frozen=True)
class Repeated:
    """The calls that one expression of the user's makes, in one loop."""

    calls: list[FrozenCall]
    samples: int
    visits: float | None
    """Of each sample in the whole job."""
    share: float

    @property
    def parts(self) -> list[FrozenPart]:
        return [part for call in self.calls for part in call.parts]

    @property
    def site(self) -> Site:
        return max(self.parts, key=lambda part: part.seconds).stack[0]


@rule("frozen-features", "A frozen model computes the same features in every epoch")
def frozen_features(evidence: Evidence) -> Iterator[Problem]:
    """A frozen model gives a sample the same output in every epoch, yet it often takes most of each step. Its outputs
    can be computed once and kept.

    The rule goes by values. It calls the model again after some training, and once more with the batch's other
    samples replaced. A model, or a part of one, is reported if its output stayed the same, and if its input comes from
    data that is not augmented. It must take 10% of an epoch.

    **Fix.** The statements from the batch to the features move into a function. A second function applies that to
    every sample before the first pass, and then serves batches of features in the loader's own order. This one-off
    cost is counted against the length of the job. Where your own `forward` calls the frozen part, it gets two keywords:
    one to stop at the features, and one to start from them. Class: `rounding`, since a sample is encoded in another
    batch.

    **Assumes** that no line thaws the model, changes its weights or hooks it, that none changes the dataset, and that
    no random draw in the dataset hangs on a condition. The size of the data and the model's mode are not assumed: the
    patch encodes each batch as before if the features would not fit, or if other options leave the model unfrozen.

    **Advice only** for frozen layers within a library's model, for a model that a helper or a framework calls, and
    where the batches do not come from a `for` loop over a plain `DataLoader` without a `collate_fn`.
    """
    if evidence.plan.kind == "inference":
        raise NotApplicable("the script trains nothing")
    groups: dict[object, list[FrozenCall]] = {}
    for call in evidence.survey.frozen.calls:
        groups.setdefault((tuple(call.stack), call.loop), []).append(call)
    found = sorted(filter(None, (_repeated(evidence, each) for each in groups.values())), key=lambda e: -e.share)
    by_model: dict[str, list[Repeated]] = {}
    for each in found:
        by_model.setdefault(each.parts[0].type, []).append(each)
    for places in by_model.values():
        if (share := min(1.0, sum(each.share for each in places))) >= SMALLEST_SHARE:
            yield _problem(evidence, places, share)


def _repeated(evidence: Evidence, calls: list[FrozenCall]) -> Repeated | None:
    plan, first = evidence.plan, calls[0]
    loop = plan.loops.get(plan.step if first.in_step else first.loop or "")
    # Of the modules that a library's method calls in turn, only the first is known to be given the samples.
    is_whole = first.is_direct or all(len(each.parts) == 1 and not each.parts[0].path for each in calls)
    if not (loop and first.parts and is_whole and (samples := _samples(evidence, first))):
        return None
    counted = calls[:1] if first.is_direct else calls
    visits = plan.job_steps * first.batch_size / samples if first.in_step and plan.job_steps else plan.epochs
    if (visits or (math.inf if plan.epoch else 0)) < FEWEST_VISITS or _is_updated(evidence, first):
        return None
    share = min(1.0, sum(part.seconds for each in counted for part in each.parts) / loop.seconds)
    if first.in_step:
        site = first.stack[0]
        source = evidence.source(site)
        share = min(share, evidence.line_share(site.file, source.lines(source.statement_at(site.line))))
    if plan.epoch_seconds and loop.length:
        share *= min(1.0, loop.seconds * loop.length / plan.epoch_seconds)
    elif not first.in_step:
        return None
    return Repeated(counted, samples, visits, share)


def _samples(evidence: Evidence, call: FrozenCall) -> int | None:
    """How many there are, if the call's input depends on nothing else."""
    loaders: list[Loader] = [] if call.loader is None else [evidence.survey.loaders[call.loader]]
    if not loaders:
        with contextlib.suppress(Declined):
            _slice(evidence, call)
            loaders = [each for each in evidence.survey.loaders if each.loop == call.loop]
    if not loaders or not all(_frozen_guards.is_repeatable(evidence, each) for each in loaders):
        return call.pool
    dataset = loaders[0].dataset
    return dataset.fetch.length if dataset and dataset.fetch else None


def _is_updated(evidence: Evidence, call: FrozenCall) -> bool:
    """A teacher that is refreshed now and then looks frozen in a few steps."""
    with contextlib.suppress(Declined):
        model = _model(evidence, call.parts[0].stack[0], call.is_direct)
        things = evidence.program.things(model.node)
        is_the_part = not call.parts[0].path or call.parts[0].stack != call.stack
        return is_the_part and not WeightsKept("", things, evidence.training).holds(evidence.program)
    return False


def _problem(evidence: Evidence, places: list[Repeated], share: float) -> Problem:
    first = places[0]
    largest = max(first.parts, key=lambda part: part.seconds)
    name = f"`{largest.path or largest.type.rpartition('.')[2]}`" if first.calls[0].is_direct else "The model"
    others = " and other frozen layers" * (len(first.parts) > 1 and first.calls[0].is_direct)
    visits = f"about {first.visits:.0f} times" if first.visits else "in every epoch"
    unit = "an epoch" if evidence.plan.epoch_seconds else "a step"
    return Problem(
        site=first.site,
        title="A frozen model runs on the same samples in every epoch",
        evidence=[
            f"{name}{others} gave a sample the same output after some training, whatever else was in its batch.",
            f"The job computes that {visits} for each of {first.samples:,} samples, which takes {share:.0%} of {unit}.",
        ],
        cost=cost_of(evidence, share, sum(each.share for each in places if each.calls[0].in_step)),
        fix=partial(_fix, evidence, places),
        advice="Run the frozen part once over the data before training, keep its outputs, and train on those. That "
        "holds only while the part stays frozen and in eval mode, and the data is not augmented.",
    )


def _model(evidence: Evidence, site: Site, is_direct: bool) -> Place:
    source = evidence.source(site)
    call = source.call_at(site)
    if not is_direct and not isinstance(call.func, cst.Attribute):
        raise Declined("the model is called inside a library's function")
    return Place(source, call.func if is_direct else receiver(call))


def _slice(evidence: Evidence, call: FrozenCall) -> tuple[FeatureSlice, cst.BaseExpression, cst.BaseExpression]:
    """With what receives each batch, and the expression of the loader."""
    planned, source = evidence.plan.loops.get(call.loop or ""), evidence.source(call.stack[0])
    node = source.call_at(call.stack[0])
    loops = source.loops_around(node)
    if not (planned and loops and source.site(loops[0]) == planned.site):
        raise Declined("the model is not called in the loop over the batches itself")
    loop, batch, loader = batch_loop(source, loops[0])
    given = [each.value for each in source.find(cst.Name, batch)]
    is_partly_frozen = any(part.path for part in call.parts)
    return FeatureSlice(evidence.program, source, loop, given, node, is_partly_frozen), batch, loader


def _within_forward(evidence: Evidence, place: Repeated, model: Place) -> Extraction:
    """Of the statements of the model's own `forward` that lead to its frozen part."""
    part, site = place.parts[0], place.parts[0].stack[0]
    source = evidence.source(site)
    call = source.call_at(site)
    function = source.scope(call)
    is_own_part = len(place.parts) == 1 and part.stack[1:] == place.calls[0].stack
    if not (is_own_part and isinstance(function, cst.FunctionDef) and source.code(call.func) == f"self.{part.path}"):
        raise Declined("the frozen layers are not one module that a `forward` of yours calls")
    parameters = function.params
    is_plain = not (parameters.kwonly_params or parameters.star_kwarg or isinstance(parameters.star_arg, cst.Param))
    things = evidence.program.things(model.node)
    is_wrapped = any("Parallel" in each.name for each in things)
    is_only_class = not is_wrapped and {e.node for e in things if e.kind == "instance"} == {source.scope(function)}
    if function.name.value != "forward" or function.decorators or not is_plain or not is_only_class:
        raise Declined(f"`{model.source.code(model.node)}` may be wrapped, or reach another `forward` than {site}")
    cut = FeatureSlice(evidence.program, source, function, [each.name.value for each in parameters.params[1:]], call)
    return Extraction(cut, cut.containers(False, not part.gives_tensor))


@dataclass(frozen=True)
class CachedLoop:
    source: Source
    loop: cst.CSTNode
    place: Repeated
    edits: list[Edit]
    assumes: list[Assumption]
    loaders: list[Loader]
    bytes: int
    start_seconds: float


def _fix(evidence: Evidence, places: list[Repeated]) -> Fix:
    loops = [_cached_loop(evidence, places[0], "encode")]
    for number, place in enumerate(places[1:], 2):
        with contextlib.suppress(Declined):
            other = _cached_loop(
                evidence, place, "encode_" + ("held_out" if number == 2 and not place.calls[0].in_step else str(number))
            )
            loops += [other] * (other.source is loops[0].source and all(other.loop is not e.loop for e in loops))
    gpu, size = evidence.settings.gpu, sum(each.bytes for each in loops)
    room = GPU_MEMORY_SHARE * gpu.bytes if gpu else HOST_MEMORY_SHARE * (evidence.environment.memory_bytes or 0)
    if size > room:
        raise Declined(f"the features would take {size / 10**9:.1f} GB")
    limit = max(LEAST_LIMIT_MEBIBYTES, 1 << math.ceil(1.1 * size / 2**20).bit_length())
    source = loops[0].source
    first = min((each.loop for each in loops), key=source.span)
    definition = _feature_code.definition(source, first, [part for each in loops for part in each.place.parts], limit)
    cached = [loader for each in loops for loader in each.loaders]
    is_all_data = all(each in cached for each in evidence.survey.loaders if each.batches)
    return Fix(
        title="Compute the frozen features once",
        effect="random-stream" if any(each.persistent for each in cached) else "rounding",
        edits=list(dict.fromkeys([*definition, *(edit for each in loops for edit in each.edits)])),
        took_effect=lambda run: any(each.dataset_type == "builtins.range" and each.batches for each in run.loaders),
        caveat=f"Features of over {limit} MiB are not kept: raise `most_bytes` if you have the memory. "
        "If you add augmentation later, take the cache out.",
        start_seconds=sum(each.start_seconds for each in loops),
        touches_output=any(not each.place.calls[0].in_step for each in loops),
        precautions=[edit for edit in definition if edit.kind != "import"],
        assumes=[assumption for each in loops for assumption in each.assumes],
        replaces=("loader-stall", "repeated-transform", "slow-sample", "channels-last") if is_all_data else (),
    )


def _cached_loop(evidence: Evidence, place: Repeated, function: str) -> CachedLoop:
    call, last = place.calls[0], place.parts[-1]
    cut, batch, loader = _slice(evidence, call)
    source, model = cut.source, _model(evidence, call.stack[0], call.is_direct)
    if not isinstance(model.node, cst.Name | cst.Attribute):
        raise Declined(f"the model at {model.site} is chosen anew for each batch")
    inner = _within_forward(evidence, place, model) if cut.ends_within_the_call else None
    frozen = Place(inner.cut.source, inner.cut.call.func) if inner else model
    loaders = _frozen_guards.loaders_of(evidence, Place(source, loader))
    assumes = _frozen_guards.about_the_data(evidence, loaders)
    for part in place.parts:
        assumes += _frozen_guards.about_the_model(evidence, call, part, frozen, Place(source, cut.block))
    assumes.append(Unhooked(source.code(model.node), evidence.program.things(model.node)))
    require(evidence.program, assumes)
    fetches = [each.dataset.fetch for each in loaders if each.dataset and each.dataset.fetch]
    is_batch_one = isinstance(batch, cst.Name) and fetches[0].layout != "tensor"
    moves, changes = Extraction(cut, cut.containers(is_batch_one, not last.gives_tensor)), list[Edit]()
    if inner:
        keyword, changes = _feature_code.split_forward(inner)
        _feature_code.call_in_two(moves, keyword)
    name = source.code(model.node) + f".{last.path}" * bool(inner)
    changes += _feature_code.cached_loop(moves, batch, loader, name, source.unused_name(function))
    keeps_input = any(source.has_name(each, within=cut.call) for each in moves.outputs)
    sample_bytes = _feature_bytes(evidence, inner.cut if inner else cut, last) + keeps_input * (fetches[0].bytes or 0)
    seconds = sum(part.seconds for part in place.parts) / call.batch_size + fetches[0].seconds
    samples = sum(each.length for each in fetches)
    return CachedLoop(source, cut.block, place, changes, assumes, loaders, samples * sample_bytes, samples * seconds)


def _feature_bytes(evidence: Evidence, cut: FeatureSlice, part: FrozenPart) -> int:
    """Of one sample. Pooling may leave far less than the model gave."""
    source, last = cut.source, cut.inline or cst.ensure_type(cut.moved[-1].body[0], cst.Assign).value
    for operation in evidence.operations_on(source.file, source.lines(last)):
        if operation.output and last is not cut.call and last in source.expressions_at(operation.site):
            return 4 * math.prod(operation.output.shape[1:])
    return part.sample_bytes
