"""Who holds the peak, and how the job stands to its memory limit, in words."""

from advisor.model.memory import HOST, Fit, Holder, Kind, MemoryUse, Moment, Peak
from advisor.model.report import Report
from advisor_reports import formats

WHEN: dict[Moment, str] = {
    "set-up": "at the end of the set-up",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
    "evaluation": "in evaluation",
    "between steps": "between steps",
}
KINDS: dict[Kind, str] = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "temporaries": "temporaries",
    "data": "data",
}
WHAT_HELPS: dict[Kind, str] = {
    "weights": "a smaller model, or weights of fewer bits",
    "gradients": "training fewer weights, as with LoRA",
    "optimizer": "an optimizer with less state, or 8-bit state",
    "activations": "shorter inputs, or mixed precision on a GPU",
    "temporaries": "a cheaper form of the line that makes the largest tensor",
    "data": "leaving the data on disk, and reading each sample when it is needed",
}
SMALLEST_SHARE = 0.02


def where(device: str) -> str:
    return "the host" if device == HOST else device


def kinds_of(peak: Peak) -> list[tuple[str, int]]:
    return [(KINDS[kind], size) for kind, size in sorted(peak.kinds.items(), key=lambda item: -item[1]) if size]


def origin(holder: Holder) -> str:
    return " at ".join(f"`{each}`" for each in (holder.name, holder.site) if each)


def form(holder: Holder) -> str:
    return f"{holder.count} {formats.TIMES} " * (holder.count > 1) + f"{holder.shape} {holder.dtype}"


def peak_in_words(use: MemoryUse) -> str:
    peak = use.peaks[0]
    notable = (
        f"{kind} {formats.size(size)}" for kind, size in kinds_of(peak) if size > SMALLEST_SHARE * peak.tensor_bytes
    )
    words = f"{WHEN[peak.moment].capitalize()}, tensors on {where(use.device)} hold {formats.size(peak.tensor_bytes)}"
    words += f": {', '.join(notable)}." if peak.tensor_bytes else "."
    return words + " The set-up needed more than that for a while." * (peak.moment == "set-up")


def holders_in_words(use: MemoryUse) -> str:
    largest = next(iter(use.peaks[0].holders), None)
    if not largest:
        return peak_in_words(use)
    made = f", from {origin(largest)}" if origin(largest) else ""
    return f"{peak_in_words(use)} The largest part is {form(largest)}{made} ({formats.size(largest.bytes)})."


def statements(report: Report) -> list[tuple[str, str]]:
    """Each with its label."""
    said = [("Who holds the peak", holders_in_words(use)) for use in report.profile.memory_use[:1] if use.peaks]
    if fit := report.fit:
        said = [("Memory limit", _standing(fit)), *said, ("What else would help", _what_else(report, fit))]
    return [(label, text) for label, text in said if text]


def _standing(fit: Fit) -> str:
    limit = f"{formats.size(fit.limit_bytes)} on {where(fit.device)}" + ", which is what this machine has" * (
        not fit.is_given
    )
    words = [f"{limit}."]
    if fit.outcome == "fitted already":
        words.append("The job fits as it is" + ", and with the patch too" * bool(fit.after_bytes) + ".")
    elif fit.before_bytes:
        words.append("The original goes over it.")
    if fit.died_of:
        words.append("The original runs out of memory.")
    if forecast := fit.forecast:
        sizes = ", ".join(map(str, forecast.measured_at))
        need = f"It needs about {formats.size(forecast.needed_bytes)} for its batches of {forecast.batch_size}"
        need += f", as predicted from batches of {sizes}."
        fitting = forecast.fitting_batch_size
        words += [need] * bool(fit.died_of)
        if fitting != forecast.batch_size:
            words.append(
                f"Batches of {fitting} would fit, but change training." if fitting else "No batch size would fit."
            )
    if fit.outcome == "fits with the patch" and fit.compared_at_batch_size:
        words.append(f"The patch ran at full size, and was compared at batches of {fit.compared_at_batch_size}.")
    if fit.outcome == "fits with the patch" and (parts := fit.compared_in_evaluation_parts):
        words.append(f"For the comparison, both versions ran each model call of their evaluation in {parts} parts.")
    return " ".join([*words, *fit.gaps])


def _what_else(report: Report, fit: Fit) -> str:
    use = next((each for each in report.profile.memory_use if each.device == fit.device and each.peaks), None)
    if fit.outcome != "does not fit" or not use:
        return ""
    peak = use.peaks[0]
    largest = sorted(peak.kinds, key=lambda kind: -peak.kinds[kind])[:2]
    helps = [WHAT_HELPS[kind] for kind in largest if peak.kinds[kind] > 5 * SMALLEST_SHARE * peak.tensor_bytes]
    beside = min(each.total_bytes - each.tensor_bytes for each in use.peaks)
    libraries = (
        f" {'Python and its libraries take' if fit.device == HOST else 'CUDA itself takes'} {formats.size(beside)}."
    )
    return f"More memory, or {'; or '.join(helps) or 'a smaller model'}." + libraries * (beside > fit.limit_bytes / 2)
