"""Assumptions about a dataset: that what it reads stays the same, and that it draws nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from advisor.analysis.assumptions.assumption import Assumption
from advisor.analysis.flow.classes import class_of
from advisor.analysis.flow.heap import EVERYTHING, is_loader
from advisor.analysis.flow.library import is_random, last_part
from advisor.analysis.flow.periods import Period, during, function_of, is_conditional
from advisor.analysis.flow.program import Program, is_within
from advisor.analysis.flow.things import ANY, Place, Thing, Things, Write

FETCHES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__", "forward")
CODE = ("function", "method", "module", "frame", "library", "none")


@dataclass(frozen=True)
class Fetching:
    """All that a loader's samples may depend on."""

    things: Things
    variables: frozenset[tuple[Thing, str]]
    """Globals and the variables of enclosing functions, by scope and name."""
    attributes: frozenset[str]
    """The names that a run saw the dataset hold, or that its code reads."""
    code: Period


def fetching(program: Program, loader: Things, classes: set[str], attributes: set[str]) -> Fetching:
    """`classes` and `attributes` are what a run saw the dataset to hold."""
    solved = program.solved
    things, variables = program.instances(classes) | {each for each in loader if not is_loader(each)}, set()
    things = things.union(*(solved.heap.get((each, EVERYTHING)) for each in loader))
    names, size = set(attributes), -1
    code = during(program, [])
    while size < len(things):
        size, things = len(things), things | program.inside(each for each in things if each.kind != "class")
        code = during(program, [], _entries(program, things))
        for at in _reads(program, code):
            if isinstance(at.node, cst.Attribute):
                names.add(at.node.attr.value)
                variables |= {
                    (each, at.node.attr.value) for each in program.things(at.node.value) if each.kind == "module"
                }
            elif isinstance(at.node, cst.Name):
                scope = solved.scopes[at.source].owner(at.node, at.node.value)
                if scope in code.functions or isinstance(scope, cst.BaseComp):
                    continue
                variables.add((solved.namespace(scope), at.node.value))
            things |= {each for each in program.things(at.node) if each.kind not in CODE or each.name == "os.environ"}
    lineages = (solved.heap.classes.lineage[each.node] for each in things if each.kind == "instance")
    things |= {class_of(each) for lineage in lineages for each in lineage}
    state = {each for each in things if each.kind not in CODE or each.name == "os.environ"}
    return Fetching(state, frozenset(variables), frozenset(names), code)


@dataclass(frozen=True)
class DatasetUnchanged(Assumption):
    dataset: Fetching
    period: Period
    when: str

    def breaches(self, program: Program) -> Iterator[str]:
        for write in program.writes:
            if self._concerns(program, write) and write in self.period and not self._is_harmless(program, write):
                yield f"{write.site} may change the dataset {self.when}"

    def _concerns(self, program: Program, write: Write) -> bool:
        dataset = self.dataset
        if any(write.name in (name, ANY) and scope in write.owners for scope, name in dataset.variables):
            return True
        if write.name is None:
            is_named = write.source.has_name(*dataset.attributes, within=write.node)
            foreign = (each for each in write.owners if each.kind == "part" and program.is_foreign({each}))
            return is_within(write.owners, dataset.things) or any(
                each.name in dataset.attributes or (is_named and _goes_through_a_dataset(write)) for each in foreign
            )
        is_read = write.name in (*dataset.attributes, *FETCHES, ANY, "__class__")
        is_installed = any(each.kind == "made" and each.name != "argparse.Namespace" for each in write.owners)
        if is_within(write.owners, dataset.things):
            return is_read or is_installed
        return write.name in dataset.attributes and program.is_foreign(write.owners)

    def _is_harmless(self, program: Program, write: Write) -> bool:
        """It sets up another object, or is part of a fetch that was seen to change nothing."""
        function = function_of(write)
        if function is None or self.period.continues_into(write):
            return False
        if function in self.dataset.code.functions and program.ran(write):
            return True
        return _is_on_a_new_object(program, write, function)


