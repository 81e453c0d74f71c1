"""Report folders: where they go, what they hold, and reading one back."""

import json
import os
import re
import tempfile
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from advisor.model.base import AdvisorError
from advisor.model.report import SCHEMA_VERSION, Report
from advisor.patching.undoing import UNDO_FILE, WayBack, still_patched
from advisor.patching.whereabouts import project_root

HOME = ".advisor"
TIME_IN_A_NAME = "%Y%m%d-%H%M%S"
TRACE_FILE = "trace.json"
UNFINISHED = "unfinished"
CHECK_FILE, SEARCH_FILE, HALF_WRITTEN = "check.json", "trials.json", "new"
STAGE_FILES = {CHECK_FILE, SEARCH_FILE, HALF_WRITTEN, TRACE_FILE}
OUR_FILES = {"report.html", "report.json", "report.md", "fixes.patch", TRACE_FILE}


def refuse_unusable(out: Path | None) -> None:
    """Say before the work, and not after it, that the report would have nowhere to go."""
    target = out or Path(HOME)
    existing = next(path for path in (target, *target.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise AdvisorError(f"Cannot write the report: {existing} is not a writable folder. Choose another with --out.")
    if out and _still_patched(out):
        raise AdvisorError(f"{out} holds the way to undo an applied patch. Choose another folder with --out.")
    if out and (out / UNFINISHED).exists() and not {each.name for each in (out / UNFINISHED).glob("*")} <= STAGE_FILES:
        raise AdvisorError(f"{out / UNFINISHED} is not part of a report and would be overwritten.")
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
    return Path(HOME, Path(tempfile.mkdtemp(prefix=f"{datetime.now():{TIME_IN_A_NAME}}-", dir=HOME)).name)


def save(report: Report, folder: Path, patch: bytes | None) -> None:
    (folder / "report.json").write_text(report.model_dump_json(indent=1), encoding="utf-8")
    (folder / UNDO_FILE).unlink(missing_ok=True)  # of an earlier report here, whose patch is out again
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
    if not (checks := _checks()):
        raise AdvisorError(f"There is no report under {HOME}/. Run `advisor check` first, or name the report's folder.")
    return checks[0]


def latest_unfinished() -> Path:
    if not (begun := list(Path(HOME).glob(f"*/{UNFINISHED}"))):
        raise AdvisorError(f"There is no unfinished check under {HOME}/. If it had `--out DIR`, give that folder.")
    return max(begun, key=_made).parent


def last_applied() -> Path:
    """The report whose patch is in the files, whatever was checked since. Of several, the one that lies on top."""
    applied = [(folder, ways) for folder in _checks() if (ways := _still_patched(folder))]
    on_top = (folder for folder, ways in applied if all(way.restored(path) is not None for path, way in ways.items()))
    return next(on_top, None) or (applied[0][0] if applied else latest())


def _still_patched(folder: Path) -> dict[Path, WayBack]:
    if not (folder / UNDO_FILE).exists():
        return {}
    root = project_root(load(folder), folder)
    return {root / file: way for file, way in still_patched(root, folder).items()}


def _checks() -> list[Path]:
    """The latest first. A folder's name begins with its time, which copying keeps and a file's time does not."""
    patches = Path(HOME).glob("*/fixes.patch")
    return [path.parent for path in sorted(patches, key=_made, reverse=True)]


def _made(patch: Path) -> tuple[str, int]:
    written = patch.stat().st_mtime_ns
    named = re.match(r"\d{8}-\d{6}", patch.parent.name)
    return named[0] if named else f"{datetime.fromtimestamp(written / 1e9):{TIME_IN_A_NAME}}", written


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
