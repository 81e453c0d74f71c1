"""What an expression may stand for, and what the code does with it."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import libcst as cst

from advisor.model.base import Site
from advisor.patching.source import Source

Kind = Literal[
    "function", "method", "partial", "class", "instance", "super", "module", "frame", "attributes",
    "library", "made", "container", "view", "part", "unknown", "none",
]  # fmt: skip
Function = cst.FunctionDef | cst.Lambda
ANY = "*"
"""An attribute or key that is only known at run time."""
DEEPEST_PART = 3


class Thing(NamedTuple):
    """Every object that one place in the code makes. All instances of a class of the project's are one thing.

    `library` is a dotted name in installed code, and `made` is what a call of it returned. A `part` is an attribute or
    item of its `parent` that the project did not put there. `attributes` is its parent's `__dict__`.
    """

    kind: Kind
    name: str = ""
    node: cst.CSTNode | None = None
    parent: "Thing | None" = None

    @property
    def lineage(self) -> "list[Thing]":
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def root(self) -> "Thing":
        return self.parent.root if self.parent else self

    def part(self, name: str) -> "Thing":
        """Beyond some depth a part stands for its own parts too. Only built objects, such as models, need any."""
        if self.parent is None:
            return Thing("part", name, None, self)
        root = self.root
        is_of_a_class = root.kind == "instance" or (
            root.name.rpartition(".")[2][:1].isupper() and root.name != "torch.Tensor"
        )
        is_built = is_of_a_class or root.name.startswith("torchvision.")
        return Thing("part", name, None, self) if is_built and len(self.lineage) <= DEEPEST_PART else self


Things = Set[Thing]
NONE = Thing("none")
NOTHING: Things = frozenset()


@dataclass
class Arguments:
    positional: list[Things] = field(default_factory=list)
    keywords: dict[str, Things] = field(default_factory=dict)
    rest: Things = NOTHING
    """From `*` and `**`, which may fill any parameter."""

    def at(self, position: int, keyword: str = "") -> Things:
        return self.positional[position] if position < len(self.positional) else self.keywords.get(keyword, self.rest)

    @property
    def all(self) -> Things:
        return set(self.rest).union(*self.positional, *self.keywords.values())


@dataclass(frozen=True)
class Place:
    source: Source
    node: cst.CSTNode

    @property
    def site(self) -> Site:
        return self.source.site(self.node)

    @property
    def statement(self) -> cst.CSTNode:
        """One of those that share a line, or the statement in whose header the place is."""
        nodes = (self.node, *self.source.ancestors(self.node))
        return next(each for each in nodes if isinstance(each, cst.BaseSmallStatement | cst.BaseCompoundStatement))


@dataclass(frozen=True)
class Use(Place):
    """An attribute is read, or a method looked up."""

    owners: Things
    name: str


@dataclass(frozen=True)
class Write(Place):
    """An attribute or variable is set. Without a name, the owners' contents change in place."""

    owners: Things
    name: str | None
    values: Things


@dataclass(frozen=True)
class LibraryCall(Place):
    """A call of installed code: a dotted name, or `.method` with the `owners` that it is called on."""

    name: str
    owners: Things
    arguments: Arguments
