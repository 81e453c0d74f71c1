"""The rule API. Built-in rules and plug-ins use the same names."""

from advisor.engine.evidence import Evidence, NotApplicable, NotMeasured
from advisor.engine.rule import Fix, Problem, Rule, rule
from advisor.model.base import Site
from advisor.model.report import Cost
from advisor.patching.source import Declined

__all__ = ["Cost", "Declined", "Evidence", "Fix", "NotApplicable", "NotMeasured", "Problem", "Rule", "Site", "rule"]
