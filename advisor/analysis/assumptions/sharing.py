"""Where a value that one statement stores may be picked up by other code."""

from collections.abc import Iterator

import libcst as cst

from advisor.analysis.flow.periods import function_of
from advisor.analysis.flow.program import Program, in_order
from advisor.analysis.flow.things import Place, Write


def readers_elsewhere(program: Program, statement: Place) -> list[Place]:
    """Who reads the attribute, global or container that the statement sets, in another function or by another name."""
    start, end = statement.source.span(statement.node)
    own = (each for each in program.writes if each.source is statement.source)
    writes = (each for each in own if start <= each.source.span(each.node)[0] < end)
    found = {Place(at.source, at.node) for write in writes for at in _readers(program, write)}
    return sorted((at for at in found if at.source.statement(at.node) is not statement.node), key=in_order)


def _readers(program: Program, write: Write) -> Iterator[Place]:
    source, solved = write.source, program.solved
    if write.name is None:
        containers = {each for each in write.owners if each.kind == "container"}
        written = source.statement(write.node)
        for at in program.holding(containers):
            is_filled = source is at.source and source.mentions(source.code(at.node), written)
            if function_of(at) is not function_of(write) or not is_filled:
                yield at
        return
    yield from (use for use in program.uses(write.name) if use.owners & write.owners)
    if isinstance(write.node, cst.Name):
        scope = solved.scopes[source].home(write.node, write.name)
        for mention in source.mentions(write.name, scope):
            at = Place(source, mention)
            is_same = mention in solved.values and solved.scopes[source].owner(mention, write.name) is scope
            if is_same and function_of(at) is not function_of(write):
                yield at
