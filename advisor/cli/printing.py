"""The commands that only print, and a report in each of its forms."""

import sys
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from advisor.engine.discovery import choose
from advisor.model.base import AdvisorError
from advisor.model.report import Report
from advisor.store import folders
from advisor_reports.html import render_html
from advisor_reports.markdown import render_markdown
from advisor_reports.terminal import print_verdict


def render(given: Namespace) -> int:
    path = given.folder or folders.latest()
    report, folder = folders.load(path), folders.locate(path)
    if given.format:
        print_report(report, folder, given.format)
    else:
        _rewrite_pages(report, folder)
        print(f"Wrote {folder / 'report.html'} and {folder / 'report.md'}.")
    return 0


def explain(given: Namespace) -> int:
    for each in choose([given.rule] if given.rule else [], []):
        print(f"{each.id}: {each.title}\n\n{each.documentation}" if given.rule else f"{each.id:23} {each.title}")
    return 0


def print_report(report: Report, folder: Path, form: str) -> None:
    if form == "terminal":
        print_verdict(report, str(folder), Console())
        return
    pages = {"html": render_html, "markdown": render_markdown}
    text = pages[form](report, str(folder)) if form in pages else report.model_dump_json(indent=1) + "\n"
    sys.stdout.buffer.write(text.encode())  # a document, which stays UTF-8 whatever the terminal's encoding


def _rewrite_pages(report: Report, folder: Path) -> None:
    try:
        folders.render(report, folder)
    except OSError as error:
        raise AdvisorError(f"Cannot write {error.filename}: {error.strerror}. `--format` prints instead.") from error
