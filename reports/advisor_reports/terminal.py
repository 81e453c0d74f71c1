"""The verdict at the end of a command: about one screen."""

import shlex
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from advisor.model.report import Report
from advisor_reports import cause, formats, going_on, ledger, memory, proof, step_figures, verdict, wording

MAX_FINDINGS = 6
MAX_NOTES = 5
MAX_CHARACTERS = 800

_COLOURS: dict[verdict.Tone, str] = {"good": "green", "warning": "yellow", "bad": "red", "neutral": "default"}


def print_verdict(report: Report, folder: str, console: Console) -> None:
    blocks = [
        _summary(report, folder),
        _ledger(report),
        _findings(report),
        _opt_ins(report, folder),
        _notes(report),
        _next(report, folder),
    ]
    for lines in filter(None, map(list, blocks)):
        console.print()
        for line in lines:
            line.plain = _encodable(line.plain, console.encoding)
            # The terminal wraps, so that commands and paths stay whole for copying and for grep.
            console.print(line, soft_wrap=True)


def _summary(report: Report, folder: str) -> Iterator[Text]:
    headline = verdict.headline(report)
    if report.interrupted:
        yield _text(verdict.INTERRUPTED, "yellow")
    yield _text(headline.title, f"bold {_COLOURS[headline.tone]}")
    yield _text(headline.detail)
    if report.crash:
        yield _text(wording.crash_message(report.crash), "red")
    for label, text in cause.statements(report):
        yield Text(f"  {label:<21} ") + _text(text)
    if not report.recommended and (step := going_on.next_step(report, folder)):  # a patch's command ends the output
        yield Text(f"  {'Next step':<22}") + _text(step.text)
        yield Text(" " * 24) + _command(step.command)
    for figure in verdict.key_figures(report):
        yield Text(f"  {figure.label:<22}{figure.value}") + Text(f"  ({figure.note})" if figure.note else "", "dim")
    if patch := report.recommended:
        style = "yellow" if patch.effect == "precision" else ""
        yield Text(f"  {'Result':<22}") + _text(wording.effect(patch.effect), style)
    for label, text in proof.statements(report) + memory.statements(report) + step_figures.statements(report):
        yield Text(f"  {label:<21} ") + _text(text)


def _ledger(report: Report) -> Iterator[Text]:
    if not (books := report.profile.ledger):
        return
    yield _text(ledger.title(books, report), "bold")
    rows = ledger.rows(books)
    width = max(len(row.time) for row in rows)
    for row in rows:
        places = ", ".join(formats.short_place(line.place, 30) for line in row.lines[:2])
        about = [_text(row.count, "dim"), _text(places, "cyan", 80)]
        line = Text("  ").join([Text(f"  {row.label:<22}{row.time:>{width}}  {row.percent:>5}"), *filter(None, about)])
        line.rstrip()
        yield line
    yield _text(" ".join(ledger.notes(books)), "dim")


def _findings(report: Report) -> Iterator[Text]:
    cases = wording.cases(report)
    shown = wording.foremost(cases, MAX_FINDINGS)
    for case in shown:
        finding, fate = case.finding, case.fate
        parts = [_text(case.place, "cyan"), _text(finding.title, "bold"), _text(f"[{finding.rule}]", "dim")]
        yield Text(f"{case.number}. ") + Text("  ").join(part for part in parts if part)
        label = fate.title + (" (precision)" if case.trials and case.trials[0].effect == "precision" else "")
        outcome = _text(label, _COLOURS[fate.tone]) + _text(f": {fate.detail}" if fate.detail else "", limit=200)
        yield Text(f"   {case.cost}. ") + outcome
    if len(cases) > len(shown):
        yield _text(f"{len(cases) - len(shown)} more in the report.", "dim")


def _opt_ins(report: Report, folder: str) -> Iterator[Text]:
    for fix in report.optional:
        about = _text(f"{formats.sentence(fix.reason)} {wording.opt_in_gain(fix, report)}")
        yield _text(f"Opt-in {fix.rule}:", "yellow") + Text(" ") + about
        yield Text("  ") + _command(verdict.apply_command(folder, fix.rule))


def _going_on(report: Report, folder: str) -> Iterator[Text]:
    for step in going_on.steps(report, folder):
        yield _text(step.text)
        yield Text("  ") + _command(step.command)


def _notes(report: Report) -> Iterator[Text]:
    notes = wording.caveats(report) + wording.notes(report)
    for line in wording.gaps(report) + notes[:MAX_NOTES]:
        yield _text(line)
    if len(notes) > MAX_NOTES:
        yield _text(f"{formats.counted(len(notes) - MAX_NOTES, 'more note')} in the report.", "dim")


def _next(report: Report, folder: str) -> Iterator[Text]:
    yield from _going_on(report, folder)
    yield Text("Report:   ") + _command(f"{folder.rstrip('/')}/report.html", "")
    if patch := report.recommended:
        yield Text("Apply:    ") + _command(verdict.apply_command(folder))
        if patch.command:
            yield Text("Then run: ") + _command(shlex.join(patch.command))
    if rules := verdict.untried_rules(report):
        yield Text("Untried:  ") + _text(", ".join(rules))
        yield Text("See one:  ") + _command(f"{verdict.apply_command(folder, rules[0])} --dry-run")


def _text(text: str, style: str = "", limit: int = MAX_CHARACTERS) -> Text:
    return Text.assemble((formats.one_line(text, limit), style))


def _command(text: str, style: str = "bold") -> Text:
    return Text(formats.printable(text, len(text)), style)


def _encodable(text: str, encoding: str) -> str:
    if encoding.startswith("utf"):
        return text
    return text.translate(str.maketrans(f"{formats.TIMES}µ…", "xu.")).encode(encoding, "replace").decode(encoding)
