"""What became of each finding, fix and rule, in the words that every report uses."""

import math
from dataclasses import dataclass

from advisor.model.base import Effect, place
from advisor.model.profile import MemoryTrend
from advisor.model.report import Finding, Measurement, OptionalFix, Report, RuleState, Trial, TrialState, Verdict
from advisor_reports import formats, proof, ranking, scale
from advisor_reports.verdict import EFFECTS, Headline, Tone

MOST_RULES_NAMED = 10

ISOLATION = {
    "overlay": "overlay: the kernel kept your files read-only, and writes were thrown away",
    "landlock": "landlock: runs used a mirror of the project, and the kernel refused writes elsewhere",
    "mirror": "mirror (best effort): runs used a copy of the project, but the kernel did not guard other files",
}

_VERDICTS: dict[Verdict, str] = {
    "faster": "which is faster",
    "slower": "which is slower",
    "same": "which is the same speed",
    "inconclusive": "which is inconclusive on its own",
}

# From the most useful end that a fix can meet to the least.
_STATES: dict[TrialState, tuple[str, Tone]] = {
    "kept": ("In the patch", "good"),
    "optional": ("Opt-in", "warning"),
    "out of budget": ("Out of budget", "neutral"),
    "inconclusive": ("Inconclusive", "neutral"),
    "not measured": ("Not measured", "neutral"),
    "rejected": ("Rejected", "bad"),
}


@dataclass(frozen=True)
class Case:
    """A finding with the fixes that were tried for it."""

    number: int
    finding: Finding
    place: str
    cost: str
    why: str
    trials: list[Trial]
    fate: Headline


def cases(report: Report) -> list[Case]:
    whys = {outcome.rule: outcome.why for outcome in report.rules}
    found = []
    for number, index in enumerate(ranking.order(report), 1):
        finding = report.findings[index]
        trials = [trial for trial in report.trials if trial.finding == index]
        trials.sort(key=lambda trial: list(_STATES).index(trial.state))
        fate = trial_fate(trials[0], report) if trials else _untried_fate(finding)
        cost = formats.cost(finding.cost, period(report))
        found.append(Case(number, finding, _place(finding), cost, whys.get(finding.rule, ""), trials, fate))
    return found


def foremost(found: list[Case], most: int) -> list[Case]:
    """For a short list. A hot line is never left out, since nothing else points to it."""
    return [case for case in found if case.number <= most or case.finding.rule == "hot-line"]


def period(report: Report) -> str:
    """What times are counted over."""
    if report.preview:
        return "a step on the CPU"
    return "the trace" if report.kind == "trace" and report.summary.steps is None else "a step"


def trial_fate(trial: Trial, report: Report) -> Headline:
    if trial.state == "kept" and not (report.recommended and trial.rule in report.recommended.rules):
        return Headline("Not confirmed", "It won its trial, but is in no patch confirmed on new runs.", "neutral")
    label, tone = _STATES[trial.state]
    if report.fit and report.fit.outcome != "fitted already" and trial.state == "inconclusive" and not trial.gate:
        label = "Not tried"
    shared = proof.sharers(trial.gate)
    return Headline(label, trial.reason + (f" One proof covers {shared}." if shared else ""), tone)


def _untried_fate(finding: Finding) -> Headline:
    if finding.is_cured:
        return Headline("Freed by the patch", "Memory no longer grows once the patch is applied.", "good")
    if finding.declined:
        return Headline("Not patched", finding.declined, "neutral")
    return Headline("Advice", finding.advice, "neutral") if finding.advice else Headline("No fix tried", "", "neutral")


def _place(finding: Finding) -> str:
    return place(finding.file, finding.line, finding.cell) if finding.file and finding.line else finding.file or ""


def effect(name: Effect) -> str:
    return f"{name}: {EFFECTS[name]}"


def opt_in_gain(fix: OptionalFix, report: Report) -> str:
    if fix.speedup is None:
        return f"Speed-up {formats.NOT_MEASURED}."
    together = " together with the recommended patch" if report.recommended else ""
    return f"Speed-up {formats.speedup(fix.speedup)}{together}."


