"""What the GPU rules share. Their evidence is a live GPU, a trace of one, or a preview."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import libcst as cst

from advisor.analysis.evidence import Evidence
from advisor.model.base import Edit, Site
from advisor.model.device import Preview, WouldBe
from advisor.patching import edits
from advisor.patching.source import Declined, Source, method_name, receiver

CONVOLUTIONS = {f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3)}
RNNS = {"RNN", "LSTM", "GRU"}
MOST_LISTED = 8


def preview_of(evidence: Evidence) -> Preview | None:
    return evidence.survey.preview if evidence.probed else None


def called(work: WouldBe) -> str:
    return f"`{work.name}`" + (f" in `{work.inside}`" if work.inside else "")


def is_regular(work: WouldBe) -> bool:
    """A survey's steps include the first of each epoch, where occasional work such as logging falls."""
    return work.share_of_steps > 0.5 and work.calls_per_step >= 0.5


def listed(heading: str, work: Sequence[WouldBe]) -> list[str]:
    calls: defaultdict[str, float] = defaultdict(float)
    for each in work:
        calls[f"{each.site}: {called(each)}"] += each.calls_per_step
    lines = [f"{call}, {count:.3g} a step." for call, count in calls.items()]
    rest = [f"And {len(lines) - MOST_LISTED} more."] if len(lines) > MOST_LISTED else []
    return [f"Preview, with no GPU time measured. {heading}", *lines[:MOST_LISTED], *rest]


def capability(evidence: Evidence) -> tuple[int, int] | None:
    """None in a preview, and for a trace that does not name its device."""
    if evidence.probed:
        return None if evidence.survey.preview else evidence.gpu.capability
    return evidence.trace.device.capability if evidence.trace.device else None


def is_rocm(evidence: Evidence) -> bool:
    if evidence.probed:
        return evidence.settings.rocm
    return bool(evidence.trace.device and evidence.trace.device.platform == "rocm")


def math_ms(evidence: Evidence, precisions: Collection[str] = (), kinds: Collection[str] = ()) -> float:
    """Kernel time per step. An empty filter lets everything through."""
    return sum(
        each.device_ms
        for each in evidence.gpu_profile.math
        if each.precision in (precisions or [each.precision]) and each.kind in (kinds or [each.kind])
    )


def share_of_step(evidence: Evidence, ms: float) -> float:
    """The profiler slows the host and not the kernels, so live figures are set against the unprofiled step."""
    return min(1.0, ms / evidence.step_ms)


def launch_bound_share(evidence: Evidence) -> float:
    """The profiler stretches each gap between kernels, so live gaps only divide up the unprofiled step's idle time."""
    gpu = evidence.gpu_profile
    if not evidence.probed:
        return share_of_step(evidence, gpu.idle.launch_ms)
    idle_share = max(0.0, 1 - share_of_step(evidence, gpu.busy_ms) - evidence.phase_share("data"))
    gaps_ms = gpu.idle_ms - (gpu.idle.loader_ms or 0)
    return idle_share * min(1.0, gpu.idle.launch_ms / gaps_ms) if gaps_ms > 0 else 0.0


def layers(evidence: Evidence) -> set[str]:
    return {layer for model in evidence.survey.models for layer in model.layers}


def forward_site(evidence: Evidence) -> Site | None:
    """Where a step first calls a model."""
    if not evidence.probed:
        return None
    return next((call.stack[0] for call in evidence.survey.forwards if call.in_step and call.stack), evidence.step_site)


def upload_sites(evidence: Evidence) -> list[Site]:
    """The `.to()` and `.cuda()` calls that move a tensor from the host in a step."""
    if preview := evidence.survey.preview:
        return [upload.site for upload in preview.uploads if upload.name in ("to", "cuda") and not upload.inside]
    moves = [op for op in evidence.survey.operations if op.name in ("to", "cuda") and op.calls_in_steps and op.inputs]
    return [op.site for op in moves if op.output and (op.inputs[0].device, op.output.device) == ("cpu", "cuda")]


def moves_at(evidence: Evidence, sites: Sequence[Site]) -> Iterator[tuple[Source, cst.Call]]:
    """The `.to()`, `.cuda()` and `.cpu()` calls at these sites."""
    for site in dict.fromkeys(sites):
        source = evidence.source(site)
        call = next((node for node in source.expressions_at(site) if method_name(node) in ("to", "cuda", "cpu")), None)
        if isinstance(call, cst.Call):
            yield source, call


def moved_by(source: Source, move: cst.Call) -> cst.BaseExpression | None:
    """The tensor that a `.to()` or `.cuda()` moves, without a `Variable` around it."""
    moved = receiver(move)
    is_variable = isinstance(moved, cst.Call) and source.qualified(moved.func) == "torch.autograd.Variable"
    if isinstance(moved, cst.Call) and is_variable and len(moved.args) == 1:
        return moved.args[0].value
    return moved


def assignments_to(evidence: Evidence, *names: str) -> list[tuple[Source, cst.Assign]]:
    """Where the script sets a flag such as `torch.backends.cudnn.enabled`, under any alias."""
    return [
        (source, assignment)
        for source in evidence.project.sources()
        for assignment in source.find(cst.Assign)
        if any(source.qualified(each.target) in names for each in assignment.targets)
    ]


def set_flag(evidence: Evidence, flag: str, value: str | bool) -> list[Edit]:
    """Set one of torch's flags below the imports of a file that already imports torch."""
    for source in (evidence.entry, evidence.source(evidence.step_site)):
        if any(name.partition(".")[0] == "torch" for name in source.imports.values()):
            spelled, imports = edits.reference(source, flag)
            code = source.quoted(value) if isinstance(value, str) else value
            return imports + edits.after_imports(source, f"{spelled} = {code}")
    raise Declined("neither the script nor the file with its loop imports torch")
