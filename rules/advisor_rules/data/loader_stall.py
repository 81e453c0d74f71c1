import math
from collections.abc import Iterator
from functools import partial

from advisor.analysis.threads import MACHINE_SPECIFIC, set_threads
from advisor.engine import Declined, Evidence, Fix, NotMeasured, Problem, rule
from advisor.model.recording import Loader
from advisor_rules.data import _workers
from advisor_rules.data._datasets import breakdown, wait_share, waits_on_io

SMALLEST_SHARE = 0.08
SMALLEST_SIDE_SHARE = 0.03
MOST_IO_WORKERS = 16


@rule("loader-stall", "Training waits for its data")
def loader_stall(evidence: Evidence) -> Iterator[Problem]:
    """While the next batch is read, transformed and collated, the model does nothing. Worker processes can prepare
    batches meanwhile, but too many of them take the model's cores.

    **Fix.** `num_workers` (down too), `persistent_workers`, `prefetch_factor` and torch's threads, searched
    together and changed where they are set. A loader that waits on I/O gets more workers than there are cores.
    Class: `random-stream`, or `exact` where the batches stay the same.

    **Assumes** that no line changes what the dataset reads during an epoch and, for persistent workers, at any time
    after the loader is built. That covers its attributes, transforms, `collate_fn` and the globals that they use.

    **Safe forms.** Workers are not persistent if the dataset changes between epochs. A generator in the dataset is
    reseeded in each worker. A stream that does not shard itself gets one worker. A script without a main guard, or
    with a dataset that does not pickle, gets workers only where they are forked.

    **Refused** when the dataset holds an open handle or GPU tensors, fills a cache as it is read or changes during
    an epoch, and when `/dev/shm` is too small.
    """
    if not evidence.probed:
        yield from _from_trace(evidence)
        return
    shares = {index: wait_share(evidence, each) for index, each in enumerate(evidence.survey.loaders) if each.batches}
    stalled = sorted((index for index in shares if shares[index] >= SMALLEST_SIDE_SHARE), key=lambda i: -shares[i])
    crowding = [index for index in shares if _crowds_the_model(evidence, evidence.survey.loaders[index])]
    by_loop = {evidence.survey.loaders[index].loop: shares[index] for index in stalled}
    share = min(1.0, sum(by_loop.values()))
    if share >= SMALLEST_SHARE:
        yield _stall(evidence, stalled, share)
    elif crowding:
        yield _crowding(evidence, crowding, shares[crowding[0]])
    if not any(loader.in_step for loader in evidence.survey.loaders):
        yield from _without_a_loader(evidence)


def _stall(evidence: Evidence, stalled: list[int], share: float) -> Problem:
    loader, unit = evidence.survey.loaders[stalled[0]], "an epoch" if evidence.plan.epoch_seconds else "a step"
    lines = [f"Waiting for batches takes {share:.0%} of {unit}, with {loader.workers} workers.", *breakdown(loader)]
    if loader.workers and not loader.persistent and loader.start_seconds:
        lines.append(f"Starting the workers takes {1000 * loader.start_seconds:.0f} ms in each epoch.")
    fetch = loader.dataset.fetch if loader.dataset else None
    overlaps = not evidence.on_cpu or not fetch or waits_on_io(fetch) or (evidence.environment.cores or 1) > 4
    in_steps = evidence.cost(min(1.0, evidence.phase_share("data")))
    return Problem(
        site=loader.stack[0] if loader.stack else evidence.step_site,
        title="The model waits for the loader",
        evidence=lines,
        cost=in_steps.model_copy(update={"epoch_share": share if evidence.plan.epoch_seconds else None}),
        fix=partial(_alternatives, evidence, stalled),
        expected_gain=share if overlaps else share / 3,
    )


def _crowds_the_model(evidence: Evidence, loader: Loader) -> bool:
    fetch = loader.dataset.fetch if loader.dataset else None
    if not (fetch and loader.in_step and loader.stack and evidence.on_cpu):
        return False
    cheap = fetch.batch_seconds(loader.batch_size) < 0.1 * evidence.plan.step_seconds
    return cheap and loader.workers > (evidence.environment.cores or 1)


def _crowding(evidence: Evidence, crowding: list[int], share: float) -> Problem:
    loader = evidence.survey.loaders[crowding[0]]
    return Problem(
        site=loader.stack[0],
        title=f"{loader.workers} workers share {evidence.environment.cores} cores with the model",
        evidence=[*breakdown(loader), f"That is little beside a step of {evidence.step_ms:.1f} ms."],
        cost=evidence.cost(share),
        fix=partial(_fix, evidence, dict.fromkeys(crowding, _workers.Setting(0)), None),
        expected_gain=0.15,
    )


def _without_a_loader(evidence: Evidence) -> Iterator[Problem]:
    share = evidence.profile.phases.data_ms / evidence.step_ms if evidence.profile.phases else 0
    if share >= 2 * SMALLEST_SHARE:
        yield Problem(
            site=next(iter(evidence.survey.batch_lines), evidence.step_site),
            title="The model waits while each batch is made",
            evidence=[f"Making the batch takes {share:.0%} of a step, and no DataLoader is involved."],
            cost=evidence.cost(share),
            advice="Build the batch with whole-tensor operations, or move the work into a DataLoader with workers.",
        )


