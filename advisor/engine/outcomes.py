"""Runs the rules. Each ends in a visible state, whatever it does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from advisor.analysis import require
from advisor.engine.evidence import Evidence, NotApplicable, NotMeasured
from advisor.engine.rule import Fix, Problem, Rule
from advisor.model.base import Site
from advisor.model.report import Finding, RuleOutcome, RuleState
from advisor.patching.compose import LINES
from advisor.patching.source import Declined

IGNORE_COMMENT = re.compile(r"#\s*advisor:\s*ignore(?:\[([^\]]*)\])?")
EXCERPT_MARGIN = 2
PREVIEWED = ("amp", "host-sync", "pin-memory", "idle-accelerator", "tf32", "cudnn-benchmark")
"""They lead a preview, where the costs that rank other findings are only the CPU's."""


@dataclass(frozen=True)
class Candidate:
    rule: str
    finding: int
    alternatives: Sequence[Fix]
    expected_gain: float


@dataclass(frozen=True)
class Diagnosis:
    outcomes: list[RuleOutcome]
    findings: list[Finding]
    """Costliest first."""
    candidates: list[Candidate]


def diagnose(rules: Sequence[Rule], evidence: Evidence) -> Diagnosis:
    outcomes, found = [], list[tuple[Finding, Sequence[Fix], float]]()
    for each in rules:
        state: RuleState
        reason = None
        try:
            problems = [problem for problem in each.inspect(evidence) if not _is_ignored(each, problem.site, evidence)]
            found += [_written_up(each, problem, evidence) for problem in problems]
            state = "finding" if problems else "passed"
        except NotApplicable as error:
            state, reason = "not applicable", str(error)
        except (NotMeasured, Declined) as error:
            state, reason = "not measured", str(error)
        except Exception as error:
            state, reason = "error", f"{type(error).__name__}: {error}"
        outcomes.append(RuleOutcome(rule=each.id, title=each.title, why=each.why, state=state, reason=reason))
    found.sort(key=lambda entry: (-entry[2], -(entry[0].cost.bytes or 0)))
    if evidence.probed and evidence.survey.preview:
        found.sort(key=lambda entry: entry[0].rule not in PREVIEWED)
    candidates = [Candidate(f.rule, index, fixes, gain) for index, (f, fixes, gain) in enumerate(found) if fixes]
    return Diagnosis(outcomes, [finding for finding, _, _ in found], candidates)


def _written_up(rule: Rule, problem: Problem, evidence: Evidence) -> tuple[Finding, Sequence[Fix], float]:
    fixes: Sequence[Fix] = ()
    declined = None
    if problem.fix and evidence.probed:
        try:
            written = problem.fix()
            fixes = _sound([written] if isinstance(written, Fix) else written, evidence)
        except Declined as reason:
            declined = str(reason)
    site = problem.site
    lines = _lines(site, evidence)
    shown = range(max(1, site.line - EXCERPT_MARGIN), min(len(lines), site.line + EXCERPT_MARGIN) + 1) if site else ()
    finding = Finding(
        rule=rule.id,
        file=site.file if site else None,
        line=site.line if site else None,
        title=problem.title,
        evidence=problem.evidence,
        cost=problem.cost,
        excerpt=[(number, lines[number - 1].rstrip()[:300]) for number in shown],
        advice=problem.advice,
        declined=declined,
    )
    return finding, fixes, (problem.cost.share or 0) if problem.expected_gain is None else problem.expected_gain


def _sound(alternatives: Sequence[Fix], evidence: Evidence) -> list[Fix]:
    """Those that apply, and whose assumptions no line of the project may break."""
    kept, refusals = [], []
    for fix in alternatives:
        try:
            require(evidence.program, fix.assumes)
            evidence.project.patched(fix.edits)
            kept.append(fix)
        except Declined as reason:
            refusals.append(reason)
    if refusals and not kept:
        raise refusals[0]
    return kept


def _lines(site: Site | None, evidence: Evidence) -> list[str]:
    return LINES.findall(evidence.project.text(site.file)) if site and evidence.probed else []


def _is_ignored(rule: Rule, site: Site | None, evidence: Evidence) -> bool:
    match = site and IGNORE_COMMENT.search("".join(_lines(site, evidence)[site.line - 1 : site.line]))
    return bool(match and (match[1] is None or rule.id in re.split(r"[\s,]+", match[1])))
