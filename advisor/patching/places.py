"""Rewrites a report's places in a notebook, from lines of its joined code to cells and their lines."""

import re
from typing import Any

from advisor.model.report import Report
from advisor.patching.notebooks import Notebook
from advisor.patching.project import Project

_VERBATIM = ("edits", "diff", "excerpt", "code", "command", "source_digests")


def by_cell(report: Report, project: Project) -> Report:
    for file, notebook in project.notebooks().items():
        fields = _placed(report.model_dump(), file, notebook)
        fields["notes"] += filter(None, [notebook.not_run])
        report = Report.model_validate(fields)
    return report


def _placed(value: Any, file: str, notebook: Notebook) -> Any:
    def in_words(match: re.Match[str]) -> str:
        cell, line = notebook.locate(int(match[1]))
        return f"{file}, cell {cell.number}, line {line}"

    if isinstance(value, str):
        return re.sub(rf"{re.escape(file)}:(\d+)", in_words, value)
    if isinstance(value, list | tuple):
        return [_placed(inner, file, notebook) for inner in value]
    if not isinstance(value, dict):
        return value
    fields = {key: inner if key in _VERBATIM else _placed(inner, file, notebook) for key, inner in value.items()}
    return fields | _in_cell(value, notebook) if value.get("file") == file and value.get("line") else fields


def _in_cell(record: dict[str, Any], notebook: Notebook) -> dict[str, Any]:
    """The fields of a finding, site or timed line that change. Code is shown as typed, magics included."""
    cell, line = notebook.locate(record["line"])
    typed = {cell.first_line + index: (index + 1, text.rstrip()[:300]) for index, text in enumerate(cell.lines)}
    changed = {
        "cell": cell.number,
        "line": line,
        "call_end": None,
        "code": cell.lines[line - 1].strip()[:200],
        "excerpt": [typed[number] for number, _ in record.get("excerpt", ()) if number in typed],
    }
    return {key: value for key, value in changed.items() if key in record}
