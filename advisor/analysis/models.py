"""Finds where a model can be set up before training begins."""

from dataclasses import dataclass
from textwrap import indent

import libcst as cst

from advisor.analysis.evidence import Evidence
from advisor.analysis.flow.periods import function_of
from advisor.analysis.flow.things import NONE, Place, Things
from advisor.model.recording import Model
from advisor.model.weighing import WeighedModel
from advisor.patching.source import Declined, Source, Statement


@dataclass(frozen=True)
class Home:
    """The outermost scope that names a model."""

    source: Source
    name: str
    assignment: cst.Assign | cst.AnnAssign | None
    """Where the name first got its value."""
    first_use: Statement
    """The loop, or other statement, in which the model is first called."""

    @property
    def place(self) -> Place:
        return Place(self.source, self.first_use)


def home_of(evidence: Evidence, model: Model | WeighedModel) -> Home:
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


def things_of(evidence: Evidence, model: Model | WeighedModel, path: str = "") -> Things:
    """The model, or a part of it such as `.encoder.0`, under each name that it was seen to have."""
    places = ((evidence.source(each.site), each) for each in model.names)
    found = (evidence.program.named(Place(s, s.statement_at(each.site.line)), each.name + path) for s, each in places)
    return frozenset().union(*found)


def set_up(evidence: Evidence, home: Home, code: str) -> str:
    """Code about the model for the line above its first use, which must not be one that training repeats."""
    if function_of(home.place) in evidence.training.functions:
        site = home.source.site(home.first_use)
        raise Declined(f"`{home.name}` has a name only in code that training runs again and again, at {site}")
    if NONE not in evidence.program.named(home.place, home.name):
        return code
    return f"if {home.name} is not None:\n{indent(code, '    ')}"
