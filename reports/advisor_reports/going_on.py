"""The commands with which a check that left something open goes on."""

import math
import shlex
from typing import NamedTuple

from advisor.model.report import Report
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
    ]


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
