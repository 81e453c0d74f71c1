"""The ledger of the whole job, in words."""

from dataclasses import dataclass

from advisor.model.base import place
from advisor.model.ledger import Bound, Ledger, LedgerLine, LedgerRow, Part
from advisor.model.report import Report
from advisor_reports import formats
from advisor_reports.formats import counted

LABELS: dict[Part, str] = {
    "setup": "Set-up",
    "steps": "Steps",
    "data": "Waiting for data",
    "evaluation": "Evaluation",
    "saving": "Saving",
    "periodic": "Other periodic work",
    "between": "Between epochs",
    "other training": "Other training",
    "after": "After training",
}
NOTABLE_SHARE_OF_A_STEP = 0.02


@dataclass(frozen=True)
class Line:
    place: str
    code: str
    time: str


@dataclass(frozen=True)
class Row:
    label: str
    time: str
    share: float | None
    """Of the total. None for a row that is no part of it."""
    count: str
    lines: list[Line]

    @property
    def percent(self) -> str:
        return "" if self.share is None else formats.percent(self.share)


def title(ledger: Ledger, report: Report | None = None) -> str:
    """Says which script and machine are meant, where a report leaves room for doubt."""
    subject = {"job": "The whole job", "epoch": "An epoch", "step": "A step"}[ledger.scope]
    which = (
        " without the patch" if report and report.recommended else " on the CPU" if report and report.preview else ""
    )
    return f"{subject} takes {bounded(_spoken(ledger.seconds), ledger.bound, 'about ')}{which}"


def bounded(time: str, bound: Bound | None, otherwise: str = "") -> str:
    return (otherwise if bound is None else "very roughly " if bound == "either way" else f"{bound} ") + time


def rows(ledger: Ledger) -> list[Row]:
    return [_row(row, ledger) for row in ledger.rows]


def notes(ledger: Ledger) -> list[str]:
    step = formats.seconds(ledger.step_seconds)
    said = [f"Projected from a short run, in which a step took {step}."]
    if ledger.chore_seconds_per_step > NOTABLE_SHARE_OF_A_STEP * ledger.step_seconds:
        chores = formats.seconds(ledger.chore_seconds_per_step)
        said.append(f"Of that, {chores} was periodic work such as evaluation, which has rows of its own.")
    if ledger.skipped_seconds_per_step > NOTABLE_SHARE_OF_A_STEP * ledger.step_seconds:
        skipped = formats.seconds(ledger.skipped_seconds_per_step)
        said.append(f"A loop within that step was shortened, and the {skipped} that it skipped are counted here.")
    if ledger.scope != "job":
        said.append(f"The job's length is not known, so the times are for one {ledger.scope}.")
    return said


def announcement(ledger: Ledger) -> str:
    """One line, for while the check goes on."""
    parts = []
    for row, shown in zip(ledger.rows, rows(ledger), strict=True):
        if row.part == "steps" and ledger.scope != "step":
            parts.append(f"{counted(ledger.steps, 'step')} {shown.time}")
        elif shown.share is None or shown.share >= 0.01 or row.bound == "at least":
            parts.append(f"{shown.label.lower()} {shown.time}" + " once" * (shown.count == "once"))
    unknown = "" if ledger.scope == "job" else ". The job's length is not known"
    return f"{title(ledger)}: {', '.join(parts)}{unknown}"


def _row(row: LedgerRow, ledger: Ledger) -> Row:
    is_apart = ledger.scope != "job" and row.part in ("setup", "after")
    count = counted(row.times, "step" if row.part == "steps" else "time") if row.times else ""
    return Row(
        label=LABELS[row.part],
        time=formats.NOT_MEASURED if row.seconds is None else bounded(formats.seconds(row.seconds), row.bound),
        share=None if row.seconds is None or is_apart or not ledger.seconds else row.seconds / ledger.seconds,
        count="once" if is_apart and row.seconds is not None else count,
        lines=[_line(line) for line in row.lines],
    )


def _line(line: LedgerLine) -> Line:
    return Line(place(line.file, line.line, line.cell), line.code, formats.seconds(line.seconds))


def _spoken(seconds: float) -> str:
    """Two digits, since a projection has no more."""
    units = ("days", 86400, 2), ("hours", 3600, 1.5), ("minutes", 60, 1.6), ("seconds", 1, 1.05)
    for unit, length, used_from in units:
        if seconds >= used_from * length:
            return f"{formats.number(float(f'{seconds / length:.2g}'))} {unit}"
    return formats.seconds(float(f"{seconds:.2g}"))
