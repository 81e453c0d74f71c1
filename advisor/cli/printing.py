"""Shows a saved report again."""

import sys
from pathlib import Path

from rich.console import Console

from advisor.model.base import AdvisorError
from advisor.model.report import Report
from advisor.store import folders
from advisor_reports.html import render_html
from advisor_reports.markdown import render_markdown
from advisor_reports.terminal import print_verdict


def print_report(report: Report, folder: Path, form: str) -> None:
    if form == "terminal":
        print_verdict(report, str(folder), Console())
        return
    pages = {"html": render_html, "markdown": render_markdown}
    text = pages[form](report, str(folder)) if form in pages else report.model_dump_json(indent=1) + "\n"
    sys.stdout.buffer.write(text.encode())  # a document, which stays UTF-8 whatever the terminal's encoding


def rewrite_pages(report: Report, folder: Path) -> None:
    try:
        folders.render(report, folder)
    except OSError as error:
        raise AdvisorError(f"Cannot write {error.filename}: {error.strerror}. `--format` prints instead.") from error
