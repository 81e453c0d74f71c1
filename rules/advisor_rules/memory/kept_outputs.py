from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import libcst as cst

from advisor.analysis import NotChangedInPlace, Place, variables
from advisor.analysis.memory import NOTABLE_SHARE, OUTSIDE_TRAINING, Relief, in_words
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, Problem, rule
from advisor.patching import Source, argument, edits, method_name, receiver
from advisor_rules.memory._heap import with_a_tight_heap
from advisor_rules.memory._row_wise import BATCH, Reduction, Uses

JOINS = ("torch.cat", "torch.concat", "torch.concatenate", "numpy.concatenate")
FEWEST_BATCHES = 4
SMALLEST_SHARE = 0.02
"""Of the limit."""
FREED_SHARE = 0.9
IGNORED_LABEL = -100


@dataclass
class Kept:
    """A list that gets one tensor for each batch, and is then joined."""

    join: cst.Call
    item: cst.BaseExpression
    append: cst.Call | None
    """None for a comprehension."""


@rule("kept-outputs", "Every batch's whole output is kept for a metric")
def kept_outputs(evidence: Evidence) -> Iterator[Problem]:
    """A loop that keeps each batch's logits and joins them afterwards holds the whole set's logits twice. A metric
    mostly needs one number of each row.

    **Found** in a job that is over its memory limit, as a list of batches that is joined outside training, and holds a
    tenth or more of the tensors there.

    **Fix.** Reduce each batch before it is kept. That covers `argmax`, `max`, a sum or mean within a row, one column,
    and `F.cross_entropy` with labels that are kept in the same loop. Class: `rounding`.

    **Assumes** that no line, run or not, writes into an output.

    **Refused** where any line uses the list or the joined outputs in another way, or reduces them only at times.
    """
    overweight = evidence.overweight
    peaks = [peak for peak in overweight.peaks if peak.moment in OUTSIDE_TRAINING]
    for peak in peaks[:1] if overweight.is_tight(OUTSIDE_TRAINING) else ():
        least = max(NOTABLE_SHARE * peak.tensor_bytes, SMALLEST_SHARE * overweight.limit_bytes)
        large = [each for each in peak.holders if each.kind == "temporaries" and each.bytes > least]
        lists = list(_lists(evidence))
        found = {
            kept.join: (source, kept, each)
            for source, kept in lists
            for each in large
            if each.site and each.site.file == source.file and each.site.line in source.lines(kept.join)
        }
        piles = [each for each in large if each.count >= FEWEST_BATCHES]
        if piles and not found:  # NumPy's join is not weighed, so the batches have to tell
            called = [(s, kept) for s, kept in lists if _comes_from_a_model(evidence, s, kept.item)]
            found = {kept.join: (source, kept, piles[0]) for source, kept in called if len(called) == 1}
        for source, kept, holder in found.values():
            joined = f"{source.site(kept.join)} joins them into a copy"
            yield Problem(
                site=source.site(kept.item),
                title=f"The outputs of all batches are kept, and take {in_words(holder.bytes)}",
                evidence=[
                    f"Each of {holder.count} has the shape {holder.shape}, and {joined}."
                    if holder.count > 1
                    else f"{joined} of shape {holder.shape}."
                ],
                cost=Cost(bytes=holder.bytes),
                fix=partial(_reduce_first, evidence, source, kept),
                advice="Compute what the metric needs from each batch, and keep only that.",
            )


def _lists(evidence: Evidence) -> Iterator[tuple[Source, Kept]]:
    for source in evidence.project.sources():
        yield from ((source, kept) for join in source.calls_to(*JOINS) if (kept := _kept_for(source, join)))


def _comes_from_a_model(evidence: Evidence, source: Source, node: cst.BaseExpression) -> bool:
    sites = (call.site for call in evidence.overweight.weighing.calls if not call.builds_a_graph)
    if any(site.file == source.file and site.line in source.lines(node) for site in sites):
        return True
    made = filter(None, (variables.definition(source, name) for name in source.find(cst.Name, node)))
    return any(_comes_from_a_model(evidence, source, each.value) for each in made)


