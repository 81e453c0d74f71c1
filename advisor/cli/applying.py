"""`advisor apply`, and what it says."""

import shlex
from argparse import Namespace
from pathlib import Path

from advisor.model.report import Report
from advisor.patching import apply as patching
from advisor.patching.whereabouts import project_root
from advisor.store import folders


def apply(given: Namespace) -> int:
    folder = folders.last_applied() if given.undo and not given.folder else folders.locate(given.folder)
    report = folders.load(folder)
    if given.undo:
        restored = patching.undo(report, folder, given.dry_run)
        said = f"{'Would restore' if given.dry_run else 'Restored'} {_listed(restored, report, folder)}."
        print(said if restored else f"Nothing to undo: no patch of {folder} is in your files.")
    elif (change := patching.apply(report, folder, given.added or [], given.dropped or [], given.dry_run)).rules:
        _describe(change, report, folder, given.dry_run)
    else:
        print(f"Nothing to apply.{_offers(report)}")
    return 0


def _offers(report: Report) -> str:
    if report.preview and report.trials:
        rules = ", ".join(dict.fromkeys(trial.rule for trial in report.trials))
        return f" A preview proves no fix. `--with RULE` writes an untried one: {rules}."
    offers = [f" `--with {fix.rule}` adds an opt-in fix." for fix in report.optional]
    untimed = [trial.rule for trial in report.trials if trial.is_safe_but_untimed]
    offers += [f" `--with {rule}` adds a fix that passed the gate, with no confirmed gain." for rule in untimed]
    return "".join(dict.fromkeys(offers))


def _describe(change: patching.Change, report: Report, folder: Path, dry_run: bool) -> None:
    print(change.diff)
    if report.preview:
        print(
            "A preview neither times a fix nor checks that training is unchanged. `advisor check` on a GPU does both."
        )
    elif not change.measured:
        print("This combination of fixes was not measured. Run `advisor check` again to measure it.")
    if change.files:
        undo_hint = "" if dry_run else f" `advisor apply --undo {shlex.quote(str(folder))}` takes it out."
        verb = "Would apply" if dry_run else "Applied"
        print(f"{verb} {', '.join(change.rules)} to {_listed(change.files, report, folder)}.{undo_hint}")
    if change.command:
        print(f"From now on, run: python {shlex.join(change.command)}")


def _listed(files: list[str], report: Report, folder: Path) -> str:
    root = project_root(report, folder) if files else Path.cwd()
    return ", ".join(files) + f" in {root}" * (root != Path.cwd().resolve())
