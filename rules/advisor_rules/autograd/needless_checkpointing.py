from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from advisor.analysis import NeverUses, gpu_work
from advisor.engine import Declined, Evidence, Fix, NotApplicable, NotMeasured, Problem, rule
from advisor.patching import Rewrite
from advisor_rules.autograd._checkpoint_switches import Switch, find_switches
from advisor_rules.autograd._recomputation import Recomputation, Recomputed

SMALLEST_SHARE = 0.04
USABLE_ON_A_GPU, USABLE_ON_THE_HOST = 0.8, 0.6
FARTHEST = 32
"""Where nothing limits the inputs' size, there must be room for inputs this many times the largest seen."""
COPIES_OF_THE_REST = 3
"""Of what is kept outside the segments, such as logits: itself, its gradient and a temporary."""
MEMORY_CAPS = ("torch.cuda.set_per_process_memory_fraction", "resource.setrlimit")


@dataclass(frozen=True)
class Need:
    """The memory of a step without checkpointing."""

    as_seen: float
    at_worst: float
    worst: str
    is_a_limit: bool
    """Whether the script is known to allow batches of that size."""


@rule("needless-checkpointing", "Layers run twice, with memory to spare", needs=[Recomputation.name])
def needless_checkpointing(evidence: Evidence) -> Iterator[Problem]:
    """Checkpointing drops a layer's activations and computes them again in the backward pass. That buys memory with
    a second forward pass, which is wasted where the activations would fit anyway.

    **Found** by measuring the second pass and the tensors that it makes. Where batches vary in size, their memory is
    scaled to the tokenizer's or the model's limit, or to 32 times the largest batch seen if that is less. Attention
    scores are scaled by the square. The result must fit into 80% of the GPU's memory, or 60% of the host's.

    **Fix.** Switch it off where the script switches it on: `gradient_checkpointing_enable()`, `TrainingArguments`,
    PEFT's `prepare_model_for_kbit_training`, timm's `set_grad_checkpointing`, a setting of the script's own, or a call
    of `torch.utils.checkpoint`. The patch says how much memory the job then needs. Class: `rounding`.

    **Assumes** that the real job has as much memory as this machine, and that no line, run or not, caps it.

    **Refused** where the longest possible batch may not fit, and where the layers hold a BatchNorm, whose statistics
    the second pass updates again.
    """
    seen: Recomputed = evidence.collected(Recomputation.name)
    if not seen.passes:
        raise NotApplicable("no layer is checkpointed")
    if gpu_work.preview_of(evidence):
        raise NotMeasured("only a real GPU shows whether its memory is to spare")
    share = evidence.phase_share("backward") * median(each.recomputing_seconds / each.seconds for each in seen.passes)
    peak, capacity, usable = _memory(evidence)
    need = _need(evidence, seen, peak)
    if share < SMALLEST_SHARE or need.as_seen > usable or (need.is_a_limit and need.at_worst > usable):
        return
    switches = find_switches(evidence, seen.stacks)
    memory = f"Without checkpointing, a step needs about {_gb(need.as_seen)} for the largest batch seen"
    memory += f", and {_gb(need.at_worst)} for {need.worst}." if need.at_worst > need.as_seen else "."
    yield Problem(
        site=switches[0].site if switches else next((stack[0] for stack in seen.stacks if stack), None),
        title="Checkpointing runs layers twice, although their activations would fit",
        evidence=[
            f"Computing layers again takes {share:.0%} of a step, and spares at most"
            f" {_gb(max(each.bytes for each in seen.passes))}.",
            f"The job now takes {_gb(peak)} of {_gb(capacity)}. {memory}",
        ],
        cost=evidence.cost(share),
        fix=partial(_switch_off, seen, switches, need, usable, memory),
        advice="Switch checkpointing off, if the longest batch of the real job fits on the machine that runs it.",
    )


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.2g} MB"


def _memory(evidence: Evidence) -> tuple[float, float, float]:
    """The peak, the capacity, and the part of it that one process may plan with."""
    on_gpu = bool(evidence.settings.gpu)
    trends = [each for each in evidence.profile.memory if (each.device != "host") == on_gpu]
    capacity = evidence.gpu.bytes if on_gpu else evidence.environment.memory_bytes
    if not trends or not capacity or not (on_gpu or evidence.on_cpu):
        raise NotMeasured("layers are checkpointed, but the memory of their device is unknown")
    if limit := evidence.live.limit_bytes:
        return max(each.peak_bytes for each in trends), limit, USABLE_ON_A_GPU * limit
    usable = USABLE_ON_A_GPU if on_gpu else USABLE_ON_THE_HOST / evidence.settings.world_size
    return max(each.peak_bytes for each in trends), capacity, usable * capacity


def _need(evidence: Evidence, seen: Recomputed, peak: float) -> Need:
    largest = max(seen.passes, key=lambda each: each.bytes)
    as_seen = peak + largest.bytes
    if len(seen.passes) > 2 and _have_one_size(seen):
        return Need(as_seen, as_seen, "", is_a_limit=True)
    factor, worst, is_a_limit = float(FARTHEST), f"inputs {FARTHEST} times as large", False
    length = largest.length
    # A tokenizer's limit that a batch exceeds is that of a part, such as the prompt.
    longest = max(each.length or 0 for each in seen.passes)
    limits = [each for each in (seen.truncated_at, seen.model_limit) if each and each >= longest]
    if length and limits and min(limits) <= FARTHEST * length:
        factor, worst = min(limits) / length, f"rows of {min(limits):,} tokens"
        is_a_limit = min(limits) == seen.truncated_at
    rest = COPIES_OF_THE_REST * sum(call.saved_bytes for call in evidence.survey.forwards if call.in_step)
    linear = (largest.bytes - largest.square_bytes) * factor + rest * (factor - 1)
    return Need(as_seen, peak + linear + largest.square_bytes * factor**2, worst, is_a_limit)


def _have_one_size(seen: Recomputed) -> bool:
    """Apart from one shorter batch, as at the end of an epoch."""
    shapes = [each.shapes for each in seen.passes]
    usual = max(seen.passes, key=lambda each: each.bytes).shapes
    others = [each for each in shapes if each != usual]
    are_shorter = all([shape[1:] for shape in each] == [shape[1:] for shape in usual] for each in others)
    return bool(usual) and are_shorter and all(each == others[0] for each in others) and 2 * len(others) <= len(shapes)


def _switch_off(seen: Recomputed, switches: list[Switch], need: Need, usable: float, memory: str) -> Fix:
    if need.at_worst > usable:
        raise Declined(
            f"batches vary in size, and {need.worst} would need {_gb(need.at_worst)}: limit their size first"
        )
    if seen.updates_statistics:
        raise Declined("the second pass updates BatchNorm's statistics again, so they would change without it")
    if not switches:
        raise Declined("the place that switches it on was not found")
    change = sum((each.off() for each in switches), Rewrite())
    return Fix(
        title="Switch checkpointing off",
        effect="rounding",
        edits=change.edits,
        options=change.options,
        caveat=f"{memory} Keep checkpointing on a smaller device, or with larger batches.",
        assumes=[NeverUses(MEMORY_CAPS, "may leave the job less memory than the machine has")],
    )
