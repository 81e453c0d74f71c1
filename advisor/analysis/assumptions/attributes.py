"""Assumptions that a value, a function or a layer stays what it is."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from advisor.analysis.assumptions.assumption import Assumption
from advisor.analysis.flow.library import is_layer
from advisor.analysis.flow.periods import Period
from advisor.analysis.flow.program import Program, is_within
from advisor.analysis.flow.things import ANY, LibraryCall, Place, Thing, Things, Write

HOOKS = (
    *("register_forward_hook", "register_forward_pre_hook"),
    *("register_backward_hook", "register_full_backward_hook", "register_full_backward_pre_hook"),
)
GLOBAL_HOOKS = tuple(f".{name.replace('register_', 'register_module_')}" for name in HOOKS)


@dataclass(frozen=True)
class SetOnce(Assumption):
    """One line gives this variable or attribute its value, and nothing changes that in place."""

    mention: Place
    may_be_cropped: bool = False
    """As by `mask = mask[:n, :n]`, which leaves every remaining value where it was."""

    def breaches(self, program: Program) -> Iterator[str]:
        source, node = self.mention.source, self.mention.node
        settings = [each for each in _settings(program, self.mention) if not (self.may_be_cropped and _crops(each))]
        held = {each for each in program.things(node) if not is_layer(each.name)}
        # The likeliest definition comes first, so that the others are named.
        settings.sort(key=lambda each: (each.name == ANY, each.source is not source, not _is_set_up(each)))
        for write in settings[1:]:
            yield f"`{source.code(node)}` may be changed at {write.site}"
        definition = settings[0].statement if settings else None
        for write in program.writes:
            is_the_definition = write.statement is definition
            if write.name in (None, "data") and not is_the_definition and is_within(write.owners, held):
                yield f"`{source.code(node)}` may be changed in place at {write.site}"


@dataclass(frozen=True)
class CallsTorch(Assumption):
    """The call always reaches the same function of a library's."""

    call: Place

    def breaches(self, program: Program) -> Iterator[str]:
        source, function = self.call.source, cst.ensure_type(self.call.node, cst.Call).func
        callees = program.things(function)
        names = {each.name for each in callees if each.kind == "library"}
        if isinstance(function, cst.Name) and not len(callees) == len(names) == 1:
            yield f"`{source.code(function)}` at {self.call.site} may be another function"
        for write in program.writes if names else ():
            if any(each.kind == "library" and f"{each.name}.{write.name}" in names for each in write.owners):
                yield f"`{source.code(function)}` may be replaced at {write.site}"


@dataclass(frozen=True)
class Unhooked(Assumption):
    name: str
    layers: Things
    period: Period | None = None
    """By default, the whole job."""

    def breaches(self, program: Program) -> Iterator[str]:
        zone = program.inside(self.layers)
        uses = (use for use in program.uses(*HOOKS) if _may_be_among(program, use.owners, zone))
        for at in (*uses, *program.mentions(*GLOBAL_HOOKS)):
            if self.period is None or at in self.period:
                yield f"{at.site} may put a hook on `{self.name}`"


@dataclass(frozen=True)
class OnlyCalled(Assumption):
    """Nobody hooks this layer, replaces it, changes what it computes or hands it to a library."""

    mention: Place

    def breaches(self, program: Program) -> Iterator[str]:
        name, layers = self.mention.source.code(self.mention.node), program.things(self.mention.node)
        yield from SetOnce(self.mention).breaches(program)
        yield from Unhooked(name, layers).breaches(program)
        for write in program.writes:
            if write.name in ("forward", "dim", "__class__", ANY) and is_within(write.owners, layers):
                yield f"`{name}` may be changed at {write.site}"
        for call in program.library_calls:
            is_unknown = "." in call.name[1:] and not call.name.startswith("torch.")
            if is_unknown and layers & _handed(program, call):
                yield f"`{name}` is handed to `{call.name}` at {call.site}"


def _handed(program: Program, call: LibraryCall) -> Things:
    given = call.arguments.all
    return given | program.solved.heap.items(each for each in given if each.kind == "container")


def _may_be_among(program: Program, things: Things, zone: Things) -> bool:
    return is_within(things, zone) or program.is_foreign(things)


def _crops(write: Write) -> bool:
    value = write.statement.value if isinstance(write.statement, cst.Assign) else None
    if not isinstance(value, cst.Subscript) or not value.value.deep_equals(write.node):
        return False
    return all(isinstance(each.slice, cst.Slice) and not (each.slice.lower or each.slice.step) for each in value.slice)


def _is_set_up(write: Write) -> bool:
    scope = write.source.scope(write.node)
    is_constructor = isinstance(scope, cst.FunctionDef) and scope.name.value == "__init__"
    return (is_constructor or not isinstance(scope, cst.FunctionDef)) and not write.source.loops_around(write.node)


def _settings(program: Program, mention: Place) -> list[Write]:
    """Every write that may give the mention its value."""
    source, node, solved = mention.source, mention.node, program.solved
    if isinstance(node, cst.Name):
        name, owners = node.value, {solved.namespace(solved.scopes[source].owner(node, node.value))}
    else:
        attribute = cst.ensure_type(node, cst.Attribute)
        name, owners = attribute.attr.value, set(program.things(attribute.value))
    lineages = (solved.heap.classes.lineage[each.node] for each in owners if each.kind in ("instance", "class"))
    owners |= {Thing("class", each.name.value, each) for lineage in lineages for each in lineage}
    return [
        write
        for write in program.writes
        if (write.name in (name, ANY) and write.owners & owners)
        or (write.name == name and isinstance(node, cst.Attribute) and program.is_foreign(write.owners))
    ]
