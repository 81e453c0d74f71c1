"""How far apart the printed lines and the saved files of two runs are."""

import math
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from advisor.model.gating import GateRun, Line, SavedFile
from advisor.trials.gate.deviations import SAME_BITS, Deviation, Kind, apart, by

NUMBER = re.compile(r"(?:(?<![\w.])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d*)?(?:[eE][-+]?\d+)?")
_AMOUNT = r"\d[\d,.]*(?:e[-+]?\d+)?"
NOT_A_RESULT = re.compile(
    "|".join(
        [
            r"\x1b\[[\d;]*\w|0x[\da-f]+|\S*/adv\w{8}/\S*|\.(?:py|ipynb)\W{1,3}(?:line )?\d+",
            r"\d{4}[-/]?\d\d[-/]?\d\d(?:[ T_-]\d\d[:-]?\d\d(?:[:-]?\d\d)?(?:[.,]\d+)?)|\d{4}[-/]\d\d[-/]\d\d",
            r"(?<![\w.])\d+:\d\d(?::\d\d)?(?:[.,]\d+)?(?![\d.])|[a-z]{3}\d\d_\d\d-\d\d-\d\d",
            rf"{_AMOUNT}\s?(?:[mnuµ]?s|secs?|seconds?|mins|minutes?|(?:min|[hm])(?! [-\d]+\.)|hours?|[kmg]i?b"
            r"|\w*/s(?:ec)?|s/\w+)\b(?![_=:])",
            r"(?:(?<![a-z])(?:time|eta|took|secs?|seconds|ms|dt|fps|sps|mem|rss|pid|flos|mfu)(?![a-z])|elapsed|duration"
            r"|throughput|runtime|walltime|timestamp|memory(?!_loss)|latency|/s\b|per[_ ]sec)"
            rf"\w*\W{{0,4}}{_AMOUNT}(?: ?\( ?{_AMOUNT}\))?",
            r"\w*(?:workers?|pin_memory|prefetch|persistent|fused|foreach|bf16|fp16|tf32|mixed_precision|threads"
            r"|compile|benchmark|anomaly|batch_size|optim\b)\w*\W{1,4}[\w.-]+",
        ]
    ),
    re.IGNORECASE,
)
"""Colours, addresses, places in the code, dates, durations, rates, memory, and the settings that tune speed."""
SETTINGS = re.compile(r"^(.*?(?<![a-z])(?:args|config|cfg|hparams|hyper_parameters|opts?|settings)(?![a-z]))[/.]", re.I)
"""A saved copy of the options. What they do shows in training."""
OPTIMIZER_STATE = re.compile(r"/(?:state|param_groups)/")


@dataclass(frozen=True)
class Said:
    text: str
    update: int
    must_stay: bool = True
    """False for what a script says while it sets up, and for warnings."""
    changed_lines: Sequence[Line] | None = None

    @property
    def figures(self) -> list[str]:
        return NUMBER.findall(NOT_A_RESULT.sub("~", self.text))

    @property
    def form(self) -> str:
        return " ".join(NUMBER.sub(" # ", NOT_A_RESULT.sub(" ", self.text)).split())


def in_outputs(old: GateRun, new: GateRun) -> Iterator[Deviation]:
    both_ended = old.ended == new.ended == "completed"
    last = math.inf if both_ended else min(len(old.updates), len(new.updates))
    before, after = (
        [
            Said(each.text, each.update, each.has_begun and each.stream != "stderr", each.changed_lines)
            for each in run.printed
            if each.update < last
        ]
        for run in (old, new)
    )
    yield from compare_lines("printed", "It prints", before, after)
    if both_ended:
        yield from _in_files(old, new)


def compare_lines(kind: Kind, verb: str, old: list[Said], new: list[Said]) -> Iterator[Deviation]:
    """Lines are matched by their words. A patch may add lines of its own."""
    before, after = _by_form(old), _by_form(new)
    added = [lines for form, lines in after.items() if form not in before]
    for form, lines in before.items():
        others = after.get(form, [])
        for a, b in zip(lines, others, strict=False):
            for position, size in enumerate(map(_figures_apart, a.figures, b.figures)):
                if size:
                    words = f"{verb} `{b.text[:200]}` in place of `{a.text[:200]}`."
                    yield Deviation(kind, b.update, size, words, f"{form} {position}", changed_lines=b.changed_lines)
        if len(lines) == len(others) or not lines[0].must_stay:
            continue
        if others:
            odd = max(lines, others, key=len)[min(len(lines), len(others))]
            words = f"{verb} {len(others)} lines like `{odd.text[:200]}`, and the original {len(lines)}."
            yield Deviation(kind, odd.update, math.inf, words, form)
        elif (lines[0].figures or added or kind != "printed") and not any(_says_more(lines, each) for each in added):
            words = f"{verb} no line like `{lines[0].text[:200]}`"
            words += f", but has `{added[0][0].text[:200]}`." if added else "."
            yield Deviation(kind, lines[0].update, math.inf, words, form)


