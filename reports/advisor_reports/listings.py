"""The user's code and its diffs, as the lines that the page shows."""

import re
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from textwrap import dedent

_HUNK = re.compile(r"@@ (?:-(\d+)\S* \S+|(cell \d+, line \d+)) @@")
_KINDS = {"+": "added", "-": "removed", "\\": "meta"}
_TOKEN = re.compile(r"\w+|\s+|.")
LEAST_LIKENESS = 0.5
MOST_TOKENS = 200
"""Comparing two lines takes quadratic time."""

Pieces = list[tuple[str, bool]]


def diff_lines(diff: str) -> list[tuple[str, str]]:
    """The kind and text of each line. Git's headers become one line that names the place."""
    lines, rows, file = diff.removesuffix("\n").split("\n"), list[tuple[str, str]](), ""
    for above, line in zip(["", *lines], lines, strict=False):
        if above.startswith("--- a/") and line.startswith("+++ b/"):
            file = line.removeprefix("+++ b/").rstrip("\t")
            rows.pop()
        elif hunk := _HUNK.match(line):
            rows.append(("place", f"{file}, {hunk[2] or f'line {hunk[1]}'}"))
        else:
            rows.append((_KINDS.get(line[:1], ""), line))
    return rows


def marked(lines: list[tuple[str, str]]) -> list[tuple[str, Pieces]]:
    """Each line in pieces, with whether the piece sets it apart from the line that it replaces or is replaced by."""
    pieces = [[(text, False)] for _, text in lines]
    runs = [(kind, list(run)) for kind, run in groupby(range(len(lines)), key=lambda index: lines[index][0])]
    for (first, removed), (second, added) in pairwise(runs):
        if (first, second) == ("removed", "added"):
            for old, new in zip(removed, added, strict=False):
                if pair := _differing(lines[old][1], lines[new][1]):
                    pieces[old], pieces[new] = pair
    return [(kind, each) for (kind, _), each in zip(lines, pieces, strict=True)]


def _differing(old: str, new: str) -> tuple[Pieces, Pieces] | None:
    a, b = _TOKEN.findall(old[1:]), _TOKEN.findall(new[1:])
    matcher = SequenceMatcher(None, a, b, autojunk=False)
    if max(len(a), len(b)) > MOST_TOKENS or matcher.ratio() < LEAST_LIKENESS:
        return None
    before, after = [(old[0], False)], [(new[0], False)]
    for tag, a_start, a_end, b_start, b_end in matcher.get_opcodes():
        before += [("".join(a[a_start:a_end]), tag != "equal")] * (a_end > a_start)
        after += [("".join(b[b_start:b_end]), tag != "equal")] * (b_end > b_start)
    return before, after


def excerpt_lines(excerpt: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Without the common indent, and without blank lines at either end."""
    lines = dedent("\n".join(code.rstrip() for _, code in excerpt)).split("\n")
    numbered = [(number, line) for (number, _), line in zip(excerpt, lines, strict=False)]
    filled = [index for index, (_, line) in enumerate(numbered) if line]
    return numbered[filled[0] : filled[-1] + 1] if filled else []