def _kept_for(source: Source, join: cst.BaseExpression) -> Kept | None:
    if not (isinstance(join, cst.Call) and source.qualified(join.func) in JOINS and (given := argument(join, None, 0))):
        return None
    if any(variables.number(source, each.value) != 0 for each in join.args[1:]):
        return None
    if isinstance(given.value, cst.ListComp):
        return Kept(join, given.value.elt, None)
    name = source.code(given.value)
    appends = [
        call
        for call in source.calls_to(".append", within=source.scope(join))
        if source.code(receiver(call)) == name and len(call.args) == 1 and source.span(call) < source.span(join)
    ]
    if appends:
        return Kept(join, appends[-1].args[0].value, appends[-1])
    made = variables.definition(source, given.value) if isinstance(given.value, cst.Name) else None
    return Kept(join, made.value.elt, None) if made and isinstance(made.value, cst.ListComp) else None


def _reduce_first(evidence: Evidence, source: Source, kept: Kept) -> list[Fix]:
    uses = Uses(source)
    uses.follow(kept.join, BATCH, source.qualified(kept.join.func) == "numpy.concatenate")
    found = uses.reductions
    if len({each.is_numpy for each in found}) != 1:
        raise Declined("the joined outputs are read by no line, or by both torch and NumPy")
    _refuse_other_uses(evidence, source, kept, uses)
    columns = [code for each in found for code in _columns(source, kept, each)]
    cat, imports = edits.reference(source, "numpy.concatenate" if found[0].is_numpy else "torch.cat")
    change = [*imports, *_keep(source, kept, columns)]
    given = kept.join.args[0].value
    if not uses.steps:  # the join and its reduction are one expression
        (reduction,) = found
        if len(columns) > 1 or reduction.labels:
            raise Declined("the joined outputs have no name of their own")
        (start, end), (list_start, list_end) = source.span(reduction.node), source.span(given)
        change += [*edits.splice(source, start, list_start, f"{cat}("), *edits.splice(source, list_end, end, ")")]
    else:
        change += _name_columns(source, uses, cat, given)
    fix = Fix(
        title="Reduce each batch before it is kept",
        effect="rounding",
        edits=change,
        relief=Relief(OUTSIDE_TRAINING, share=FREED_SHARE),
        assumes=[NotChangedInPlace(Place(source, kept.item))],
    )
    return with_a_tight_heap(evidence, [fix])


def _refuse_other_uses(evidence: Evidence, source: Source, kept: Kept, uses: Uses) -> None:
    given, scope = kept.join.args[0].value, source.scope(kept.join)
    names = {name for step in uses.steps if (name := variables.assigned_name(variables.only_part(step)))}
    if not isinstance(given, cst.ListComp):
        if not isinstance(given, cst.Name):
            raise Declined(f"`{source.code(given)}` may be read elsewhere")
        names.add(given.value)
        starts = [each for each in source.mentions(given.value, scope) if source.is_written(each)]
        start = source.statement(starts[0]) if starts else None
        if not (start and start in source.siblings(source.statement(kept.join)) and _is_new(source, kept, starts[0])):
            raise Declined(f"`{given.value}` does not start as a new list in the block that joins it")
        allowed = [given, *([receiver(kept.append)] if kept.append else [])]
        for reader in (each for each in variables.readers(source, start, given.value) if each not in allowed):
            raise Declined(f"{source.site(reader)} also uses the list `{given.value}`")
        if any(source.span(each)[0] < source.span(source.statement(kept.join))[0] for each in starts[1:]):
            raise Declined(f"`{given.value}` is assigned more than once")
    is_shared = any(each.name.value in names for each in source.find(cst.NameItem))
    files = [each for each in evidence.project.sources() if each is not source] if scope is source.module else []
    taken = {node.evaluated_name for each in files for node in each.find(cst.ImportAlias)}
    taken |= {node.attr.value for each in files for node in each.find(cst.Attribute)}
    if is_shared or names & taken:
        raise Declined("the outputs may be read from another function or file")


