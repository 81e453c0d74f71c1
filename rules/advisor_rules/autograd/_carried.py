"""Variables whose graph grows from one iteration to the next."""

import libcst as cst

from advisor.engine import Evidence
from advisor.model.recording import Observed, Variable
from advisor.patching import Source, Statement


def growing(evidence: Evidence) -> list[Variable]:
    crashed = bool(evidence.survey.error)
    return [each for each in evidence.survey.variables if each.grows or (crashed and each.carried_into)]


def loop_of(evidence: Evidence, variable: Variable) -> tuple[Source, Statement]:
    source = evidence.source(variable.loop)
    return source, source.statement_at(variable.loop.line)


def feeds_a_model(evidence: Evidence, variable: Variable) -> bool:
    """Whether it is recurrent state: passed to a model, in the statement that gives it its next value."""
    source, loop = loop_of(evidence, variable)
    lines = {site.line for call in evidence.survey.forwards for site in call.stack if site.file == source.file}
    return any(
        isinstance(source.parent(mention), cst.Arg)
        and not lines.isdisjoint(source.lines(source.statement(mention)))
        and any(map(source.is_written, source.mentions(variable.name, source.statement(mention))))
        for mention in source.mentions(variable.name, loop)
    )


def stopped_growing(variables: list[Variable], run: Observed) -> bool:
    names = {(variable.loop.file, variable.name) for variable in variables}
    return not any(each.grows and (each.loop.file, each.name) in names for each in run.variables)
