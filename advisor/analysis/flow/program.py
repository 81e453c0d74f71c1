"""The questions that assumptions and rules ask of the whole project."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import libcst as cst

from advisor.analysis.flow.calls import RETURNED
from advisor.analysis.flow.files import Files
from advisor.analysis.flow.library import last_part
from advisor.analysis.flow.solver import Solver
from advisor.analysis.flow.things import ANY, NOTHING, LibraryCall, Place, Thing, Things, Use, Write
from advisor.patching.project import Project
from advisor.patching.source import Declined, Source, is_constant, literal_key


class Program:
    """Covers lines that no run reached. It knows objects by where they are made, so a doubt counts as a yes."""

    def __init__(self, project: Project, executed: Mapping[str, Sequence[int]]) -> None:
        self.project = project
        self._executed = {file: set(lines) for file, lines in executed.items()}

    @cached_property
    def _files(self) -> Files:
        return Files(self.project)

    @cached_property
    def _outcome(self) -> Solver | Declined:
        """A refusal is kept too, or each rule would pay for it again."""
        try:
            return Solver(self._files)
        except Declined as reason:
            return reason

    @property
    def solved(self) -> Solver:
        if isinstance(self._outcome, Declined):
            raise self._outcome
        return self._outcome

    @property
    def sources(self) -> list[Source]:
        """With the files that only an import which did not run would load."""
        return self._files.sources

    def things(self, node: cst.CSTNode) -> Things:
        return self.solved.values.get(node, NOTHING)

    def named(self, at: Place, dotted: str) -> Things:
        """What a name such as `self.model` or `net.blocks.0` stands for at a statement."""
        first, *steps = dotted.split(".")
        solved = self.solved
        found = solved.variable(at.source, first, solved.scopes[at.source].reaching_at(at.node, first), at.node)
        for step in steps:
            found = solved.heap.items(found, step) if step.isdigit() else solved.member(at.source, found, step)
        return found

    def holding(self, things: Things) -> list[Place]:
        """The variables, attributes and items that are read, and may be one of these."""
        solved, kinds = self.solved, (cst.Name, cst.Attribute, cst.Subscript)
        nodes = (node for node, held in solved.values.items() if not things.isdisjoint(held)) if things else ()
        return sorted((Place(solved.source_of[node], node) for node in nodes if isinstance(node, kinds)), key=in_order)

    def returned(self, function: Thing) -> Things:
        return self.solved.heap.get((function.node, RETURNED))

    def instances(self, class_names: Iterable[str]) -> set[Thing]:
        classes = self.solved.heap.classes
        return {Thing("instance", name, node) for name in class_names for node in classes.by_name.get(name, ())}

    def inside(self, things: Iterable[Thing]) -> set[Thing]:
        return self.solved.heap.inside(things)

    def is_foreign(self, things: Things) -> bool:
        """Whether they might be anything, since they come from code that is not the project's or torch's."""
        return not things or any(map(self.solved.calls.library.is_foreign, things))

    def overlap(self, first: Things, second: Things) -> bool:
        """Whether one may be the other, hold it or be a part of it."""
        a, b = (self.inside(map(_whole, self.inside(each))) - {Thing("none")} for each in (first, second))
        return is_within(a, b) or is_within(b, a)

    @cached_property
    def writes(self) -> list[Write]:
        return sorted(self.solved.effects.writes.values(), key=in_order)

    def uses(self, *attributes: str) -> list[Use]:
        return sorted((each for each in self.solved.effects.uses.values() if each.name in attributes), key=in_order)

    @cached_property
    def library_calls(self) -> list[LibraryCall]:
        return sorted(self.solved.effects.library_calls.values(), key=in_order)

    def calls(self, *names: str) -> list[LibraryCall]:
        return [call for call in self.library_calls if call.name in names]

    def callers(self, function: cst.CSTNode) -> list[Place]:
        return sorted(self.solved.effects.callers.get(function, ()), key=in_order)

    def mentions(self, *names: str) -> list[Place]:
        """Where the code names any of these, under any alias.

        `torch.jit` also covers what is in it. `.data_ptr` is that attribute or function of anything.
        """
        endings = {name[1:] for name in names if name.startswith(".")}
        packages = tuple(f"{name}." for name in names)
        found: list[Place] = [*self.uses(*endings)]
        found += [
            at for name, at in self._library_names if last_part(name) in endings or f"{name}.".startswith(packages)
        ]
        return sorted(found, key=in_order)

    @cached_property
    def _library_names(self) -> list[tuple[str, Place]]:
        solved = self.solved
        places = [(Place(solved.source_of[node], node), things) for node, things in solved.values.items()]
        places += [(each, each.values) for each in self.writes if isinstance(each.node, cst.ImportAlias)]
        return [(each.name, at) for at, things in places for each in things if each.kind == "library"]

    def given(self, keyword: str) -> list[Place]:
        """The values that a keyword is given: in a call, in a dictionary, or by item."""
        return sorted((Place(s, value) for s in self.sources for value in _given_in(s, keyword)), key=in_order)

    def switched_on(self, keyword: str) -> list[Place]:
        return [each for each in self.given(keyword) if not is_constant(each.node, "False", "None")]

    def strings(self, text: str) -> list[Place]:
        """String literals that are exactly this."""
        return [Place(s, each) for s in self.sources for each in s.find(cst.SimpleString) if literal_key(each) == text]

    def ran(self, at: Place) -> bool:
        """Whether the probe is sure to have run it. A line that ran says nothing of a branch within it."""
        statement = at.source.statement(at.node)
        lines = at.source.lines(statement if isinstance(statement, cst.SimpleStatementLine) else at.node)
        return not self._executed.get(at.source.file, set()).isdisjoint(lines) and not _is_in_a_branch_of_its_line(at)

    def was_loaded(self, source: Source) -> bool:
        return source.file in self.project.files


def in_order(at: Place) -> tuple[str, tuple[int, int]]:
    return at.source.file, at.source.span(at.node)


def is_within(things: Iterable[Thing], zone: Things) -> bool:
    return any(each in zone for thing in things for each in thing.lineage)


def _whole(thing: Thing) -> Thing:
    """An unknown part, such as one of `model.parameters()`, may be any of them."""
    vague = [each.parent for each in thing.lineage if each.name == ANY and each.parent]
    return vague[-1] if vague else thing


def _given_in(source: Source, keyword: str) -> Iterator[cst.CSTNode]:
    yield from (arg.value for arg in source.find(cst.Arg) if arg.keyword and arg.keyword.value == keyword)
    yield from (entry.value for entry in source.find(cst.DictElement) if literal_key(entry.key) == keyword)
    for index in (each for each in source.find(cst.Index) if literal_key(each.value) == keyword):
        subscript, assignment = source.enclosing(index, cst.Subscript), source.enclosing(index, cst.Assign)
        if subscript and assignment and source.is_written(subscript):
            yield assignment.value


def _is_in_a_branch_of_its_line(at: Place) -> bool:
    child = at.node
    for parent in at.source.ancestors(child):
        if isinstance(parent, cst.SimpleStatementSuite | cst.Lambda):
            return isinstance(parent, cst.Lambda) or not isinstance(at.source.parent(parent), cst.With | cst.For)
        if (isinstance(parent, cst.IfExp) and child is not parent.test) or (
            isinstance(parent, cst.BooleanOperation) and child is parent.right
        ):
            return True
        child = parent
    return False
