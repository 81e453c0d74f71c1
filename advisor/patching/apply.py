"""Writes a report's fixes into the user's files, all or none, and takes them out again."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from advisor.model.base import AdvisorError
from advisor.model.job import with_options
from advisor.model.report import Report, Trial
from advisor.patching import undoing
from advisor.patching.project import Project
from advisor.patching.source import Declined
from advisor.patching.undoing import UNDO_FILE, digest_of
from advisor.patching.whereabouts import project_root


@dataclass(frozen=True)
class Change:
    """What `apply` writes."""

    rules: list[str]
    files: list[str]
    diff: str
    command: list[str] | None
    """The command to run from now on, if a fix changes one of its options."""
    measured: bool
    """Whether this very combination of fixes was measured."""


def apply(report: Report, folder: Path, add: Sequence[str], drop: Sequence[str], dry_run: bool) -> Change:
    trials = _chosen(report, add, drop)
    if not trials or not report.root:
        return Change([], [], "", None, measured=True)
    project = Project(project_root(report, folder))
    _refuse_changed_files(report, project.root, folder)
    edits = [edit for trial in trials for edit in trial.edits]
    try:
        files = project.patched(edits)
    except Declined as reason:
        raise AdvisorError(f"These fixes cannot be combined: {reason}. Leave one out with --without.") from reason
    if files and not dry_run:
        undoing.record(folder, {file: project.content(file) for file in files}, files)
        try:
            _write_all(project.root, files)
        except AdvisorError:
            (folder / UNDO_FILE).unlink()
            raise
    options = {flag: value for trial in trials for flag, value in trial.options.items()}
    return Change(
        rules=list(dict.fromkeys(trial.rule for trial in trials)),
        files=list(files),
        diff=project.diff(edits),
        command=list(with_options(tuple(report.command), options)) if options else None,
        measured=not drop and sum(trial.state != "kept" for trial in trials) <= 1 and all(map(_was_tried, trials)),
    )


def undo(report: Report, folder: Path, dry_run: bool) -> list[str]:
    """Restore every byte, and return the files restored."""
    if not report.root or not undoing.ways_back(folder):
        return []
    root = project_root(report, folder)
    patched = undoing.still_patched(root, folder)
    originals = {file: content for file, way in patched.items() if (content := way.restored(root / file)) is not None}
    if edited := [file for file in patched if file not in originals]:
        raise AdvisorError(
            f"{', '.join(edited)} changed after the patch was applied, and undoing would lose that work. "
            f"Nothing was written. `git apply -R {folder / 'fixes.patch'}` takes out only the recommended patch."
        )
    if not dry_run:
        _write_all(root, originals)
        (folder / UNDO_FILE).unlink()
    return list(originals)


def _was_tried(trial: Trial) -> bool:
    return trial.state in ("kept", "optional")


def _chosen(report: Report, add: Sequence[str], drop: Sequence[str]) -> list[Trial]:
    kept = [trial for trial in report.trials if trial.state == "kept"] if report.recommended else []
    offered = [report.trials[fix.trial] for fix in report.optional]
    offered += [trial for trial in report.trials if trial.state == "not measured" or trial.is_safe_but_untimed]
    known = {outcome.rule for outcome in report.rules}
    available = sorted({trial.rule for trial in (*kept, *offered)})
    for rule in (*add, *drop):
        if rule not in (available if rule in add else known):
            raise AdvisorError(f"This report has no fix `{rule}` to choose. It has: {', '.join(available) or 'none'}.")
    return [trial for trial in (*kept, *(t for t in offered if t.rule in add)) if trial.rule not in drop]


def _refuse_changed_files(report: Report, root: Path, folder: Path) -> None:
    changed = [file for file, expected in report.source_digests.items() if digest_of(root / file) != expected]
    if any(digest_of(root / file) == way.code for file, way in undoing.ways_back(folder).items()):
        raise AdvisorError("This report has been applied already. `advisor apply --undo` takes it out again.")
    if changed:
        raise AdvisorError(
            f"{', '.join(changed)} changed since the check, so the proof no longer holds. "
            "Nothing was written. Run `advisor check` again."
        )


def _write_all(root: Path, files: dict[str, bytes]) -> None:
    """Stage every file beside its target first, so that only renames remain, and roll those back if one fails."""
    targets = {(root / file).resolve(): content for file, content in files.items()}
    staged: list[tuple[Path, Path, Path]] = []
    replaced = 0
    try:
        for target, content in targets.items():
            if not os.access(target, os.W_OK):
                raise PermissionError(f"{target} is read-only")
            staged.append((target, _stage(target, content), _stage(target, target.read_bytes())))
        for target, new, _ in staged:
            replaced += 1
            new.replace(target)
    except BaseException as error:
        for target, new, old in staged[:replaced]:
            if not new.exists():
                old.replace(target)
        if isinstance(error, OSError):
            raise AdvisorError(f"Nothing was written: {error}") from error
        raise
    finally:
        for _, new, old in staged:
            new.unlink(missing_ok=True)
            old.unlink(missing_ok=True)


def _stage(target: Path, content: bytes) -> Path:
    with tempfile.NamedTemporaryFile(dir=target.parent, prefix=f".{target.name}.", delete=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    shutil.copymode(target, file.name)
    if os.name == "posix" and os.geteuid() == 0:
        os.chown(file.name, target.stat().st_uid, target.stat().st_gid)
    return Path(file.name)
