"""The user's code and its diffs, as the lines that the page shows."""

import re
from textwrap import dedent

_HUNK = re.compile(r"@@ (?:-(\d+)\S* \S+|(cell \d+, line \d+)) @@")
_KINDS = {"+": "added", "-": "removed", "\\": "meta"}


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


def excerpt_lines(excerpt: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Without the common indent, and without blank lines at either end."""
    lines = dedent("\n".join(code.rstrip() for _, code in excerpt)).split("\n")
    numbered = [(number, line) for (number, _), line in zip(excerpt, lines, strict=False)]
    filled = [index for index, (_, line) in enumerate(numbered) if line]
    return numbered[filled[0] : filled[-1] + 1] if filled else []
