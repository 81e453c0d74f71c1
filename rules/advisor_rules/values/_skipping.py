"""Removes work whose result is not read, or puts it under the condition on which it is."""

import libcst as cst

from advisor.analysis import Assumption, Unhooked
from advisor.analysis.taped import REPEATABLE, Taped
from advisor.analysis.variables import assigned_name, changed_in, contains, names_in, only_part, readers
from advisor.engine import Declined, Edit, Fix, Site
from advisor.model.tape import TapedCall
from advisor.patching import Source, Statement, edits
from advisor_rules.values._returned import skip_for_the_caller


def skip(taped: Taped, call: TapedCall, unused: list[TapedCall]) -> Fix:
    """`call` is the dearest of the unused ones."""
    source = taped.evidence.source(call.site)
    statement = source.statement_at(call.site.line)
    if isinstance(returned := only_part(statement), cst.Return):
        value = _returned_part(taped, source, returned, call)
        changes = skip_for_the_caller(taped, call, source, value, value)
        assumes = _harmless(taped, source, value)
        return Fix("Compute the result only for callers that read it", "exact", changes, assumes=assumes)
    chain = _chain(taped, source, statement, unused)
    assumes = [each for part in chain for each in _harmless(taped, source, _assignment(part).value)]
    last, name = _assignment(chain[-1]), assigned_name(only_part(chain[-1])) or ""
    reads = readers(source, chain[-1], name)
    if taped.evidence.program.mentions(".locals", "locals", "eval") or _is_shared(taped, source, chain):
        raise Declined(f"other code may read `{name}`")
    if not reads:
        return Fix(f"Remove `{name}`", "exact", edits.remove_statements(source, chain), assumes=assumes)
    zeroed = next((each.zeroed_at for each in unused if each.zeroed_at), None)
    if zeroed:
        changes = _under_its_weight(source, chain, reads, zeroed)
        return Fix(f"Skip `{name}` while its weight is 0", "exact", changes, precautions=changes, assumes=assumes)
    if len(reads) == 1 and source.enclosing(reads[0], cst.Return) and len(chain) == 1:
        changes = skip_for_the_caller(taped, call, source, last.value, reads[0])
    else:
        changes = _moved_to_its_readers(taped, source, chain, reads)
    return Fix(f"Compute `{name}` only where it is needed", "exact", changes, touches_output=True, assumes=assumes)


def _assignment(statement: Statement) -> cst.Assign:
    assignment = only_part(statement)
    if not (isinstance(assignment, cst.Assign) and assigned_name(assignment)):
        raise Declined("the result is not kept in a variable of its own")
    return assignment


def _returned_part(taped: Taped, source: Source, returned: cst.Return, call: TapedCall) -> cst.BaseExpression:
    for element in getattr(returned.value, "elements", ()):
        if any(each is call for each in taped.within(source, element.value)):
            return cst.ensure_type(element.value, cst.BaseExpression)
    raise Declined("the result is all that its function returns")


def _chain(taped: Taped, source: Source, first: Statement, unused: list[TapedCall]) -> list[Statement]:
    """The assignments of one block that lead to one unused result, and serve nothing else."""
    dropped = set(map(id, unused))

    def is_unused(statement: Statement) -> bool:
        calls = taped.within(source, statement)
        return bool(assigned_name(only_part(statement)) and calls and dropped.issuperset(map(id, calls)))

    def takers(statement: Statement) -> set[Statement]:
        return set(map(source.statement, readers(source, statement, assigned_name(only_part(statement)) or "")))

    _assignment(first)
    siblings, chain = source.siblings(first), [first]
    while len(later := takers(chain[-1])) == 1 and later <= set(siblings[siblings.index(chain[-1]) + 1 :]):
        if not is_unused(taker := later.pop()):
            break
        chain.append(taker)
    for earlier in reversed(siblings[: siblings.index(chain[-1])]):
        if earlier not in chain and is_unused(earlier) and takers(earlier) and takers(earlier) <= set(chain):
            chain.append(earlier)
    return sorted(chain, key=source.span)


def _harmless(taped: Taped, source: Source, value: cst.BaseExpression) -> list[Assumption]:
    made = taped.within(source, value)
    if odd := next((each for each in made if each.name not in REPEATABLE), None):
        raise Declined(f"`{odd.name}` at {odd.site} may draw random numbers or change something")
    if any(each.site.file != source.file or each.site.line not in source.lines(value) for each in made):
        raise Declined("it calls other code of the project's, which may do more than compute the result")
    called = [each for each in source.find(cst.Call, value) if source.code(each.func) != "len"]
    called = [each for each in called if not source.code(each.func).endswith((".size", ".dim"))]
    if source.find(cst.NamedExpr, value) or not all(taped.made_by(source, each) for each in called):
        raise Declined("its line also makes calls that are not torch's")
    layers = [each.func for each in called if not taped.written_as(source, each)]
    return [Unhooked(source.code(each), taped.evidence.program.things(each)) for each in layers]


