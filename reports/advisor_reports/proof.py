"""What the gate covered and found, in the words that every report uses."""

from advisor.model.base import place
from advisor.model.report import Coverage, Difference, GateResult, Lines, Report
from advisor_reports.formats import counted

MOST_NAMED = 6


def gate_of(report: Report) -> GateResult | None:
    """The proof that stands for the report: of the change verified, or of the last fix in the recommended patch."""
    if report.verification:
        return report.verification.gate
    kept = [trial.gate for trial in report.trials if trial.state == "kept" and trial.gate]
    return kept[-1] if report.recommended and kept else None


def sharers(gate: GateResult | None) -> str:
    """The fixes that were checked as one patch, or nothing for a proof that is one fix's own."""
    if not (gate and gate.shared_by):
        return ""
    return f"{counted(len(gate.shared_by), 'fix')} together ({_some(list(dict.fromkeys(gate.shared_by)))})"


def statements(report: Report) -> list[tuple[str, str]]:
    """Each a label and its text."""
    gate = gate_of(report)
    return statements_of(gate) if gate else []


def statements_of(gate: GateResult) -> list[tuple[str, str]]:
    found = []
    if difference := gate.first_difference:
        found.append(("First difference", _where(difference)))
        if difference.changed_lines:
            found.append(("Changed lines before", ", ".join(map(str, difference.changed_lines))))
    elif gate.coverage:
        found += [("Covered", _covered(gate.coverage)), *_left_out(gate.coverage)]
    return found


def _where(difference: Difference) -> str:
    if difference.step is None:
        return "Before the first update." if difference.is_after_step else "Anywhere in the run."
    step = f"step {difference.step:,}" + (f" of epoch {difference.epoch:,}" if difference.epoch else "")
    return f"{'After' if difference.is_after_step else 'In'} {step}, counting from 1."


def _covered(coverage: Coverage) -> str:
    work = f"{counted(coverage.updates, 'update')} in lock step" if coverage.updates else "the model's outputs"
    if coverage.is_whole:
        reach = f"The whole job, with {work}"
    else:
        epochs = f", in {coverage.epochs_visited:,} of {counted(coverage.epochs, 'epoch')}" if coverage.epochs else ""
        reach = f"{work[0].upper()}{work[1:]}{epochs}. The steps between them were skipped"
    if not coverage.reached_end:
        return f"{reach}. The end of the script was not reached."
    endless = " The loop has no end that could be foreseen, so it was left early." * coverage.is_endless
    files = f", and {_some(coverage.files)}" if coverage.files else ""
    return f"{reach}.{endless} Also compared: {counted(coverage.printed_lines, 'printed line')}{files}."


def _left_out(coverage: Coverage) -> list[tuple[str, str]]:
    unread = [("Could not be read", _some(coverage.unread_files))] * bool(coverage.unread_files)
    return [
        *unread,
        ("Never ran", _some([lines_at(each) for each in coverage.never_ran]) or "Nothing: every line ran."),
    ]


def lines_at(lines: Lines) -> str:
    return place(lines.file, lines.line, lines.cell) + f"-{lines.line + lines.count - 1}" * (lines.count > 1)


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
