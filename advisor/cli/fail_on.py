"""`--fail-on`: which findings fail a build."""

from collections.abc import Sequence, Set

from advisor.engine.discovery import choose
from advisor.model.report import Report

FAILED = 3
"""The exit status. 1 means that there is no report."""


def guarded_rules(names: Sequence[str]) -> set[str]:
    """A misspelt name is refused, since it would let every build pass."""
    named = [name for name in names if name not in ("any", "none")]
    choose(named, [])
    return {rule.id for rule in choose([], [])} if "any" in names else set(named)


def offences(report: Report, guarded: Set[str]) -> list[str]:
    return sorted({finding.rule for finding in report.findings} & guarded)