def _is_new(source: Source, kept: Kept, target: cst.BaseExpression) -> bool:
    made = source.enclosing(target, cst.Assign)
    if not made or len(made.targets) != 1:
        return False
    values = [each.value for each in made.value.elements] if isinstance(made.value, cst.Tuple) else [made.value]
    return not kept.append or all(source.code(each) in ("[]", "0", "0.0") for each in values)


def _columns(source: Source, kept: Kept, reduction: Reduction) -> list[str]:
    if not reduction.labels:
        return reduction.columns
    labels, flat = reduction.labels, ""
    if isinstance(labels, cst.Call) and source.code(labels).endswith((".flatten()", ".view(-1)", ".reshape(-1)")):
        labels, flat = receiver(labels), ".flatten()"
    made = variables.definition(source, labels) if isinstance(labels, cst.Name) else None
    theirs = _kept_for(source, made.value if made else labels)
    if not (theirs and theirs.append and kept.append and _are_neighbours(source, kept.append, theirs.append)):
        raise Declined("the loss's labels are not kept beside the outputs")
    if any(method_name(call) not in ("cpu", "detach") for call in source.find(cst.Call, theirs.item)):
        raise Declined("the loss's labels are computed where they are kept")
    loss = source.code(cst.ensure_type(reduction.node, cst.Call).func)
    target = edits.operand(source, theirs.item) + flat
    return [f"{loss}({reduction.columns[0]}, {target}, reduction={source.quoted('none')})"]


def _are_neighbours(source: Source, one: cst.Call, other: cst.Call) -> bool:
    siblings, theirs = source.siblings(source.statement(one)), source.statement(other)
    return theirs in siblings and abs(siblings.index(theirs) - siblings.index(source.statement(one))) == 1


def _keep(source: Source, kept: Kept, columns: list[str]) -> list[Edit]:
    code, change = columns[0] if len(columns) == 1 else f"({', '.join(columns)})", []
    batch = edits.operand(source, kept.item)
    if code.count(BATCH) > 1 and not isinstance(kept.item, cst.Name):
        if not (kept.append and variables.only_part(source.statement(kept.append)) is source.parent(kept.append)):
            raise Declined("each batch's output has no line to be named on")
        if not source.loops_around(source.statement(kept.append)):
            raise Declined("the loop is written in one line")
        batch = source.unused_name("output")
        change = edits.insert_before(source, source.statement(kept.append), f"{batch} = {source.code(kept.item)}")
    return [*change, *edits.replace(source, kept.item, code.replace(BATCH, batch))]


def _name_columns(source: Source, uses: Uses, cat: str, given: cst.BaseExpression) -> list[Edit]:
    first, stem = uses.steps[0], variables.assigned_name(variables.only_part(uses.steps[0]))
    names: list[str] = []
    change = edits.remove_statements(source, uses.steps[1:])
    for reduction in uses.reductions:
        for ending in ("values", "indices") if len(reduction.columns) > 1 else (reduction.name,):
            name = source.unused_name(f"{stem}_{ending}")
            names.append(f"{name}_{len(names) + 1}" if name in names else name)
        code = ", ".join(names[-len(reduction.columns) :])
        if reduction.labels:  # a sum over a large set would overflow in fp16
            code = f"{code}[{edits.operand(source, reduction.labels)} != {IGNORED_LABEL}].mean()"
        change += edits.replace(source, reduction.node, code)
    before, after = (f"{cat}(", ")") if len(names) == 1 else (f"map({cat}, zip(*", "))")
    (start, end), (list_start, list_end) = source.span(first), source.span(given)
    opening = edits.splice(source, start, list_start, f"{', '.join(names)} = {before}")
    return [*change, *opening, *edits.splice(source, list_end, end, after)]
