"""A notebook as the rules see it, one Python text, and the way from edits of that text back into its cells."""

import difflib
import json
from functools import cached_property
from pathlib import PurePosixPath

from advisor.model.base import AdvisorError
from advisor.notebook.cells import BORDER, SUFFIX, BadNotebook, Cell, cell_from, joined, locate, not_run, read_cells
from advisor.patching.cell_json import Span, source_spans, with_lines
from advisor.patching.source import Declined

LARGEST_NOTEBOOK_BYTES = 100_000_000
LARGEST_CODE_BYTES = 2_000_000


def is_notebook(file: str) -> bool:
    return file.endswith(SUFFIX)


def as_script(content: bytes) -> bytes:
    """The code cells as one Python text."""
    return Notebook(content).script.encode()


class Notebook:
    def __init__(self, content: bytes) -> None:
        try:
            self.cells = read_cells(content)
        except BadNotebook as error:
            raise AdvisorError(f"The notebook {error}.") from error
        self.content, self.script = content, joined(self.cells)
        if len(self.script) > LARGEST_CODE_BYTES:
            raise AdvisorError(f"The notebook has more than {LARGEST_CODE_BYTES // 10**6} MB of code.")

    @property
    def code(self) -> bytes:
        """All that a proof rests on. Running the notebook again, or writing Markdown, leaves it as it is."""
        return json.dumps([cell.lines for cell in self.cells]).encode()

    @property
    def not_run(self) -> str:
        return not_run(self.cells)

    def locate(self, line: int) -> tuple[Cell, int]:
        return locate(self.cells, line)

    def writes(self, file: str) -> bool:
        """Whether a `%%writefile` cell makes a file of that name."""
        magics = (line.split() for cell in self.cells for line in cell.lines if line.startswith("%%"))
        written = (words[-1].strip("'\"") for words in magics if words[0] in ("%%writefile", "%%file"))
        return PurePosixPath(file).name in {PurePosixPath(path).name for path in written}

    def cells_of(self, script: str) -> dict[int, list[str]]:
        """The new lines of each cell that differs in an edited script, by cell number."""
        above, *parts = f"\n{script}".split(f"\n{BORDER}")
        if above.strip() or len(parts) != len(self.cells):
            raise Declined("the change would reach across cells of the notebook")
        edited = {cell.number: _edited(cell, part) for cell, part in zip(self.cells, parts, strict=True)}
        return {cell.number: edited[cell.number] for cell in self.cells if edited[cell.number] != cell.lines}

    def with_cells(self, cells: dict[int, list[str]]) -> bytes:
        text = self.content.decode()
        ascii_only = text.isascii()
        for number in sorted(cells, reverse=True):
            start, end = self._spans[number - 1]
            text = text[:start] + with_lines(text[start:end], cells[number], ascii_only) + text[end:]
        return text.encode()

    def diff(self, file: str, cells: dict[int, list[str]]) -> str:
        """The changes as code, for reading."""
        lines = [f"--- a/{file}", f"+++ b/{file}"]
        for cell in (each for each in self.cells if each.number in cells):
            old, new = ([line.rstrip("\r\n") for line in side] for side in (cell.lines, cells[cell.number]))
            for line in list(difflib.unified_diff(old, new))[2:]:
                first = line.split()[1][1:].partition(",")[0] if line.startswith("@@") else None
                lines.append(f"@@ cell {cell.number}, line {first} @@" if first else line)
        return "".join(f"{line}\n" for line in lines)

    @cached_property
    def _spans(self) -> list[Span]:
        return source_spans(self.content.decode())


def _edited(cell: Cell, part: str) -> list[str]:
    """The cell as saved, with the changes that were made to its Python."""
    old, new = _trimmed(cell.python), _trimmed(part.split("\n"))
    if old == new:
        return cell.lines
    if not new:  # an empty cell would drop out of the script, and with it the way back
        new = ["pass"]
    newline = "\r\n" if cell.lines[0].endswith("\r\n") else "\n"
    saved, body = cell.lines[cell.body.start : cell.body.stop], []
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if tag == "equal":
            body += saved[start:end]
        elif [line.rstrip("\r\n") for line in saved[start:end]] == old[start:end]:
            body += [line + newline for line in new[new_start:new_end]]
        else:
            raise Declined(f"the code to change in cell {cell.number} is under a magic, or is not plain Python")
    lines = [*cell.lines[: cell.body.start], *body, *cell.lines[cell.body.stop :]]
    lines = [line if line.endswith(("\r", "\n")) else line + newline for line in lines]
    if not cell.lines[-1].endswith(("\r", "\n")):
        lines[-1] = lines[-1].rstrip("\r\n")
    _refuse_other_meaning(cell, lines, new)
    return lines


def _refuse_other_meaning(cell: Cell, lines: list[str], python: list[str]) -> None:
    try:
        is_same = _trimmed(cell_from("".join(lines), cell.number, cell.first_line).python) == python
    except BadNotebook:
        is_same = False
    if not is_same:
        raise Declined(f"the change does not fit into cell {cell.number} alone")


def _trimmed(lines: list[str]) -> list[str]:
    filled = [index for index, line in enumerate(lines) if line.strip()]
    return lines[filled[0] : filled[-1] + 1] if filled else []
