"""Follows an expression back to those that gave it its value."""

import libcst as cst

from advisor.engine import Evidence
from advisor.patching import Expression, Source

DEEPEST, MOST = 4, 16


def meanings(evidence: Evidence, source: Source, node: cst.BaseExpression) -> list[Expression]:
    """The expression itself comes first."""
    found = latest = [Expression(source, node)]
    for _ in range(DEEPEST):
        latest = [earlier for each in latest for earlier in evidence.origins.definitions(each)][:MOST]
        found = found + latest
    return found
