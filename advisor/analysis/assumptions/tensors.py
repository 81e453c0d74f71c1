"""Assumptions about who shares a tensor's memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from advisor.analysis.assumptions.assumption import Assumption
from advisor.analysis.flow.periods import Period, function_of
from advisor.analysis.flow.program import Program, in_order, is_within
from advisor.analysis.flow.things import ANY, Place, Thing, Things, Write


@dataclass(frozen=True)
class NotChangedInPlace(Assumption):
    """Nothing writes into what this expression gives, whether by another name, a view or a function."""

    tensor: Place
    but_for: tuple[cst.CSTNode, ...] = ()
    """The statements that build it."""

    def breaches(self, program: Program) -> Iterator[str]:
        held = _whole_batches(program.things(self.tensor.node))
        for write in _in_place(program):
            if any(each in self.but_for for each in write.source.ancestors(write.node)):
                continue
            if is_within(write.owners, held) or (not held and program.is_foreign(write.owners)):
                yield f"{write.site} may change `{self.tensor.source.code(self.tensor.node)}` in place"


@dataclass(frozen=True)
class CopyWillDo(Assumption):
    """The view that this call makes could be a copy: neither it nor its base is written while the other is in use."""

    call: Place
    training: Period
    """While weights and gradients change."""

    def breaches(self, program: Program) -> Iterator[str]:
        made = program.things(self.call.node)
        view = {each for each in made if each.kind == "view" and each.node is self.call.node}
        base = {each for each in made - view if each.kind not in ("container", "none")}
        if self._is_all_that_is_left(program, view, base):
            return
        for write in program.writes:
            if is_within(write.owners, view) and write.name in (None, "data") and not _is_of_a_container(write):
                yield f"{write.site} writes through a view from {self.call.site}, which would become a copy"
        readers = self._readers(program, view)
        for write in _in_place(program):
            if is_within(write.owners, base) and any(self._lies_between(write, reader) for reader in readers):
                yield f"{write.site} changes what the view from {self.call.site} shows, and a copy would not follow"
        if any(may_be_a_weight(each) for each in base):
            is_early = self._is_kept_from_set_up(program, view)
            late = (each for each in readers if each in self.training or self.training.is_over_at(each))
            for reader in (each for each in late if is_early or self._is_kept_until(each)):
                yield f"{reader.site} reads weights through a view from {self.call.site}, and a copy would not follow"

    def _is_all_that_is_left(self, program: Program, view: Things, base: Things) -> bool:
        """Whether the base was computed just now, and is from here on reached only through the view."""
        source, home = self.call.source, _home(self.call)
        computed = [each.node for each in base if each.kind in ("made", "view") and each.node]
        if not base or len(computed) < len(base) or any(may_be_a_weight(each) for each in base):
            return False
        if any(
            program.solved.source_of.get(node) is not source or _home(Place(source, node)) != home for node in computed
        ):
            return False
        others = (at for at in self._readers(program, base) if view.isdisjoint(program.things(at.node)))
        return all(_home(at) == home and in_order(at) < in_order(self.call) for at in others)

    def _is_kept_from_set_up(self, program: Program, view: Things) -> bool:
        """Whether something that outlives training is given the view before it."""
        lasting = {each.function for each in self.training.starts}
        for write in program.writes:
            is_local = any(each.kind == "frame" and each.node not in lasting for each in write.owners)
            is_early = not is_local and write not in self.training and not self.training.is_over_at(write)
            lists = program.inside(each for each in write.values if each.kind == "container")
            if is_early and not view.isdisjoint(write.values | lists):
                return True
        return False

    def _readers(self, program: Program, view: Things) -> list[Place]:
        return [at for at in program.holding(view) if at.statement is not self.call.statement]

    def _lies_between(self, write: Place, reader: Place) -> bool:
        if write.source is reader.source is self.call.source and function_of(write) is function_of(self.call):
            is_later = in_order(write) > in_order(self.call)
            return is_later and (in_order(reader) > in_order(write) or self._is_kept_until(reader))
        return self._is_kept_until(reader)

    def _is_kept_until(self, reader: Place) -> bool:
        """Whether the view may outlive a step before it is read."""
        if self.call not in self.training:
            return reader in self.training
        return isinstance(reader.node, cst.Attribute) and function_of(reader) is not function_of(self.call)


def _home(at: Place) -> tuple[object, ...]:
    return at.source, function_of(at), *at.source.loops_around(at.node)


def _in_place(program: Program) -> Iterator[Write]:
    return (write for write in program.writes if write.name is None and not _is_of_a_container(write))


def _is_of_a_container(write: Write) -> bool:
    return all(each.kind in ("container", "none") for each in write.owners) and bool(write.owners)


def _whole_batches(things: Things) -> set[Thing]:
    """A tensor of a batch may be named by position in one place, and by a loop in another."""
    return {next((each for each in thing.lineage if each.name == "batch"), thing) for thing in things}


def may_be_a_weight(thing: Thing) -> bool:
    is_of_a_layer = thing.root.kind in ("instance", "unknown") or thing.root.name.rpartition(".")[2][:1].isupper()
    names = {each.name for each in thing.lineage}
    is_plain = thing.root.name == "torch.Tensor" or "batch" in names
    return bool(names & {"weight", "grad", "torch.nn.Parameter"}) or (ANY in names and is_of_a_layer and not is_plain)
