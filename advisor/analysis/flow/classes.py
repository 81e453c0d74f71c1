"""The project's classes, and what each inherits from."""

from collections import defaultdict

import libcst as cst

from advisor.analysis.flow.library import last_part
from advisor.analysis.flow.things import Thing
from advisor.patching.source import Source

NAMED_TUPLE = "typing.NamedTuple"


class Classes:
    """A base is matched by its name, so classes that share one all count."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = {node: source for source in sources for node in source.find(cst.ClassDef)}
        self.by_name: defaultdict[str, list[cst.ClassDef]] = defaultdict(list)
        for node in self._sources:
            self.by_name[node.name.value].append(node)
        self.lineage: dict[cst.CSTNode | None, list[cst.ClassDef]] = {n: self._lineage(n) for n in self._sources}
        self._declared = {node: _declared(source, node) for node, source in self._sources.items()}

    def _bases(self, node: cst.ClassDef) -> list[str]:
        written = (base.value.value if isinstance(base.value, cst.Subscript) else base.value for base in node.bases)
        return [self._sources[node].qualified(each) or "" for each in written]

    def _own(self, base: str, heir: cst.ClassDef) -> list[cst.ClassDef]:
        found = [] if base.startswith("torch.") else self.by_name.get(last_part(base), [])
        return [each for each in found if each is not heir]

    def _lineage(self, node: cst.ClassDef) -> list[cst.ClassDef]:
        found = [node]
        for each in found:
            found += [own for base in self._bases(each) for own in self._own(base, each) if own not in found]
        return found

    def library_bases(self, node: cst.CSTNode | None) -> list[str]:
        bases = (base for each in self.lineage[node] for base in self._bases(each) if not self._own(base, each))
        return [base for base in bases if base not in ("object", "abc.ABC", NAMED_TUPLE)]

    def fields(self, node: cst.CSTNode | None) -> list[str]:
        """Of a `NamedTuple`, in their order."""
        for each in self.lineage[node]:
            if NAMED_TUPLE in self._bases(each):
                source = self._sources[each]
                return [source.code(a.target) for a in source.find(cst.AnnAssign, each) if source.scope(a) is each]
        return []

    def instances(self, node: cst.CSTNode | None) -> set[Thing]:
        """What `self` may be in a method of the class."""
        return {instance_of(each) for each in self._sources if node in self.lineage[each]}

    def declares(self, node: cst.CSTNode | None, name: str) -> bool:
        return any(name in self._declared[each] for each in self.lineage[node])


def instance_of(node: cst.ClassDef) -> Thing:
    return Thing("instance", node.name.value, node)


def class_of(node: cst.ClassDef) -> Thing:
    return Thing("class", node.name.value, node)


def _declared(source: Source, node: cst.ClassDef) -> set[str]:
    """Methods, and attributes that a method sets."""
    written = (each for each in source.find(cst.Attribute, node) if source.is_written(each))
    own = {each.attr.value for each in written if isinstance(each.value, cst.Name) and each.value.value == "self"}
    return own | {each.name.value for each in source.find(cst.FunctionDef, node) if source.scope(each) is node}