def _is_shared(taped: Taped, source: Source, chain: list[Statement]) -> bool:
    """Whether another file or function may read one of the variables."""
    names, scope = [assigned_name(only_part(each)) or "" for each in chain], source.scope(chain[0])
    others = (each for each in taped.evidence.program.sources if each is not source)
    declared = [*source.find(cst.Global, scope), *source.find(cst.Nonlocal, scope)]
    return bool(declared) or (scope is source.module and any(each.has_name(*names) for each in others))


def _under_its_weight(
    source: Source, chain: list[Statement], reads: list[cst.BaseExpression], site: Site
) -> list[Edit]:
    """The test is made in every step, so a weight that is raised later brings the term back."""
    product, name = source.parent(reads[0]), source.code(reads[0])
    if reads[1:] or not (isinstance(product, cst.BinaryOperation) and isinstance(product.operator, cst.Multiply)):
        raise Declined(f"`{name}` is also read at {source.site(reads[-1])}")
    weight, siblings = product.left if product.right is reads[0] else product.right, source.siblings(chain[0])
    if source.statement(product) not in siblings or not isinstance(weight, cst.Name | cst.Attribute):
        raise Declined(f"the weight at {site} is not a plain setting")
    between = siblings[siblings.index(chain[0]) : siblings.index(source.statement(product))]
    if names_in(source, weight) & changed_in(source, between) or between[: len(chain)] != chain:
        raise Declined("other code stands between the lines of the term")
    body = "\n".join(f"    {line}" for each in chain for line in _lines(source, each))
    code = f"if {source.code(weight)}:\n{body}\nelse:\n    {name} = 0"
    return edits.replace_statements(source, chain[0], chain[-1], code)


def _moved_to_its_readers(
    taped: Taped, source: Source, chain: list[Statement], reads: list[cst.BaseExpression]
) -> list[Edit]:
    """Into the one branch that reads it, or behind the loop that overwrites it."""
    name, siblings, loops = source.code(reads[0]), source.siblings(chain[0]), source.loops_around(chain[0])
    later = siblings[siblings.index(chain[0]) :]
    branch = next((e for e in later if isinstance(e, cst.If) and all(contains(source, e.body, r) for r in reads)), None)
    is_after = loops and source.parent(chain[0]) is loops[0].body and not loops[0].orelse
    is_after = is_after and all(source.span(each) > source.span(loops[0]) for each in reads)
    is_after = is_after and not any(contains(source, loops[0], each) for each in reads)
    if not (branch or is_after) or any(source.scope(each) is not source.scope(chain[0]) for each in reads):
        raise Declined(f"other code may read `{name}`, as at {source.site(reads[0])}")
    if any(each.is_kept for part in chain for call in taped.within(source, part) for each in call.inputs):
        raise Declined(f"`{name}` is made from a lasting tensor, which may have changed by the time it is read")
    passed = [each for each in (later[: later.index(branch)] if branch else later) if each not in chain]
    inputs = {each for part in chain for each in names_in(source, _assignment(part).value)}
    if changed := (inputs | {name}) & changed_in(source, passed):
        raise Declined(f"`{min(changed)}` changes before `{name}` is read")
    code = "\n".join(line for each in chain for line in _lines(source, each))
    removals = edits.remove_statements(source, chain)
    if branch:
        if not isinstance(branch.body, cst.IndentedBlock):
            raise Declined(f"the branch at {source.site(branch)} is written on one line")
        return [*removals, *edits.insert_before(source, source.statement(branch.body.body[0]), code)]
    is_set_elsewhere = sum(map(source.is_written, source.mentions(name, source.scope(chain[0])))) > 1
    if is_set_elsewhere or any(source.find(kind, loops[0]) for kind in (cst.Break, cst.Continue)):
        raise Declined(f"the loop's last pass may not be the one that sets `{name}`")
    return [*removals, *edits.insert_after(source, loops[0], code)]


def _lines(source: Source, statement: Statement) -> list[str]:
    return [line.removeprefix(source.indent(statement)) for line in source.code(statement).split("\n")]
