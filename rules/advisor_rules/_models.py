"""Finds where a model can be set up before training begins."""

from dataclasses import dataclass

import libcst as cst

from advisor.engine import Declined, Evidence
from advisor.model.recording import Model
from advisor.patching.source import Source, Statement


@dataclass(frozen=True)
class Home:
    """The outermost scope that names a model."""

    source: Source
    name: str
    assignment: cst.Assign | cst.AnnAssign | None
    """Where the name first got its value."""
    first_use: Statement
    """The loop, or other statement, in which the model is first called."""


def home_of(evidence: Evidence, model: Model) -> Home:
    for binding in reversed([each for each in model.names if each.scope == "local"]):
        source = evidence.source(binding.site)
        use = source.statement_at(binding.site.line)
        scope = source.scope(use)
        ran = [a for a in source.assignments(binding.name, scope) if evidence.ran(source.file, source.lines(a))]
        assignment = next((each for each in ran if source.scope(each) is scope), None)
        written = [source.span(node)[0] for node in source.mentions(binding.name, scope) if source.is_written(node)]
        for loop in source.loops_around(use):
            if not any(source.span(loop)[0] <= offset < source.span(loop)[1] for offset in written):
                use = loop
        if assignment or use is not source.statement_at(binding.site.line) or binding is model.names[-1]:
            return Home(source, binding.name, assignment, use)
    raise Declined(f"no variable of the script's names the {model.type.rpartition('.')[2]} model")