def _out_of_budget(report: Report) -> str:
    """One line on the candidates that were never tried, or nothing."""
    waiting = [
        trial.rule + (f" (needs `--budget {math.ceil(trial.budget_needed)}`)" if trial.budget_needed else "")
        for trial in report.trials
        if trial.state == "out of budget"
    ]
    return f"Did not fit in the budget: {', '.join(dict.fromkeys(waiting))}." if waiting else ""


def gaps(report: Report) -> list[str]:
    """A line each on what this report cannot vouch for."""
    lines = [
        _out_of_budget(report),
        *_held_back(report),
        _rules_in("not measured", "Not measured here", report),
        _rules_in("error", "Rules that failed with an error", report),
        _deselected(report),
        f"Isolation was {ISOLATION['mirror']}." if report.environment.isolation == "mirror" else "",
    ]
    return [line for line in lines if line]


def _deselected(report: Report) -> str:
    rules = report.deselected
    if len(rules) > MOST_RULES_NAMED and report.findings:
        return f"Left out by `select` or `ignore`: {len(rules)} rules, listed at the end of report.html."
    return f"Left out by `select` or `ignore`: {', '.join(rules)}." if rules else ""


def _held_back(report: Report) -> list[str]:
    requests: dict[str, list[str]] = {}
    for each in report.held_back:
        requests.setdefault(each.host, []).append(f"`{each.request}`")
    return [
        f"Not sent to {host}, and so not timed: {', '.join(listed)}. `--allow-host {host}` lets them through."
        for host, listed in requests.items()
    ]


def _rules_in(state: RuleState, label: str, report: Report) -> str:
    rules = [outcome.rule for outcome in report.rules if outcome.state == state]
    if state == "not measured" and len(rules) > MOST_RULES_NAMED and report.findings:
        return f"{label}: {len(rules)} rules, listed with the reasons at the end of report.html."
    return f"{label}: {', '.join(rules)}." if rules else ""


def notes(report: Report) -> list[str]:
    """The run's notes with the trace's, each once."""
    trace = report.profile.trace
    return list(dict.fromkeys(report.notes + (trace.notes if trace else [])))


def caveats(report: Report) -> list[str]:
    """What to know before applying the recommended patch."""
    kept = [trial for trial in report.trials if trial_fate(trial, report).tone == "good"]
    return list(dict.fromkeys(f"{trial.rule}: {trial.caveat}" for trial in kept if trial.caveat))


def crash_message(traceback: str) -> str:
    """The exception at the end of a traceback: the first line at the margin after the last frame."""
    lines = traceback.rpartition('\n  File "')[2].splitlines()
    return next((line for line in lines[1:] if line[:1].strip()), lines[0] if lines else "")


def memory_peak(trend: MemoryTrend, report: Report) -> str:
    """Why the peak lies above the curve."""
    host, gpu = scale.original_peaks(report)
    counts, peak = ("within steps and with loaded libraries", host) if trend.device == "host" else ("within steps", gpu)
    if report.recommended and trend.growth_bytes_per_step:  # the curve is from a run of another length than the peak
        return "The curve is what stays between steps."
    return f"The curve is what stays between steps. The peak, {counts}, was {formats.size(peak or trend.peak_bytes)}."


def timing(measured: Measurement) -> str:
    before, after = formats.times(measured.before_ms, measured.after_ms)
    change = f"A steady {measured.unit} went from {before} to {after}"
    if measured.speedup is None:
        return f"{change} in {formats.counted(measured.pairs, 'pair')} of runs, which gives no interval."
    pairs = formats.counted(measured.pairs, "pair")
    return f"{change} over {pairs} of runs: {formats.speedup(measured.speedup)}, {_VERDICTS[measured.verdict]}."


def memory_outlook(trend: MemoryTrend) -> str:
    if trend.growth_bytes_per_step is None:
        return "Too few steps were seen to tell a trend."
    if trend.growth_bytes_per_step <= 0:
        return "It levels off."
    growth = f"It grows by {formats.size(trend.growth_bytes_per_step)} a step"
    if trend.steps_until_full is None:
        return f"{growth}."
    capacity = f"all {formats.size(trend.capacity_bytes)}" if trend.capacity_bytes else "the memory"
    return f"{growth}, which would fill {capacity} in about {formats.counted(trend.steps_until_full, 'step')}."
