"""Cuts the empty columns off a batch, where the step gets it."""

from dataclasses import dataclass

import libcst as cst

from advisor.analysis import variables
from advisor.engine import Declined, Edit, Evidence, Site
from advisor.patching import Expression, Source, Statement, edits, method_name
from advisor_rules.sequences._meanings import meanings
from advisor_rules.sequences._positions import Holder, Padded

LAST_COLUMN = "int({real}.any({across}).cumsum(0).argmax()) + 1"
"""Right also for a mask with holes, and for a batch with nothing in it."""
FEWEST_ROWS = 10
COMMENT = "# The columns after the longest row hold only padding."


@dataclass(frozen=True)
class Cut:
    source: Source
    site: Site
    """Where the step gets the batch."""
    before: Statement
    holders: list[Holder]


def find_cut(evidence: Evidence, padded: Padded) -> Cut | None:
    """As early as can be, so that whatever the step derives from the batch is narrow too."""
    frames = reversed(list(enumerate(padded.stack)))
    cuts = (_cut_in(evidence, site, [each for each in padded.holders if each.frame == i]) for i, site in frames)
    return next(filter(None, cuts), None)


def _cut_in(evidence: Evidence, site: Site, holders: list[Holder]) -> Cut | None:
    source = evidence.source(site)
    call = source.statement_at(site.line)
    owner = next(iter(source.loops_around(call)), source.scope(call))
    if not isinstance(owner, cst.For | cst.While | cst.FunctionDef) or not isinstance(owner.body, cst.IndentedBlock):
        return None
    names = {each.name for each in holders}
    wide = {each.name for each in holders if each.kind != "lengths"}
    bound = names & _bound_by(source, owner)
    origin: cst.CSTNode = owner
    path = _statements_up_to(source, owner.body, call)
    position, at_cut = 0, set(bound)
    for index, statement in enumerate(path[:-1]):
        written = names & variables.changed_in(source, [statement])
        read = (node for name in bound & wide for node in source.mentions(name, statement))
        is_new = written - at_cut and all(map(source.is_written, read))
        bound |= written
        # What was recorded of a variable holds only after the last line that reshapes it.
        if is_new or (written & at_cut and not _only_moves(source, statement)):
            origin, position, at_cut = origin if at_cut else statement, index + 1, set(bound)
    held = [each for each in holders if each.name in at_cut]
    return Cut(source, source.site(origin), path[position], held) if at_cut & wide else None


def _only_moves(source: Source, statement: Statement) -> bool:
    calls = source.find(cst.Call, statement)
    moves = calls and all(method_name(call) in ("to", "cuda", "items", "long", "float") for call in calls)
    return bool(moves) and not source.find(cst.Subscript, statement) and not source.has_name("T", within=statement)


def _bound_by(source: Source, owner: cst.For | cst.While | cst.FunctionDef) -> set[str]:
    if isinstance(owner, cst.FunctionDef):
        return {each.name.value for each in source.find(cst.Param, owner.params)}
    return {each.value for each in source.find(cst.Name, owner.target)} if isinstance(owner, cst.For) else set()


def _statements_up_to(source: Source, body: cst.IndentedBlock, last: Statement) -> list[Statement]:
    """Those that come before `last` on the way to it, in the blocks around it. It ends the list."""
    path, current = [last], last
    while True:
        siblings = source.siblings(current)
        path[:0] = siblings[: siblings.index(current)]
        block = source.parent(current)
        if block is body or block is None or block is source.module:
            return path
        current = source.statement(block)


def require_cuttable(padded: Padded) -> None:
    if padded.on_the_left:
        raise Declined("the rows are padded on the left, and cutting them would move every token's position")
    if padded.has_shorter and padded.rows < FEWEST_ROWS:
        raise Declined("too few rows were seen to tell labels of these tokens from a target with a length of its own")


def cut_in_step(evidence: Evidence, inputs: list[Padded]) -> list[Edit]:
    """One batch may reach several models, and a source and its target each have a width of their own."""
    for each in inputs:
        require_cuttable(each)
    changes, done, refusals = list[Edit](), set[tuple[str, str | None]](), list[Declined]()
    for cut in filter(None, (find_cut(evidence, each) for each in inputs)):
        held = {(each.name, each.key) for each in cut.holders}
        try:
            if done.isdisjoint(held):
                changes += _written(evidence, cut, explained=not changes)
                done |= held
        except Declined as reason:
            refusals.append(reason)
    if not changes:
        raise refusals[0] if refusals else Declined("no variable of the step holds the padded batch")
    return changes


