"""What each variable, attribute and container may hold."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import libcst as cst

from advisor.analysis.flow import library
from advisor.analysis.flow.classes import Classes, class_of
from advisor.analysis.flow.things import ANY, NOTHING, Thing, Things
from advisor.patching.source import Declined

EVERYTHING, ITEMS, GIVEN = "<everything>", "<items>", "<given>"
"""Slots of a thing: all that it holds, all its items, and the arguments that a library made it from."""
OPAQUE = ("made", "part", "view", "unknown")
LONGEST_NAME = 7
MOST_WORK = 10_000_000
"""Cells read and written. A count and not a time, so that a busy machine gives the same verdict."""


class Heap:
    """Cells only grow. Whoever read one is run again when it does."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        self.reader: cst.CSTNode | None = None
        self.stale: dict[cst.CSTNode, None] = {}
        self.work = 0
        self._cells: dict[Hashable, Things] = {}
        self._readers: defaultdict[Hashable, dict[cst.CSTNode, None]] = defaultdict(dict)

    def get(self, cell: Hashable) -> Things:
        if self.reader:
            self._readers[cell][self.reader] = None
        held = self._cells.get(cell, NOTHING)
        self.work += 1 + len(held) // 8
        return held

    def add(self, cell: Hashable, things: Things) -> None:
        self.work += 1
        if not things <= (held := self._cells.get(cell, NOTHING)):
            self._cells[cell] = held | things
            self.stale |= self._readers[cell]

    def check_work(self) -> None:
        if self.work > MOST_WORK:
            raise Declined("the project is too large to tell what else its code may change")

    def put(self, owner: Thing, slot: str, things: Things) -> None:
        if owner.kind == "none":
            return
        self.add((owner, slot), things)
        self.add((owner, EVERYTHING), things)
        if owner.parent and things:
            self.add((owner.parent, EVERYTHING), {owner})

    def put_item(self, owner: Thing, key: str, things: Things) -> None:
        self.add((owner, f"[{key}]"), things)
        self.put(owner, ITEMS, things)

    def attribute(self, owners: Iterable[Thing], name: str) -> set[Thing]:
        """A wrapper that a library made may give what it wraps, or pass the question on to it."""
        owners = set(owners)
        wrapped = self.wrapped(owners, name)
        return wrapped.union(*(self.own_attribute(each, name) for each in owners | answering(wrapped)))

    def wrapped(self, owners: Things, name: str) -> set[Thing]:
        """What the owners were made from, however deep, if it may stand behind an attribute of this name."""
        found, pending = set[Thing](), [] if name in (*library.PLAIN_ATTRIBUTES, "__class__") else list(owners)
        for owner in pending:
            new = self.get((owner, GIVEN)) - found
            found |= new
            pending += answering(new)
        return found

    def own_attribute(self, owner: Thing, name: str) -> Things:
        if name in library.OWN_ATTRIBUTES:
            return {Thing("attributes", "", None, owner)} if owner.kind != "attributes" else NOTHING
        if owner.kind == "library":
            return {Thing("library", f"{owner.name}.{name}")} if owner.name.count(".") < LONGEST_NAME else NOTHING
        if owner.kind == "made" and name == "__class__":
            return {Thing("library", owner.name)}
        if owner.kind == "super":
            return self.members(self.classes.lineage[owner.node][1:], name, bound=True)
        found = set(self.get((owner, EVERYTHING)) if name == ANY else self.get((owner, name)) | self.get((owner, ANY)))
        if isinstance(owner.node, cst.ClassDef) and owner.kind in ("class", "instance"):
            found |= self.members(self.classes.lineage[owner.node], name, bound=owner.kind == "instance")
            if name == "__class__":
                return {class_of(owner.node)}
            is_inherited = self.classes.library_bases(owner.node) and not self.classes.declares(owner.node, name)
        else:
            is_inherited = owner.kind in OPAQUE and owner.name != "argparse.Namespace"
            if owner.kind == "made" and name not in library.TENSOR_ATTRIBUTES:  # as a `ModuleDict` gives its layers
                found |= self.get((owner, f"[{name}]")) | self.get((owner, f"[{ANY}]"))
        return found | {owner.part(name)} if is_inherited and name not in library.PLAIN_ATTRIBUTES else found

    def members(self, lineage: list[cst.ClassDef], name: str, bound: bool) -> set[Thing]:
        slots = (EVERYTHING,) if name == ANY else (name, ANY)
        found = {member for each in lineage for slot in slots for member in self.get((class_of(each), slot))}
        return {each._replace(kind="method") if _binds(each, bound) else each for each in found}

    def items(self, owners: Iterable[Thing], key: str = ANY) -> set[Thing]:
        found = set[Thing]()
        for owner in owners:
            if owner.kind == "attributes" and owner.parent:
                found |= self.attribute([owner.parent], key)
                continue
            for slot in (ITEMS,) if key == ANY else (f"[{key}]", f"[{ANY}]"):
                found |= self.get((owner, slot))
            for given in self.get((owner, GIVEN)):
                found |= self.get((given, ITEMS)) | {given.part("batch") if is_loader(given) else given}
            if is_loader(owner):
                found.add(owner.part("batch"))
            elif owner.kind == "view":
                found.add(owner)
            elif owner.kind in OPAQUE or (owner.kind == "instance" and self.classes.library_bases(owner.node)):
                found.add(owner.part(key))
        return found

    def inside(self, things: Iterable[Thing]) -> set[Thing]:
        """The things, with all that they hold."""
        found = set(things)
        pending = list(found)
        for thing in pending:
            if thing.kind not in ("module", "library", "frame"):
                new = self.get((thing, EVERYTHING)) - found
                found |= new
                pending += new
        return found


def answering(wrapped: Things) -> set[Thing]:
    return {each for each in wrapped if each.kind in ("instance", "made")}


def is_loader(thing: Thing) -> bool:
    return thing.kind == "made" and library.is_loader(thing.name)


def decorators(function: cst.CSTNode | None) -> set[str]:
    """The last part of each one's name."""
    written = [each.decorator for each in function.decorators] if isinstance(function, cst.FunctionDef) else []
    names = (each.attr if isinstance(each, cst.Attribute) else each for each in written)
    return {each.value for each in names if isinstance(each, cst.Name)}


def _binds(member: Thing, on_instance: bool) -> bool:
    if member.kind != "function":
        return False
    names = decorators(member.node)
    return "classmethod" in names or (on_instance and "staticmethod" not in names)
