"""What every report says of the original's step: its slowest modules, and how far it is from the device's limit."""

from advisor.model.profile import Arithmetic
from advisor.model.report import Report
from advisor_reports import formats, modules

NEAR_THE_LIMIT = 0.7
OPAQUE_LINE_SHARE = 0.5
"""A line with more of a step than this, such as `trainer.train()`, tells little."""
MOST_MODULES = 3


def statements(report: Report) -> list[tuple[str, str]]:
    """Each with its label."""
    arithmetic = None if report.crash else report.profile.arithmetic
    said = [("Slowest modules", _slowest_modules(report)), ("Arithmetic limit", arithmetic and _limit(arithmetic))]
    return [(label, text) for label, text in said if text]


def rates(arithmetic: Arithmetic) -> list[str]:
    """The working behind the limit, a sentence for each precision."""
    return [
        f"{formats.flops(each.flops)} a step in {each.precision}. "
        f"Large test products ran at {formats.flops(each.flops_per_second)}/s "
        f"on {formats.counted(each.threads, 'thread') if each.threads else 'the GPU'}."
        for each in arithmetic.products
    ]


def _limit(arithmetic: Arithmetic) -> str:
    if arithmetic.share is None:
        return f"{formats.NOT_MEASURED}: {arithmetic.not_measured}."
    least, share = formats.milliseconds(arithmetic.least_ms), formats.percent(arithmetic.share)
    rate = f"at this {'GPU' if arithmetic.threads is None else 'CPU'}'s measured rate"
    if arithmetic.is_bound:
        return (
            f"The original's matrix products need at most {share} of its step ({least}) {rate}. "
            "The machine may be faster: one thread beat all of the script's, as happens when cores are busy."
        )
    outlook = (
        "Little is left to gain, except with less arithmetic or fewer bits."
        if arithmetic.share >= NEAR_THE_LIMIT
        else "The rest is other work, waiting, or products too small for that rate."
    )
    return f"The original's matrix products need {share} of its step ({least}) {rate}. {outlook}"


def _slowest_modules(report: Report) -> str:
    step_ms, named = report.summary.step_ms, [part for part in modules.parts_of(report) if part.name]
    if not step_ms or len(named) < 2 or not any(line.share > OPAQUE_LINE_SHARE for line in report.profile.lines):
        return ""
    return ", ".join(_module(part, step_ms) for part in named[:MOST_MODULES]) + "."


def _module(part: modules.Part, step_ms: float) -> str:
    forward, backward = formats.percent(part.forward_ms / step_ms), formats.percent(part.backward_ms / step_ms)
    name = f"`{part.name}`" + " itself" * part.is_rest
    return f"{name} (forward {forward}, backward {backward})" if part.backward_ms else f"{name} ({forward})"
