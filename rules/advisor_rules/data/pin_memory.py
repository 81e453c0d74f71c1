from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import NotChangedInPlace, Place, frameworks, gpu_work
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, NotMeasured, Problem, Site, rule
from advisor.model.recording import Loader
from advisor.patching import Rewrite, argument, edits, method_name, receiver

SMALLEST_SHARE = 0.01
PIN_MEMORY_POSITION = 7
ADVICE = "Pin batches with the loader's `pin_memory`, and upload with `non_blocking=True`."
WITHOUT_A_LOADER = "Make these values on the device or keep them there. Pin the rest, and pass `non_blocking=True`."


@rule("pin-memory", "Batches are uploaded from pageable memory")
def pin_memory(evidence: Evidence) -> Iterator[Problem]:
    """The GPU cannot read ordinary memory, so the driver first copies each batch into a pinned buffer while the
    script waits. A loader can pin batches ahead of time, and the upload can then run while the script goes on.

    **Fix.** `pin_memory=True` for the training loader, and `non_blocking=True` where its loop uploads a batch.
    Copies to the host are never touched. Class: `exact`.

    **Assumes** that nothing changes a batch in place while its upload may still be reading it. Where any line may, also
    through a view or a function, the batch is pinned and its upload goes on waiting.

    **Refused** where the script pins a buffer of its own, which it might refill while an upload still reads it.
    """
    loaders = _unpinned_loaders(evidence) if evidence.probed else []
    if preview := gpu_work.preview_of(evidence):
        pageable = [upload for upload in preview.uploads if gpu_work.is_regular(upload) and not upload.pinned]
        if not pageable:
            return
        loaders = [] if preview.loads_on_device else loaders  # pinning such a batch raises
        site: Site | None = pageable[0].site
        seen, cost = gpu_work.listed("These would upload and wait:", pageable), Cost()
    else:
        gpu = evidence.gpu_profile
        if gpu.pageable_upload_ms is None:
            raise NotMeasured("the trace does not say which uploads are from pinned memory")
        if gpu_work.share_of_step(evidence, gpu.pageable_upload_ms) < SMALLEST_SHARE:
            return
        copies = [copy for copy in gpu.copies if (copy.direction, copy.memory) == ("upload", "pageable")]
        idle_ms = sum(call.idle_after_ms for call in gpu.blocking_calls if call.kind == "upload")
        site = next((copy.site for copy in copies if copy.site), gpu_work.forward_site(evidence))
        seen = [
            f"Pageable uploads take {gpu.pageable_upload_ms:.3g} ms a step, and {idle_ms:.3g} ms of idle GPU follow."
        ]
        cost = evidence.cost(gpu_work.share_of_step(evidence, gpu.pageable_upload_ms + idle_ms), is_bound=True)
    yield Problem(
        site=loaders[0].stack[0] if loaders else site,
        title="Uploads come from pageable memory",
        evidence=seen,
        cost=cost,
        fix=partial(_pin, evidence, loaders),
        advice=None if loaders else WITHOUT_A_LOADER if preview else ADVICE,
    )


def _unpinned_loaders(evidence: Evidence) -> list[Loader]:
    in_step = [loader for loader in evidence.survey.loaders if loader.in_step and loader.stack]
    return [each for each in in_step if not each.pin_memory and not (each.dataset and each.dataset.on_device)]


def _pin(evidence: Evidence, loaders: list[Loader]) -> Fix:
    if not loaders:
        raise Declined("what is uploaded does not come from a DataLoader that could pin it")
    for call in evidence.program.library_calls:
        is_factory = call.name.rpartition(".")[0] == "torch"
        if call.name == ".pin_memory" or (is_factory and "pin_memory" in call.arguments.keywords):
            raise Declined(f"the script pins a buffer of its own at {call.site}")
    change = Rewrite()
    for loader in loaders:
        if loader.by_trainer and evidence.framework:
            change += frameworks.set_option(evidence, evidence.framework, "dataloader_pin_memory", True)
            continue
        source = evidence.source(loader.stack[0])
        called = source.qualified(source.call_at(loader.stack[0]).func) or ""
        if not called.endswith(".DataLoader") and evidence.origins.config_node(loader) is None:
            raise Declined(f"the loader at {loader.stack[0]} is not built by a call to `DataLoader`")
        uploads = _without_waiting(evidence, loader)
        given = evidence.origins.keyword(loader.stack, "pin_memory", PIN_MEMORY_POSITION)
        if given and given.source.code(given.node) != "False":
            origin = evidence.origins.origin(given, False) if evidence.survey.hydra else None
            if origin:
                change += origin.set_to(True) + Rewrite(uploads)
                continue
            raise Declined(f"the script decides on pinning itself, with `{given.source.code(given.node)}`")
        change += evidence.origins.give(loader, "pin_memory", "True", PIN_MEMORY_POSITION) + Rewrite(uploads)
    return Fix(
        title="Pin batches, and upload them without waiting",
        effect="exact",
        edits=change.edits,
        options=change.options,
        took_effect=lambda run: any(loader.pin_memory for loader in run.loaders),
    )


def _without_waiting(evidence: Evidence, loader: Loader) -> list[Edit]:
    """Only in the loop that fetches. A helper elsewhere may also move tensors back, where not waiting is unsafe."""
    if not loader.fetched_at:
        return []
    source = evidence.source(loader.fetched_at)
    fetch = source.statement_at(loader.fetched_at.line)
    loop = fetch if isinstance(fetch, cst.For) else source.enclosing(fetch, cst.For, cst.While)
    if not loop:
        return []
    changes = []
    for site in gpu_work.upload_sites(evidence):
        calls = [node for node in source.expressions_at(site) if method_name(node) in ("to", "cuda")]
        if site.file == source.file and site.line in source.lines(loop) and calls:
            call = cst.ensure_type(calls[0], cst.Call)
            is_plain = len(call.args) <= 1 and not any(arg.star for arg in call.args)
            # What a call makes on the spot is not pinned.
            if (
                is_plain
                and not argument(call, "non_blocking")
                and not source.find(cst.Call, gpu_work.moved_by(source, call))
                and NotChangedInPlace(Place(source, receiver(call))).holds(evidence.program)
            ):
                changes += edits.set_keyword(source, call, "non_blocking", "True")
    return changes