@dataclass(frozen=True)
class DrawsAsSeen(Assumption):
    """No random draw hangs on a condition, which another option or a later epoch could turn on."""

    dataset: Fetching
    seen: frozenset[str]
    """The classes that runs saw datasets to hold."""

    def breaches(self, program: Program) -> Iterator[str]:
        for call in program.library_calls:
            if is_random(call.name) and call in self.dataset.code and (is_conditional(call) or not program.ran(call)):
                yield f"{call.site} may draw random numbers for a sample"
        solved = program.solved
        for thing in sorted(self.dataset.things, key=lambda each: each.name):
            is_data = thing.name.startswith(("torchvision.transforms.", "torchvision.datasets.", "albumentations."))
            name = last_part(thing.name)
            if thing.kind == "made" and is_data and name[:1].isupper() and name not in self.seen and thing.node:
                site = solved.source_of[thing.node].site(thing.node)
                yield f"{site} may build another dataset or transform, which may be random"


def _goes_through_a_dataset(write: Write) -> bool:
    return write.source.has_name("dataset", "datamodule", "train_dataset", within=write.node)


def _entries(program: Program, things: Things) -> set[cst.CSTNode]:
    heap = program.solved.heap
    lineages = (heap.classes.lineage[each.node] for each in things if each.kind == "instance")
    methods = (each for lineage in lineages for name in FETCHES for each in heap.members(lineage, name, bound=True))
    return {each.node for each in (*things, *methods) if each.kind in ("function", "method") and each.node}


def _reads(program: Program, code: Period) -> Iterator[Place]:
    for function in code.functions:
        source = program.solved.functions[function]
        for node in (*source.find(cst.Name, function), *source.find(cst.Attribute, function)):
            if node in program.solved.values:
                yield Place(source, node)


def _is_on_a_new_object(program: Program, write: Write, function: cst.CSTNode) -> bool:
    source, solved = write.source, program.solved
    base = write.node.target if isinstance(write.node, cst.AugAssign) else write.node
    is_direct = isinstance(base, cst.Attribute) and isinstance(base.value, cst.Name)
    if isinstance(base, cst.Call) and isinstance(base.func, cst.Name) and base.args:
        base = base.args[0].value
    while isinstance(base, cst.Attribute | cst.Subscript | cst.Call):
        base = base.func if isinstance(base, cst.Call) else base.value
    if not isinstance(base, cst.Name) or solved.scopes[source].owner(base, base.value) is not function:
        return False
    assignments = [source.parent(source.parent(each) or each) for each in solved.scopes[source].reaching(base)]
    is_built_here = all(isinstance(each, cst.Assign) and _is_new(program, each.value) for each in assignments)
    if not is_built_here and not (base.value == "self" and _only_constructs(program, function)):
        return False
    # What a new object holds may be old, unless it made that itself.
    lineages = (solved.heap.classes.lineage[each.node] for each in program.things(base) if each.kind == "instance")
    makers = {function, *(each for lineage in lineages for each in lineage)}
    roots = (each.root for each in write.owners if each.root not in program.things(base) and each.kind != "none")
    return is_direct or all(each.node and not makers.isdisjoint(source.ancestors(each.node)) for each in roots)


def _is_new(program: Program, value: cst.CSTNode) -> bool:
    is_built = isinstance(value, cst.Call) and any(each.kind == "class" for each in program.things(value.func))
    return is_built or all(each.node is value for each in program.things(value))


def _only_constructs(program: Program, function: cst.CSTNode | None, depth: int = 3) -> bool:
    if not isinstance(function, cst.FunctionDef):
        return False
    if function.name.value in ("__init__", "__post_init__"):
        return True
    callers = program.callers(function)
    on_self = all(
        isinstance(at.node, cst.Call) and at.source.qualified(at.node.func) == f"self.{function.name.value}"
        for at in callers
    )
    return bool(callers and depth and on_self) and all(
        _only_constructs(program, function_of(at), depth - 1) for at in callers
    )
