"""Report folders: where they go, what they hold, and reading one back."""

import json
import os
import tempfile
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from advisor.model.base import AdvisorError
from advisor.model.report import SCHEMA_VERSION, Report

HOME = ".advisor"
TRACE_FILE = "trace.json"
OUR_FILES = {"report.html", "report.json", "report.md", "fixes.patch", TRACE_FILE}


def refuse_unusable(out: Path | None) -> None:
    """Say before the work, and not after it, that the report would have nowhere to go."""
    target = out or Path(HOME)
    existing = next(path for path in (target, *target.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise AdvisorError(f"Cannot write the report: {existing} is not a writable folder. Choose another with --out.")
    if out and (out / "undo.json").exists():
        raise AdvisorError(f"{out} holds the way to undo an applied patch. Choose another folder with --out.")
    if out and (taken := sorted(name for name in OUR_FILES if (out / name).exists())):
        try:
            load(out)
        except AdvisorError:
            raise AdvisorError(f"{out / taken[0]} is not part of a report and would be overwritten.") from None


def create(out: Path | None) -> Path:
    if out:
        out.mkdir(parents=True, exist_ok=True)
        return out
    Path(HOME).mkdir(exist_ok=True)
    Path(HOME, ".gitignore").write_text("*\n")
    return Path(HOME, Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-", dir=HOME)).name)


def save(report: Report, folder: Path, patch: bytes | None) -> None:
    (folder / "report.json").write_text(report.model_dump_json(indent=1), encoding="utf-8")
    if patch is None:  # so that `apply` does not take it for the latest check
        (folder / "fixes.patch").unlink(missing_ok=True)
    else:
        (folder / "fixes.patch").write_bytes(patch)
    render(report, folder)


def render(report: Report, folder: Path) -> None:
    from advisor_reports.html import render_html
    from advisor_reports.markdown import render_markdown

    (folder / "report.html").write_text(render_html(report, str(folder)), encoding="utf-8")
    (folder / "report.md").write_text(render_markdown(report, str(folder)), encoding="utf-8")


def latest() -> Path:
    checks = sorted(Path(HOME).glob("*/fixes.patch"), key=lambda path: path.stat().st_mtime_ns)
    if not checks:
        raise AdvisorError(f"There is no report under {HOME}/. Run `advisor check` first, or name the report's folder.")
    return checks[-1].parent


def locate(given: Path | None) -> Path:
    """The report's folder, from that folder, a file in it, or nothing for the latest."""
    path = given or latest()
    return path.parent if path.is_file() else path


def load(folder: Path) -> Report:
    path = folder / "report.json" if folder.is_dir() else folder
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and fields.get("schema_version", SCHEMA_VERSION) != SCHEMA_VERSION:
            raise AdvisorError(
                f"{path} has format version {fields['schema_version']}. Upgrade train-advisor to read it."
            )
        return Report.model_validate(fields)
    except OSError as error:
        raise AdvisorError(f"Cannot read the report {path}: {error.strerror}.") from error
    except (ValidationError, ValueError) as error:
        raise AdvisorError(f"{path} is not a report of train-advisor, or is damaged.") from error
