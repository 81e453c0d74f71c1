"""The rule API. Built-in rules and plug-ins use the same names."""

from advisor.analysis.evidence import Evidence, NotApplicable, NotMeasured
from advisor.engine.definition import Fix, Problem, Rule, rule
from advisor.model.base import Edit, Site
from advisor.model.report import Cost
from advisor.patching.source import Declined

__all__ = [
    "Cost",
    "Declined",
    "Edit",
    "Evidence",
    "Fix",
    "NotApplicable",
    "NotMeasured",
    "Problem",
    "Rule",
    "Site",
    "rule",
]