def _from_trace(evidence: Evidence) -> Iterator[Problem]:
    trace = evidence.trace
    if trace.loader_wait_share is None:
        raise NotMeasured("the trace has no DataLoader events")
    idle_ms = trace.gpu.idle.loader_ms if trace.gpu else trace.loader_wait_ms
    if idle_ms and idle_ms / evidence.step_ms >= SMALLEST_SHARE:
        lines = [f"The host waits for batches for {trace.loader_wait_share:.0%} of the time."]
        yield Problem(
            site=trace.loader_site,
            title="The model waits for the loader",
            evidence=lines + [f"The GPU is idle meanwhile, for {idle_ms:.1f} ms a step."] * bool(trace.gpu),
            cost=evidence.cost(idle_ms / evidence.step_ms, is_bound=True),
            advice="Raise `num_workers`, or make each sample cheaper."
            if trace.loader_workers
            else "Give the DataLoader `num_workers`. `advisor check` finds how many, and checks that it is safe.",
        )


def _alternatives(evidence: Evidence, stalled: list[int]) -> list[Fix]:
    loaders, limits, refusal = evidence.survey.loaders, {}, None
    for index in stalled:
        try:
            limits[index] = _workers.most_workers(evidence, loaders[index])
        except Declined as reason:
            refusal = refusal or reason
    fixes: dict[str, Fix] = {}
    for count, threads, prefetch in _knobs(evidence, loaders[next(iter(limits))]) if limits else []:
        settings = {
            index: _workers.Setting(
                workers=min(count, most),
                persistent=bool(count)
                and (loaders[index].persistent or _workers.can_persist(evidence, loaders[index])),
                prefetch_factor=prefetch,
            )
            for index, most in limits.items()
        }
        try:
            fix = _fix(evidence, settings, threads)
        except Declined as reason:
            refusal = refusal or reason
            continue
        if evidence.project.patched(fix.edits) or fix.options:
            fixes.setdefault(fix.title, fix)
    if not fixes:
        raise refusal or Declined("no other setting of the workers can be tried")
    return list(fixes.values())


def _knobs(evidence: Evidence, loader: Loader) -> list[tuple[int, int | None, int | None]]:
    """Workers, torch's threads and prefetch factor to try, likeliest first."""
    loop = evidence.plan.loops.get(loader.loop or "", evidence.plan.loops[evidence.plan.step])
    fetch, cores = loader.dataset.fetch if loader.dataset else None, evidence.environment.cores or 1
    making = fetch.batch_seconds(loader.batch_size) if fetch else loop.data_seconds * max(1, loader.workers)
    # The quickest step, because a busy machine makes the model look slow, and the workers needed few.
    quickest = min(step.seconds - step.phases["data"] for step in evidence.plan.steady) if loader.in_step else math.inf
    needed = min(math.ceil(making / max(min(quickest, loop.seconds - loop.data_seconds), 1e-3)), loop.length or 64)
    prefetch: list[tuple[int, int | None, int | None]] = (
        [(loader.workers, None, 4)] if loader.prefetch_factor == 2 else []
    )
    if not fetch or waits_on_io(fetch):
        most = max(MOST_IO_WORKERS, 2 * cores, loader.workers)
        first = max(4, min(2 ** math.ceil(math.log2(needed + 1)), max(8, 2 * loader.workers), most))
        counts = [first, min(2 * first, most)] if needed > first and (loop.length or 64) > 2 * first else [first]
        single = [(first, 1, None)] if evidence.on_cpu and 1 < evidence.settings.threads <= first else []
        return [*((count, None, None) for count in counts), *single, *prefetch]
    count = max(1, min(needed + (cores > 4), cores - 1))
    left = max(1, cores - count)
    shared = [(count, left, None)] if evidence.on_cpu and left < evidence.settings.threads else []
    every_core = [(cores, 1 if shared else None, None)] if needed > count else []
    none = [(0, None, None)] if loader.workers and making < 0.005 else []
    return [*none, *shared, *every_core, (count, None, None), *prefetch]


def _fix(evidence: Evidence, settings: dict[int, _workers.Setting], threads: int | None) -> Fix:
    change, first = _workers.configure(evidence, settings), next(iter(settings.values()))
    words = [f"{first.workers} {'persistent ' * first.persistent}worker{'s' * (first.workers != 1)}"]
    words += [f"a prefetch factor of {first.prefetch_factor}"] * bool(first.prefetch_factor)
    if threads:
        change += set_threads(evidence, threads)
        words.append(f"{threads} thread{'s' * (threads > 1)} for torch")
    return Fix(
        title=f"Use {' and '.join(words)}",
        effect="random-stream",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: any(loader.workers == first.workers and loader.batches for loader in run.loaders),
        caveat=MACHINE_SPECIFIC.format(cores=evidence.environment.cores),
        workers=first.workers,
        precautions=_workers.run_only_in_workers(change),
        replaces=("thread-count",) if threads else (),
    )
