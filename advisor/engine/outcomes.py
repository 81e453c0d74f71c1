"""Runs the rules. Each ends in a visible state, whatever it does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from advisor.analysis import require
from advisor.analysis.evidence import CollectorFailed, Evidence, NotApplicable, NotMeasured
from advisor.engine.definition import Fix, Problem, Rule, error_text
from advisor.engine.explaining import is_explained
from advisor.engine.ignoring import is_ignored, protected_line
from advisor.model.base import Site
from advisor.model.recording import Observed
from advisor.model.report import Finding, RuleOutcome, RuleState
from advisor.model.trace import TraceProfile
from advisor.patching.compose import LINES
from advisor.patching.source import Declined

EXCERPT_MARGIN = 2
PREVIEWED = ("amp", "host-sync", "pin-memory", "idle-accelerator", "tf32", "cudnn-benchmark")
"""They lead a preview, where the costs that rank other findings are only the CPU's."""
STARVED_SHARE = 0.15
"""A GPU that waits this long for data leads a trace's findings: faster kernels would mostly make it wait longer."""


class RuleFailed(Exception):
    """A rule's own code raised an error while its fix was being tried."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.rule = rule


@dataclass(frozen=True)
class Candidate:
    rule: str
    finding: int
    alternatives: Sequence[Fix]
    expected_gain: float
    is_bound: bool = False
    """Whether that gain is only the most that the fix could bring."""


@dataclass(frozen=True)
class Diagnosis:
    outcomes: list[RuleOutcome]
    findings: list[Finding]
    """Costliest first."""
    candidates: list[Candidate]

    def outcomes_after(self, errors: Mapping[str, str]) -> list[RuleOutcome]:
        """With the errors that rules raised while their fixes were tried."""
        changes = {rule: {"state": "error", "reason": reason} for rule, reason in errors.items()}
        return [outcome.model_copy(update=changes.get(outcome.rule)) for outcome in self.outcomes]


def diagnose(rules: Sequence[Rule], evidence: Evidence) -> Diagnosis:
    outcomes, found = list[RuleOutcome](), list[tuple[Finding, Sequence[Fix], float]]()
    last_resorts: list[tuple[int, Rule, Problem]] = []
    for each in rules:
        state: RuleState
        reason = None
        try:
            problems = [problem for problem in each.inspect(evidence) if not _is_ignored(each, problem.site, evidence)]
            last_resorts += [(len(outcomes), each, problem) for problem in problems if problem.is_last_resort]
            problems = [problem for problem in problems if not problem.is_last_resort]
            found += [_written_up(each, problem, evidence) for problem in problems]
            state = "finding" if problems else "passed"
        except NotApplicable as error:
            state, reason = "not applicable", str(error)
        except (NotMeasured, Declined) as error:
            state, reason = "not measured", str(error)
        except CollectorFailed as error:
            state, reason = "error", str(error)
        except (Exception, SystemExit) as error:
            state, reason = "error", error_text(error)
        outcomes.append(RuleOutcome(rule=each.id, title=each.title, why=each.why, state=state, reason=reason))
    explained = [finding for finding, _, _ in found]
    for index, each, problem in last_resorts:
        if not (problem.site and is_explained(problem.site, explained, evidence)):
            found.append(_written_up(each, problem, evidence))
            outcomes[index] = outcomes[index].model_copy(update={"state": "finding"})
    found.sort(key=lambda entry: (-entry[2], -(entry[0].cost.bytes or 0)))
    if evidence.probed and evidence.survey.preview:
        found.sort(key=lambda entry: entry[0].rule not in PREVIEWED)
    if not evidence.probed and _is_starved(evidence.profile.trace):
        found.sort(key=lambda entry: entry[0].rule != "loader-stall")
    candidates = [
        Candidate(each.rule, index, fixes, gain, each.cost.is_bound and gain == each.cost.share)
        for index, (each, fixes, gain) in enumerate(found)
        if fixes
    ]
    return Diagnosis(outcomes, [finding for finding, _, _ in found], candidates)


def _is_starved(trace: TraceProfile | None) -> bool:
    gpu = trace.gpu if trace else None
    if not (gpu and gpu.idle.loader_ms):
        return False
    return gpu.idle.loader_ms >= max(gpu.idle_ms / 2, STARVED_SHARE * (gpu.busy_ms + gpu.idle_ms))


def _written_up(rule: Rule, problem: Problem, evidence: Evidence) -> tuple[Finding, Sequence[Fix], float]:
    fixes: Sequence[Fix] = ()
    declined = None
    if problem.fix and evidence.probed:
        try:
            written = problem.fix()
            fixes = _sound(rule, [written] if isinstance(written, Fix) else written, evidence)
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
    share = problem.cost.share or problem.cost.epoch_share or problem.cost.job_share or 0
    return finding, fixes, share if problem.expected_gain is None else problem.expected_gain


def _sound(rule: Rule, alternatives: Sequence[Fix], evidence: Evidence) -> list[Fix]:
    """Those that apply, and whose assumptions no line of the project may break."""
    kept, refusals = [], []
    for fix in alternatives:
        try:
            require(evidence.program, fix.assumes)
            evidence.project.patched(fix.edits)
            for edit in fix.edits:
                if line := protected_line(rule.id, edit, evidence.project):
                    raise Declined(f"it would change {edit.file}:{line}, which has `# advisor: ignore`")
            kept.append(replace(fix, took_effect=fix.took_effect and _blaming(rule, fix.took_effect)))
        except Declined as reason:
            refusals.append(reason)
    if refusals and not kept:
        raise refusals[0]
    return kept


def _blaming(rule: Rule, took_effect: Callable[[Observed], bool]) -> Callable[[Observed], bool]:
    def look(run: Observed) -> bool:
        try:
            return took_effect(run)
        except (Exception, SystemExit) as error:
            raise RuleFailed(rule.id, f"Its `took_effect` raised {error_text(error)}") from error

    return look


def _lines(site: Site | None, evidence: Evidence) -> list[str]:
    return LINES.findall(evidence.project.text(site.file)) if site and evidence.probed else []


def _is_ignored(rule: Rule, site: Site | None, evidence: Evidence) -> bool:
    return bool(site and evidence.probed and is_ignored(rule.id, site, evidence.project))
