"""Takes a slice out of its block, and works out which of its values the rest of the block needs."""

import re
from dataclasses import dataclass, field
from itertools import groupby

import libcst as cst

from advisor.analysis.variables import contains, only_part, readers
from advisor.engine import Declined, Edit
from advisor.patching import edits, literal_key
from advisor_rules.data._feature_slice import FeatureSlice, flattened, size_asked


@dataclass
class Extraction:
    cut: FeatureSlice
    containers: set[str]
    """Variables that hold several tensors, such as a whole batch."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The code of each, by the variable that receives it."""
    changes: list[Edit] = field(default_factory=list)
    """To the statements that stay."""

    def __post_init__(self) -> None:
        cut, source = self.cut, self.cut.source
        if cut.inline:
            self._extract(cut.inline, "features")
        moved = (name for each in cut.moved[::-1] for name in source.find(cst.Name, each))
        sizes: list[cst.BaseExpression] = []
        for name in dict.fromkeys([*(each.value for each in moved if source.is_written(each)), *cut.given]):
            reads = self._reads(name)
            asked = [size_asked(source, each) for each in reads]
            if name in self.containers:
                for each in reads:
                    self._extract_entry(each)
            elif all(asked):
                sizes += filter(None, asked)
            else:
                self.outputs[name] = name
        if not self.outputs:
            raise Declined("nothing reads the features")
        for each in sizes:
            self.changes += edits.replace(source, each, f"len({next(iter(self.outputs))})")

    def code(self, last: str | None) -> str:
        """The moved statements and then `last`, one level in, each under the `with` that it had."""
        cut, source = self.cut, self.cut.source
        steps = [
            (cut.contexts(each), re.sub(f"(?m)^{source.indent(each)}", "", source.code(each))) for each in cut.moved
        ]
        steps += [(cut.contexts(cut.inline) if cut.inline else [], last)] if last else []
        lines = []
        for contexts, group in groupby(steps, key=lambda each: each[0]):
            items = ", ".join(source.code(item.item) for each in contexts for item in each.items)
            lines += [f"    with {items}:"] * bool(items)
            lines += ["    " * (1 + bool(items)) + line for _, code in group for line in code.split("\n")]
        return "\n".join(lines)

    def removals(self) -> list[Edit]:
        """A `with` goes too, where nothing is left in it."""
        cut, source = self.cut, self.cut.source
        gone: list[cst.SimpleStatementLine | cst.BaseCompoundStatement] = [*cut.moved]
        for block in source.find(cst.With, cut.block)[::-1]:
            if all(each in gone for each in block.body.body):
                gone = [*(each for each in gone if each not in block.body.body), block]
        return [edit for each in gone for edit in edits.replace_statements(source, each, each, "")]

    def _reads(self, name: str) -> list[cst.BaseExpression]:
        """Those that stay, and see the value that the slice gives the variable."""
        cut, source = self.cut, self.cut.source
        outside = readers(source, cut.block, name) if isinstance(cut.block, cst.For) else []
        if any(not contains(source, cut.block, each) for each in outside):
            raise Declined(f"`{name}` is used outside the loop")
        gone = [*cut.moved, *filter(None, [cut.inline])]
        found: list[cst.BaseExpression] = []
        for statement in flattened(source, cut.block.body):
            staying = [m for m in source.mentions(name, statement) if not any(contains(source, e, m) for e in gone)]
            is_set = isinstance(only_part(statement), cst.Assign) and any(map(source.is_written, staying))
            found += [each for each in staying if not (is_set and source.is_written(each))]
            if is_set:
                break
        return found

    def _extract_entry(self, mention: cst.BaseExpression) -> None:
        cut, source = self.cut, self.cut.source
        entry, widest = source.parent(mention), cut.widest(mention)
        others = {each.value for each in source.find(cst.Name, widest)} & cut.derived - {source.code(mention)}
        if widest is mention or others or cut.is_in_a_branch(mention) or source.is_written(widest):
            raise Declined(f"{source.site(mention)} uses `{source.code(mention)}` in a way that a cache cannot serve")
        key = literal_key(getattr(entry.slice[0].slice, "value", None)) if isinstance(entry, cst.Subscript) else None
        self._extract(widest, key if key and key.isidentifier() else "labels" if self.outputs else "features")

    def _extract(self, node: cst.BaseExpression, wanted: str) -> None:
        source = self.cut.source
        name = next((name for name, code in self.outputs.items() if code == source.code(node)), None)
        if name is None:
            name = wanted
            while name in self.outputs or source.mentions(name, source.scope(node)):
                name += "_"
            self.outputs[name] = source.code(node)
        self.changes += edits.replace(source, node, name)
