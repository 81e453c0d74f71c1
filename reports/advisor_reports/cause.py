"""The cause that a report leads with and, where it has no findings, what it did not look for."""

from advisor.model.base import place
from advisor.model.report import Report
from advisor_reports import formats, ledger, wording

UNSEEN = (
    "A cheaper model or algorithm, more steps or epochs than the result needs, waste inside a library's own kernels "
    "or on another machine, and code that a short run does not reach."
)
UNSEEN_IN_A_TRACE = "Whatever needs your code or its values to be seen, and all that lies outside the recorded steps."


def statements(report: Report) -> list[tuple[str, str]]:
    """Each with its label."""
    if report.verification:
        return []
    if cases := wording.cases(report):
        is_open = cases[0].fate.title == "Out of budget"  # the patch may then mend only a lesser cause
        first = cases[0] if is_open else next((case for case in cases if case.fate.tone == "good"), cases[0])
        place = f" at `{formats.short_place(first.place)}`" if first.place else ""
        is_in_title = first.cost.removesuffix(" of memory") in first.finding.title
        said = [
            ("Start with", f"{first.finding.title.removesuffix('.')}{place}{f': {first.cost}' * (not is_in_title)}.")
        ]
        if report.recommended:
            return [("Main cause", said[0][1])]
        return said + [("What to do", first.finding.advice or "")] * bool(first.finding.advice and not first.trials)
    unseen = UNSEEN_IN_A_TRACE if report.kind == "trace" else UNSEEN
    said = [("Where the time goes", _time_goes(report)), ("Not looked for", _unjudged(report)), ("Cannot see", unseen)]
    return [(label, text) for label, text in said if text]


def _time_goes(report: Report) -> str:
    profile = report.profile
    if profile.ledger and (rows := [row for row in ledger.rows(profile.ledger) if row.share]):
        row = max(rows, key=lambda each: each.share or 0)
        whole = {"job": "the job", "epoch": "an epoch", "step": "a step"}[profile.ledger.scope]
        line = f" The slowest line there is `{row.lines[0].place}` ({row.lines[0].time})." if row.lines else ""
        return f"{row.label}: {row.percent} of {whole}.{line}"
    if lines := sorted(profile.lines, key=lambda each: -each.share)[:2]:
        named = (f"`{place(each.file, each.line, each.cell)}` {formats.percent(each.share)}" for each in lines)
        return f"Of a step: {', '.join(named)}."
    if profile.trace and (operators := sorted(profile.trace.operators, key=lambda each: -(each.share or 0))[:3]):
        whose = "the GPU's" if profile.trace.gpu else "the operators'"
        return f"Of {whose} time: {', '.join(f'`{each.name}` {formats.percent(each.share)}' for each in operators)}."
    return ""


def _unjudged(report: Report) -> str:
    """The notes name these rules. The headline must not stand without their number."""
    states = [outcome.state for outcome in report.rules]
    counts = {
        "could not be judged here": states.count("not measured"),
        "failed with an error": states.count("error"),
        "left out by your settings": len(report.deselected),
    }
    said = [f"{formats.counted(count, 'rule')} {why}" for why, count in counts.items() if count]
    return f"{', '.join(said)}. The notes below have the names." if said else ""
