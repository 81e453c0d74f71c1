from collections.abc import Callable, Iterator
from functools import partial

import libcst as cst

from advisor.analysis import Assumption, NotChangedInPlace, Place, gpu_work
from advisor.engine import Cost, Declined, Evidence, Fix, NotApplicable, Problem, rule
from advisor.model.trace import GpuProfile
from advisor.patching import Source, argument, edits, method_name, receiver
from advisor_rules.host._round_trips import RoundTrip, round_trips, stay_on_device

SMALLEST_SHARE = 0.01
SMALLEST_MODEL = 100_000
"""With fewer parameters, launching a kernel tends to take longer than the CPU needs for the work."""
CONSTANT = {f"torch.{name}" for name in ("zeros", "ones", "full", "eye", "arange")}
RANDOM = {f"torch.{name}" for name in ("rand", "randn", "randint", "randperm")}

Move = tuple[Source, cst.Call]


@rule("idle-accelerator", "Work is done on the CPU beside a GPU")
def idle_accelerator(evidence: Evidence) -> Iterator[Problem]:
    """A model that stays on the CPU leaves the GPU unused. A tensor that is filled on the CPU and then uploaded makes
    the script wait for the GPU in every step, although the GPU could have filled it in place. So does
    one that is brought to the host only to be uploaded again.

    **Fix.** Have a device that is fixed to `"cpu"` prefer CUDA, pass `device=` where the tensor is made, or drop the
    `.cpu()` of a round trip. Class: `exact` for constants, `rounding` for a round trip, and `random-stream` where the
    GPU's generator takes over.

    **Assumes** that nothing changes the result of a round trip in place, since it may no longer be a copy. For a move
    to the GPU, that code which did not run also works there: a bare `numpy()` in it rules the fix out.

    **Refused** where the script has no one place that names its device, and for a round trip through NumPy or a
    variable. A tensor that is drawn from the script's own generator is left alone.
    """
    if evidence.settings.gpu_available and evidence.on_cpu:
        yield _unused_gpu(evidence)
        return
    gpu = None if evidence.survey.preview else evidence.gpu_profile
    if uploads := list(_built_then_uploaded(evidence)):
        title, fix = "Tensors are made on the CPU and uploaded in every step", partial(_make_on_device, uploads)
        yield from _if_costly(evidence, gpu, uploads, title, fix)
    if trips := list(round_trips(evidence)):
        moves = [(trip.source, call) for trip in trips for call in (trip.download, trip.upload)]
        title, fix = "Tensors go to the host and back in every step", partial(_end_round_trips, evidence, trips)
        yield from _if_costly(evidence, gpu, moves, title, fix)


def _if_costly(
    evidence: Evidence, gpu: GpuProfile | None, moves: list[Move], title: str, fix: Callable[[], Fix]
) -> Iterator[Problem]:
    cost = Cost()
    if gpu:
        lines = {(source.file, line) for source, call in moves for line in source.lines(call)}
        waits = [call for call in gpu.blocking_calls if call.site and (call.site.file, call.site.line) in lines]
        copies = [copy for copy in gpu.copies if copy.site and (copy.site.file, copy.site.line) in lines]
        ms = sum(wait.idle_after_ms for wait in waits) + sum(copy.device_ms for copy in copies)
        if (share := gpu_work.share_of_step(evidence, ms)) < SMALLEST_SHARE:
            return
        cost = evidence.cost(share, is_bound=True)
    seen = [f"{source.site(call)}: `{source.code(call)}`" for source, call in moves[: gpu_work.MOST_LISTED]]
    yield Problem(
        site=moves[0][0].site(moves[0][1]),
        title=title,
        evidence=seen if gpu else [*gpu_work.listed("These would copy and wait:", []), *seen],
        cost=cost,
        fix=fix,
    )


def _end_round_trips(evidence: Evidence, trips: list[RoundTrip]) -> Fix:
    changes = [edit for trip in trips for edit in stay_on_device(evidence, trip)]
    # The round trip made a copy, and without it the result may share the original's memory.
    shared: list[Assumption] = [NotChangedInPlace(Place(trip.source, trip.upload)) for trip in trips]
    return Fix(title="Keep the tensors on the device", effect="rounding", edits=changes, assumes=shared)