def _by_form(lines: list[Said]) -> dict[str, list[Said]]:
    forms: defaultdict[str, list[Said]] = defaultdict(list)
    for line in lines:
        forms[line.form].append(line)
    return forms


def _says_more(old: list[Said], new: list[Said]) -> bool:
    """Whether the lines were only reworded: every figure is still there."""

    def holds_all(a: Said, b: Said) -> bool:
        rest = iter(b.figures)
        return bool(a.figures) and all(any(_figures_apart(x, y) < 1e-4 for y in rest) for x in a.figures)

    return len(old) == len(new) and all(map(holds_all, old, new))


def _figures_apart(first: str, second: str) -> float:
    """Beyond one unit in the last digit shown, which the least rounding can flip."""
    if first == second:
        return 0.0
    a, b = (float(text.replace(",", "")) for text in (first, second))
    slack = 1e-7 * (max(abs(a), abs(b)) > 1e-4)
    for digits, _, exponent in (text.lower().partition("e") for text in [max(first, second, key=len)]):
        if "." in digits and len(digits.replace(".", "").lstrip("-0")) > 1:
            slack += 1.001 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    distance = abs(a - b) - slack
    return distance / max(abs(a), abs(b)) if distance > 0 else 0.0


def _in_files(old: GateRun, new: GateRun) -> Iterator[Deviation]:
    times, left = [update.time for update in old.updates], {file.name: file for file in new.files}
    renamed = [file for file in new.files if file.name not in {each.name for each in old.files}]
    for file in old.files:
        update, family = bisect(times, file.time), _family(file.name)
        other = left.get(file.name) or next((each for each in renamed if _family(each.name) == family), None)
        if not other:
            yield Deviation("saved text", update, math.inf, f"It does not write {file.name}.", family, file=file.name)
            continue
        renamed = [each for each in renamed if each is not other]
        for found in _in_file(file, other, update):
            yield replace(found, file=file.name, figure=f"{family} {found.figure}")


def _family(name: str) -> str:
    """A name may hold the time, or a figure."""
    return re.sub(r"\d[\d.:_-]*", "#", name)


def _in_file(old: SavedFile, new: SavedFile, update: int) -> Iterator[Deviation]:
    if old.name != new.name:
        yield from compare_lines("saved text", "It writes", [Said(old.name, update)], [Said(new.name, update)])
    if (old.size and not old.digest) or (new.size and not new.digest):  # one of a long series
        return
    if old.digest != new.digest:
        yield Deviation(
            "saved bytes", update, math.inf, f"{old.name} has other bytes, in a format that cannot be read."
        )
        return
    largest = max((each.sketch.norm or 0 for each in old.tensors.values()), default=0)
    for path in dict.fromkeys([*old.tensors, *new.tensors]):
        a, b, name = old.tensors.get(path), new.tensors.get(path), f"`{path}` in {old.name}" if path else old.name
        if not a or not b or a.form != b.form:
            fault = f"is {b.form}, and was {a.form}" if a and b else "is missing" if a else "is new"
            yield Deviation("saved tensor", update, math.inf, f"{name} {fault}.", f"{path} form", path or None)
        elif (
            size := apart(a.sketch, b.sketch, 0 if OPTIMIZER_STATE.search(path) else min(1e-3, 1e-6 * largest))
        ) > SAME_BITS:
            yield Deviation("saved tensor", update, size, f"{name} {by(size)}.", path, path or None)
    if not SETTINGS.match(old.name.rpartition("/")[2]):
        before, after = ([Said(line, update) for line in _results(file.lines)] for file in (old, new))
        yield from compare_lines("saved text", f"In {old.name} it writes", before, after)


def _results(lines: list[str]) -> list[str]:
    """A saved option has to be there. Its value may tune speed, unless it has a fraction."""
    is_option = [bool(SETTINGS.match(line)) and not re.search(r" = -?\d*\.\d", line) for line in lines]
    return [line.partition(" = ")[0] if option else line for line, option in zip(lines, is_option, strict=True)]
