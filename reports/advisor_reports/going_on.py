"""The commands with which a check that left something open goes on."""

import math
import shlex
from typing import NamedTuple

from advisor.model.report import Finding, Report
from advisor_reports import verdict

LONGEST_SIZED_BUDGET = 400
"""A check that sizes itself may not reach a fix that needs more."""


class Step(NamedTuple):
    text: str
    command: str


def steps(report: Report, folder: str) -> list[Step]:
    untimed = dict.fromkeys(trial.rule for trial in report.trials if trial.is_safe_but_untimed)
    return [
        *_checking_on(report, folder),
        *(
            Step(
                f"`{rule}` passed the gate, but no gain was confirmed. To take it:", verdict.apply_command(folder, rule)
            )
            for rule in untimed
        ),
        *([proving_an_edit(report)] if any(needs_an_edit(report, each) for each in report.findings) else []),
    ]


def needs_an_edit(report: Report, finding: Finding) -> bool:
    is_patched = any(report.findings[trial.finding] is finding for trial in report.trials)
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
    again = shlex.join(["advisor", "check", *budget * bool(needed), *report.command])
    return [Step("This check cannot be resumed. To try the fixes that are still open:", again)] if waiting else []