def _written(evidence: Evidence, cut: Cut, explained: bool) -> list[Edit]:
    source = cut.source
    width = source.unused_name("longest")
    lines = [COMMENT] * explained + [f"{width} = {_last_column(evidence, cut)}"]
    wide = [each for each in cut.holders if each.kind != "lengths"]
    for name in dict.fromkeys(each.name for each in wide):
        lines += _narrowed(source, [each for each in wide if each.name == name], width)
    return edits.insert_before(source, cut.before, "\n".join(lines))


def _narrowed(source: Source, holders: list[Holder], width: str) -> list[str]:
    def part(holder: Holder, code: str) -> str:
        return f"{code}[{':, ' * holder.axis}:{width}].contiguous()"

    first = holders[0]
    if first.key is None:
        return [f"{first.name} = {part(first, first.name)}"]
    # A dictionary may be the dataset's own.
    copy = [f"{first.name} = dict({first.name})"] * first.in_dict
    return copy + [f"{_code(source, each)} = {part(each, _code(source, each))}" for each in holders]


def _code(source: Source, holder: Holder) -> str:
    return holder.name if holder.key is None else f"{holder.name}[{source.quoted(holder.key)}]"


def _last_column(evidence: Evidence, cut: Cut) -> str:
    """From a mask or the lengths if there are any, since the padding's value may also be a real token."""
    for holder in sorted(cut.holders, key=lambda each: (each.kind != "mask", each.kind != "lengths")):
        code = _code(cut.source, holder)
        if holder.kind == "lengths":
            return f"int({code}.max())"
        if holder.kind == "mask":
            real = f"({code} == 0)" if holder.pad else code
        elif holder.kind == "ids" and (pad := _spelled_pad(evidence, cut, holder.pad)):
            real = f"({code} != {pad})"
        else:
            continue
        return LAST_COLUMN.format(real=real, across=1 - holder.axis)
    raise Declined(
        "the step has no mask or lengths, and the script does not mask by the padding's value, which may be real data"
    )


def _spelled_pad(evidence: Evidence, cut: Cut, pad: int) -> str | None:
    """The padding's value, if the script itself compares tokens with it or has the loss ignore it."""
    compared = (place for source in evidence.project.sources() for place in _masking_values(evidence, source, pad))
    found = [each for place in compared for each in meanings(evidence, place.source, place.node)]
    if visible := next((each for each in found if _is_visible(each, cut)), None):
        return cut.source.code(visible.node)
    return str(pad) if any(variables.number(each.source, each.node) == pad for each in found) else None


def _is_visible(place: Expression, cut: Cut) -> bool:
    """Whether the expression means the same at the cut."""
    source, here = cut.source, cut.source.scope(cut.before)
    if place.source is not source or not isinstance(place.node, cst.Name | cst.Attribute | cst.Subscript):
        return False
    names = {name.partition(".")[0] for name in variables.names_in(source, place.node)}
    if not names.isdisjoint(variables.changed_in(source, source.siblings(cut.before))):
        return False
    there = source.scope(place.node)
    owners = [each for each in (here, there) if isinstance(each, cst.FunctionDef)]
    parameters = {param.name.value for each in owners for param in source.find(cst.Param, each.params)}
    return there is here or names.isdisjoint(parameters | variables.changed_in(source, owners))


def _masking_values(evidence: Evidence, source: Source, pad: int) -> list[Expression]:
    compared: list[cst.BaseExpression] = [
        each.comparator
        for each in source.find(cst.ComparisonTarget)
        if isinstance(each.operator, cst.Equal | cst.NotEqual | cst.GreaterThan)
        and _compares_tokens(evidence, source, each)
    ]
    compared += [
        call.args[-1].value
        for call in source.find(cst.Call)
        if method_name(call) in ("eq", "ne") and call.args and _compares_tokens(evidence, source, call)
    ]
    compared += [arg.value for arg in source.find(cst.Arg) if arg.keyword and arg.keyword.value == "ignore_index"]
    places = (Expression(source, node) for node in compared if evidence.ran(source.file, source.lines(node)))
    return [place for place in places if _is_the_pad(evidence, place, pad)]


def _compares_tokens(evidence: Evidence, source: Source, node: cst.CSTNode) -> bool:
    operations = evidence.operations_on(source.file, source.lines(node))
    comparisons = (each for each in operations if each.name.strip("_") in ("eq", "ne", "gt") and each.inputs)
    return any(len(each.inputs[0].shape) > 1 and "int" in each.inputs[0].dtype for each in comparisons)


def _is_the_pad(evidence: Evidence, place: Expression, pad: int) -> bool:
    source, node = place.source, place.node
    if (number := variables.number(source, node)) is not None:
        return number == pad
    seen = evidence.operations_on(source.file, source.lines(node))
    return any(pad in each.numbers for each in seen) or "pad" in source.code(node).lower()
