"""Whether a finding already speaks of a line."""

import re
from collections.abc import Sequence

import libcst as cst

from advisor.analysis.evidence import Evidence
from advisor.model.base import Site
from advisor.model.report import Finding


def is_explained(site: Site, findings: Sequence[Finding], evidence: Evidence) -> bool:
    """One names it, or stands in the same function or loop, unless that is one which holds the whole training."""
    source, loops = evidence.source(site), evidence.plan.loops.values()
    statement = source.statement_at(site.line)
    training = {loop.site.line for loop in loops if loop.site and loop.site.file == site.file and loop.role != "inner"}
    blocks = (each for each in source.ancestors(statement) if isinstance(each, cst.FunctionDef | cst.For | cst.While))
    near = {*source.lines(statement)}.union(*(s for s in map(source.lines, blocks) if training.isdisjoint(s)))
    named = re.compile(rf"{re.escape(str(site))}\b")
    return any(
        (each.file == site.file and each.line in near) or any(map(named.search, each.evidence)) for each in findings
    )