def _unused_gpu(evidence: Evidence) -> Problem:
    parameters = sum(model.parameters for model in evidence.survey.models)
    if parameters < SMALLEST_MODEL:
        raise NotApplicable("the model is too small to gain from a GPU")
    return Problem(
        site=gpu_work.forward_site(evidence),
        title="This machine has a GPU, and the model runs on the CPU",
        evidence=[f"All {parameters:,} parameters are on the CPU, and CUDA was never started."],
        cost=evidence.cost(sum(map(evidence.phase_share, ("forward", "backward", "update"))), is_bound=True),
        fix=partial(_prefer_cuda, evidence),
        advice="Move the model and each batch to the GPU with `.to(device)`.",
    )


def _prefer_cuda(evidence: Evidence) -> Fix:
    literals = {}
    for source in evidence.project.sources():
        for assignment in source.find(cst.Assign):
            value, name = assignment.value, source.code(assignment.targets[0].target)
            if isinstance(value, cst.Call) and source.qualified(value.func) == "torch.device" and len(value.args) == 1:
                value = value.args[0].value
            moves = [call for call in source.calls_to(".to") if call.args and source.code(call.args[0].value) == name]
            is_cpu = isinstance(value, cst.SimpleString) and value.evaluated_value == "cpu"
            is_only_choice = is_cpu and len(source.assignments(name)) == 1
            if is_only_choice and any(evidence.ran(source.file, source.lines(call)) for call in moves):
                literals[value] = source
    if len(literals) != 1:
        raise Declined("the script has no one place that fixes its device to the CPU")
    for call in evidence.program.calls(".numpy"):
        if not evidence.program.ran(call) and not call.source.calls_to(".cpu", within=call.node):
            raise Declined(f"{call.site} did not run, and `numpy()` raises for a tensor on a GPU")
    ((literal, source),) = literals.items()
    available, imports = edits.reference(source, "torch.cuda.is_available")
    return Fix(
        title="Use the GPU where there is one",
        effect="random-stream",
        edits=imports + edits.surround(source, literal, f"{source.quoted('cuda')} if {available}() else ", ""),
        took_effect=lambda run: any(model.device.startswith("cuda") for model in run.models),
        start_seconds=3,
    )


def _built_then_uploaded(evidence: Evidence) -> Iterator[Move]:
    for source, call in gpu_work.moves_at(evidence, gpu_work.upload_sites(evidence)):
        if not isinstance(factory := gpu_work.moved_by(source, call), cst.Call):
            continue
        # With `requires_grad`, the leaf that gets the gradient would move as well.
        special = any(argument(factory, name) for name in ("generator", "device", "out", "pin_memory", "requires_grad"))
        is_plain = not special and not any(arg.star == "**" for arg in factory.args) and not factory.lpar
        if source.qualified(factory.func) in CONSTANT | RANDOM and is_plain and _device_of(source, call):
            yield source, call


def _device_of(source: Source, upload: cst.Call) -> str | None:
    if not upload.args:
        return source.quoted("cuda") if method_name(upload) == "cuda" else None
    given = argument(upload, "device", 0)
    if not given or len(upload.args) > 1 or method_name(upload) == "cuda":
        return None
    # `.to(other)` also takes a tensor, which `device=` does not.
    return source.code(given.value) if given.keyword or _names_a_device(source, given.value) else None


def _names_a_device(source: Source, node: cst.BaseExpression) -> bool:
    if isinstance(node, cst.IfExp):
        return _names_a_device(source, node.body)
    if isinstance(node, cst.Call):
        return source.qualified(node.func) == "torch.device"
    if isinstance(node, cst.Name):
        values = [each.value for each in source.assignments(node.value) if not isinstance(each.value, cst.Name)]
        return bool(values) and all(value and _names_a_device(source, value) for value in values)
    is_attribute = isinstance(node, cst.Attribute) and node.attr.value == "device"
    return is_attribute or isinstance(node, cst.SimpleString | cst.FormattedString)


def _make_on_device(uploads: list[Move]) -> Fix:
    changes, draws = [], False
    for source, call in uploads:
        factory = cst.ensure_type(gpu_work.moved_by(source, call), cst.Call)
        changes += edits.set_keyword(source, factory, "device", _device_of(source, call) or "")
        changes += edits.splice(source, source.span(receiver(call) or factory)[1], source.span(call)[1], "")
        draws |= source.qualified(factory.func) in RANDOM
    return Fix(title="Make the tensors on the device", effect="random-stream" if draws else "exact", edits=changes)
