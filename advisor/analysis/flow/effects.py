"""Keeps the record of what each place in the code reads, writes and calls."""

from collections import defaultdict

import libcst as cst

from advisor.analysis.flow.heap import Heap
from advisor.analysis.flow.things import ANY, NOTHING, LibraryCall, Place, Thing, Things, Use, Write


class Effects:
    """A place is evaluated until nothing grows, so its last record is the whole one."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.uses: dict[cst.CSTNode, Use] = {}
        self.writes: dict[tuple[cst.CSTNode, str | None], Write] = {}
        self.library_calls: dict[tuple[cst.CSTNode, str], LibraryCall] = {}
        self.callers: defaultdict[cst.CSTNode, dict[Place, None]] = defaultdict(dict)
        """For each function, the places that may run it."""
        self.callbacks: set[cst.CSTNode] = set()
        """Functions that a library was given, and may call at any time."""

    def read(self, at: Place, owners: Things, name: str) -> set[Thing]:
        self.uses[at.node] = Use(at.source, at.node, owners, name)
        return self.heap.attribute(owners, name)

    def set_attribute(self, at: Place, owners: Things, name: str, values: Things) -> None:
        self._note(at, owners, name, values)
        for owner in owners:
            self.heap.put(owner, name, values)

    def set_variable(self, at: Place, scope: Thing, name: str, values: Things) -> None:
        self._note(at, {scope}, name, values)
        if scope.kind == "class":
            self.heap.put(scope, name, values)

    def set_item(self, at: Place, owners: Things, key: str, values: Things) -> None:
        holders = {each.parent for each in owners if each.kind == "attributes" and each.parent}
        if holders:
            self.set_attribute(at, holders, key, values)
        others = {each for each in owners if each.kind != "attributes"}
        self.change(at, others, values)
        for owner in others:
            self.heap.put_item(owner, key, values)

    def change(self, at: Place, owners: Things, values: Things = NOTHING) -> None:
        self._note(at, owners, None, values)

    def _note(self, at: Place, owners: Things, name: str | None, values: Things) -> None:
        key = (at.node, name)
        if earlier := self.writes.get(key):
            owners, values = owners | earlier.owners, values | earlier.values
        self.writes[key] = Write(at.source, at.node, owners, name, values)

    def container(self, node: cst.CSTNode, items: Things, name: str = "") -> Thing:
        made = Thing("container", name, node)
        self.heap.put_item(made, ANY, items)
        return made

    def pairs(self, node: cst.CSTNode, columns: list[Things]) -> Thing:
        """A sequence of tuples, as `zip` gives."""
        row = Thing("container", "row", node)
        for index, column in enumerate(columns):
            self.heap.put_item(row, str(index), column)
        return self.container(node, {row})
