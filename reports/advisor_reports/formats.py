"""Numbers and users' text, written the same way in every report. None reads as "not measured"."""

import re

from advisor.model.report import Cost, Speedup

NOT_MEASURED = "not measured"
TIMES = "\N{MULTIPLICATION SIGN}"

# Terminal escapes, marks that reorder text, and surrogates, which cannot be written as UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CODE_SPAN = re.compile(r"`([^`\n]+)`")


def number(value: float | None) -> str:
    """Three significant digits, or all of the whole part."""
    if value is None:
        return NOT_MEASURED
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("x") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def milliseconds(ms: float | None) -> str:
    if ms is None:
        return NOT_MEASURED
    unit, length = _unit(ms)
    return f"{number(ms / length)} {unit}"


def times(*values_ms: float) -> list[str]:
    """Times to compare, in the unit of the shortest unless the longest would then need four digits."""
    unit, length = _unit(min(values_ms))
    if max(values_ms) >= 999.5 * length:
        return [milliseconds(ms) for ms in values_ms]
    return [f"{number(ms / length)} {unit}" for ms in values_ms]


def _unit(ms: float) -> tuple[str, float]:
    units = ("h", 3.6e6, 5.4e6), ("min", 6e4, 1.2e5), ("s", 1e3, 999.5), ("ms", 1, 0.1)
    fitting = ((unit, length) for unit, length, used_from in units if abs(ms) >= used_from)
    return next(fitting, ("µs", 1e-3) if ms else ("ms", 1))


def seconds(value: float | None) -> str:
    return milliseconds(None if value is None else value * 1e3)


def size(count: float | None) -> str:
    if count is None:
        return NOT_MEASURED
    for unit, length in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= length * 0.9995:
            return f"{number(count / length)} {unit}"
    return f"{count:.0f} B"


def flops(count: float) -> str:
    units = ("PFLOP", 1e15), ("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6), ("kFLOP", 1e3)
    unit, length = next(((unit, length) for unit, length in units if count >= length * 0.9995), ("FLOP", 1))
    return f"{number(count / length)} {unit}"


def percent(share: float | None) -> str:
    if share is None:
        return NOT_MEASURED
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.0995 or 0.995 <= share < 1 else f"{share:.0%}"


def ratio(value: float) -> str:
    return f"{value:.2f}{TIMES}" if value < 10 else f"{value:.1f}{TIMES}"


def interval(measured: Speedup) -> str:
    return f"{ratio(measured.low)} to {ratio(measured.high)}"


def speedup(measured: Speedup | None) -> str:
    return f"{ratio(measured.estimate)} ({interval(measured)})" if measured else NOT_MEASURED


def size_change(before: int, after: int) -> str:
    return (
        f"{'rose' if after > before else 'fell'} by {size(abs(after - before))}"
        if after != before
        else "stayed the same"
    )


def cost(measured: Cost, period: str) -> str:
    parts = []
    if measured.share is not None:
        time = "" if measured.ms_per_step is None else f" ({milliseconds(measured.ms_per_step)})"
        parts.append(f"{percent(measured.share)} of {period}{time}")
    elif measured.ms_per_step is not None:
        parts.append(f"{milliseconds(measured.ms_per_step)} in {period}")
    if measured.epoch_share is not None and measured.epoch_share > (measured.share or 0) + 0.05:
        parts.append(f"{percent(measured.epoch_share)} of an epoch")
    if measured.job_share is not None:
        parts.append(f"{percent(measured.job_share)} of the job")
    if measured.bytes is not None:
        parts.append(f"{size(measured.bytes)} of memory")
    if not parts:
        return f"cost {NOT_MEASURED}"
    return ("at most " if measured.is_bound else "") + ", ".join(parts)


def shape(dimensions: list[int] | None) -> str:
    if dimensions is None:
        return NOT_MEASURED
    return TIMES.join(map(str, dimensions)) or "scalar"


def printable(text: str, limit: int) -> str:
    clipped = text if len(text) <= limit else text[: limit - 1] + "…"
    return _UNPRINTABLE.sub("\ufffd", clipped.replace("\r\n", "\n"))


def one_line(text: str, limit: int) -> str:
    return printable(" ".join(text.split()), limit)


def short_place(place: str, limit: int = 44) -> str:
    """Without the outer folders of a long path."""
    while len(place) > limit and "/" in (rest := place.removeprefix("…/")):
        place = "…/" + rest.partition("/")[2]
    return place


def sentence(text: str) -> str:
    """Closes a phrase, so that another can follow it."""
    return text if text.endswith((".", "!", "?", "…")) else text + "."


def code_spans(text: str) -> list[tuple[str, bool]]:
    """The pieces of a text, each with whether it stood between backticks."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_CODE_SPAN.split(text)) if piece]
