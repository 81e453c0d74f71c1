"""The commands with which a check that left something open goes on, and the one to run first."""

import math
import shlex
from typing import NamedTuple

from advisor.model.report import Finding, Report
from advisor_reports import ranking, verdict

LONGEST_SIZED_BUDGET = 400
"""A check that sizes itself may not reach a fix that needs more."""


class Step(NamedTuple):
    text: str
    command: str


def next_step(report: Report, folder: str) -> Step | None:
    """Only the verdict on a user's own change has none."""
    if report.verification:
        return None
    if report.recommended:
        return Step("To apply the patch:", verdict.apply_command(folder))
    first = next(iter(ranking.order(report)), None)
    if first is not None and needs_an_edit(report, report.findings[first]):
        return proving_an_edit(report)
    offers = {
        report.trials[fix.trial].finding: Step(
            f"If you accept the opt-in fix of `{fix.rule}`, described below:", verdict.apply_command(folder, fix.rule)
        )
        for fix in reversed(report.optional)
    }
    if first is not None and first in offers:
        return offers[first]
    return next(iter([*_open_steps(report, folder), *offers.values()]), None) or _last_resort(report)


def steps(report: Report, folder: str) -> list[Step]:
    """Those beside the next step."""
    first = next_step(report, folder)
    return [step for step in _open_steps(report, folder) if step != first]


def _last_resort(report: Report) -> Step:
    if report.kind == "trace":
        text = "To have fixes written and measured, check your script where it trains, with its own name and arguments:"
        return Step(text, "advisor check train.py")
    again, states = shlex.join(["advisor", "check", *report.command]), {trial.state for trial in report.trials}
    if report.preview or "not measured" in states:
        return Step("To try the fixes, check on the machine that you train on:", again)
    if report.crash or report.interrupted:
        return Step("Once the crash is mended, check again:" if report.crash else "To check again:", again)
    if states & {"inconclusive", "kept"} and not report.fit:
        budget = str(60 * max(2, math.ceil(2 * report.seconds / 60)))
        command = shlex.join(["advisor", "check", "--budget", budget, *report.command])
        return Step("To give the undecided fixes more runs, best on a quiet machine:", command)
    return proving_an_edit(report)


def _open_steps(report: Report, folder: str) -> list[Step]:
    untimed = dict.fromkeys(trial.rule for trial in report.trials if trial.is_safe_but_untimed)
    outcome = "but no gain was confirmed"
    if report.fit and report.fit.outcome != "fitted already":
        outcome = "but is in no recommended patch"
    return [
        *_checking_on(report, folder),
        *(
            Step(f"`{rule}` passed the gate, {outcome}. To take it:", verdict.apply_command(folder, rule))
            for rule in untimed
        ),
        *([proving_an_edit(report)] if any(needs_an_edit(report, each) for each in report.findings) else []),
    ]


def needs_an_edit(report: Report, finding: Finding) -> bool:
    is_patched = finding.is_cured or any(report.findings[trial.finding] is finding for trial in report.trials)
    return report.kind == "check" and not (is_patched or report.preview or report.crash)


def proving_an_edit(report: Report) -> Step:
    command = shlex.join(["advisor", "verify", "--against", "HEAD", *report.command])
    return Step("To prove an edit of your own against your last git commit:", command)


def _checking_on(report: Report, folder: str) -> list[Step]:
    waiting = [trial.budget_needed or 0 for trial in report.trials if trial.state == "out of budget"]
    needed = math.ceil(max(waiting, default=0))
    budget = ["--budget", str(needed)]
    if report.can_resume:
        path = f"./{folder}" if folder.startswith("-") else folder
        words = ["--resume", path, *budget * (needed > LONGEST_SIZED_BUDGET)]
        return [Step("To go on with the fixes that are still open:", shlex.join(["advisor", "check", *words]))]
    limit = ["--memory", f"{report.fit.limit_bytes // 10**6}MB"] if report.fit and report.fit.is_given else []
    again = shlex.join(["advisor", "check", *budget * bool(needed), *limit, *report.command])
    return [Step("This check cannot be resumed. To try the fixes that are still open:", again)] if waiting else []
