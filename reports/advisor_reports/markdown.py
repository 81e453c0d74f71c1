"""A summary to paste into a pull request."""

import re
import shlex
from collections.abc import Iterator

from advisor.model.report import Report
from advisor_reports import cause, formats, going_on, ledger, memory, proof, step_figures, verdict, wording

# A GitHub comment holds 65,536 characters.
MAX_ITEMS = 12
MAX_CHARACTERS = 600
MAX_BLOCK_CHARACTERS = 12_000

_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&$#!]|^[-+=]")
_MENTION = re.compile(r"@(?=\w)")


def render_markdown(report: Report, folder: str) -> str:
    sections = [
        _summary(report, folder),
        _ledger(report),
        _patch(report, folder),
        _findings(report),
        _opt_ins(report, folder),
        _notes(report),
    ]
    return "\n\n".join(block for section in sections for block in section) + "\n"


def _summary(report: Report, folder: str) -> Iterator[str]:
    headline = verdict.headline(report)
    yield f"## {headline.title}"
    if report.interrupted:
        yield f"> **{verdict.INTERRUPTED}**"
    yield f"{_code(shlex.join(report.command))}: {_prose(headline.detail)}"
    if report.crash:
        yield _block(wording.crash_message(report.crash), "text")
    if causes := cause.statements(report):
        yield _statements(causes)
    if step := going_on.next_step(report, folder):
        yield f"**Next step.** {_prose(step.text)}"
        yield _block(step.command, "sh")
    if figures := verdict.key_figures(report):
        yield _table(figures)
    if statements := proof.statements(report) + memory.statements(report) + step_figures.statements(report):
        yield _statements(statements)


def _statements(pairs: list[tuple[str, str]]) -> str:
    return _list([f"**{label}:** {_prose(text)}" for label, text in pairs])


def _table(figures: list[verdict.Figure]) -> str:
    cells = [f"**{_prose(figure.value)}**" + (f" ({figure.note})" if figure.note else "") for figure in figures]
    rows = [[figure.label for figure in figures], ["---"] * len(figures), cells]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _ledger(report: Report) -> Iterator[str]:
    if books := report.profile.ledger:
        yield f"**{ledger.title(books, report)}.** {' '.join(ledger.notes(books))}"
        rows = [["Part", "Time", "Share", "Slowest lines"], ["---", "---:", "---:", "---"]]
        for row in ledger.rows(books):
            # In a table, a bar ends the cell even within code.
            lines = (f"{_code(line.place[-120:])} ({line.time})".replace("|", "\\|") for line in row.lines[:3])
            label = f"{row.label} ({row.count})" if row.count else row.label
            rows.append([label, row.time, _escape(row.percent), ", ".join(lines)])
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _patch(report: Report, folder: str) -> Iterator[str]:
    if patch := report.recommended:
        yield f"Effect on the result is **{patch.effect}**: {verdict.EFFECTS[patch.effect]}."
        if patch.command:
            yield "Once it is applied, run:"
            yield _block(shlex.join(patch.command), "sh")
        yield f"<details><summary>The patch</summary>\n\n{_block(patch.diff, 'diff')}\n\n</details>"


def _findings(report: Report) -> Iterator[str]:
    if report.findings:
        yield "### Findings"
        cases = wording.cases(report)
        shown = wording.foremost(cases, MAX_ITEMS)[: 2 * MAX_ITEMS]
        rest = [f"{len(cases) - len(shown)} more in the full report."] * (len(cases) > len(shown))
        yield "\n".join(f"- {item}" for item in [*map(_finding, shown), *rest])


def _finding(case: wording.Case) -> str:
    finding, fate = case.finding, case.fate
    place = f" at {_code(case.place)}" if case.place else ""
    effect = f" ({case.trials[0].effect})" if case.trials and case.trials[0].gate else ""
    reason = f": {_prose(fate.detail)}" if fate.detail else ""
    return (
        f"**{_prose(finding.title)}**{place} ({_code(finding.rule)}): {_prose(case.cost)}\n"
        f"  - {fate.title}{effect}{reason}"
    )


def _opt_ins(report: Report, folder: str) -> Iterator[str]:
    items = [
        f"{_code(verdict.apply_command(folder, fix.rule))}: "
        f"{_prose(formats.sentence(fix.reason))} {wording.opt_in_gain(fix, report)}"
        for fix in report.optional
    ]
    if items:
        yield "### Opt-in fixes"
        yield _list(items)
    if steps := going_on.steps(report, folder):
        yield "### How to go on"
        yield _list([f"{_prose(step.text)} {_code(step.command)}" for step in steps])


def _notes(report: Report) -> Iterator[str]:
    if notes := wording.gaps(report) + wording.caveats(report) + wording.notes(report):
        yield "### Notes"
        yield _list([_prose(note) for note in notes])
    machine = report.environment
    facts = [
        f"train-advisor {report.advisor_version}",
        machine.gpu or machine.cpu,
        machine.torch and f"torch {machine.torch}",
    ]
    yield f"<sub>{_prose(', '.join(filter(None, facts)))}</sub>"


def _list(items: list[str]) -> str:
    rest = [f"{len(items) - MAX_ITEMS} more in the full report."] if len(items) > MAX_ITEMS else []
    return "\n".join(f"- {item}" for item in items[:MAX_ITEMS] + rest)


def _prose(text: str) -> str:
    pieces = formats.code_spans(formats.one_line(text, MAX_CHARACTERS))
    return "".join(_code(piece) if is_code else _escape(piece) for piece, is_code in pieces)


def _escape(text: str) -> str:
    # A backslash does not stop a decorator's name from notifying the user of that name; a word joiner does.
    return _MENTION.sub("@\u2060", _SYNTAX.sub(r"\\\g<0>", text))


def _code(text: str) -> str:
    text = formats.printable(text, MAX_CHARACTERS).replace("\n", " ")
    fence, padding = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}"


def _block(text: str, language: str) -> str:
    text = formats.printable(text, MAX_BLOCK_CHARACTERS).rstrip("\n")
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    """More backticks than any run inside, so that the text cannot close it."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
