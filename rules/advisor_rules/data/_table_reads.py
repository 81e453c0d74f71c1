"""Reads a method's look-ups in pandas tables as a row and a choice of columns, however they are spelled."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import libcst as cst

from advisor.analysis.variables import assigned_name
from advisor.engine import Declined
from advisor.model.samples import Lookup, SampleCall, Table
from advisor.patching import Source, method_name

BY_POSITION, BY_LABEL = ("iloc", "iat"), ("loc", "at")
PLAIN_TYPES = re.compile(r"(u?int|float)\d+|bool|object|str|string")
"""An array of these gives the very values that the table does."""


@dataclass(frozen=True)
class Row:
    frame: str
    """Such as `self.events`."""
    table: Table
    key: cst.BaseExpression
    by_label: bool
    held_by: cst.Assign | None = None
    """The statement that keeps the row in a variable."""


@dataclass(frozen=True)
class Read:
    node: cst.BaseExpression
    """The expression that an array can stand in for."""
    row: Row
    columns: str | None
    """The code that chooses them, or None for all."""
    by_position: bool = False
    is_cell: bool = True
    dtype: str | None = None
    """The type that pandas gave the values on the way, through a row."""


class Reads:
    def __init__(self, source: Source, method: cst.FunctionDef, calls: list[SampleCall]) -> None:
        self.source, self.method = source, method
        self.seen: dict[cst.CSTNode, list[SampleCall]] = {}
        for call in (each for each in calls if each.stack[0].file == source.file):
            for node in source.expressions_at(call.stack[0]):
                if isinstance(node, cst.Subscript | cst.Attribute):
                    self.seen.setdefault(node, []).append(call)

    def all(self) -> Iterator[Read]:
        for node in self.source.find(cst.Attribute, self.method):
            if isinstance(node.value, cst.Name) and node.value.value == "self":
                yield from self._of_frame(node)

    def _lookup(self, node: cst.CSTNode | None) -> Lookup | None:
        calls = self.seen.get(node, []) if node else []
        if any(each.varies or each.lookup != calls[0].lookup for each in calls):
            raise Declined(f"{calls[0].stack[0]} reads tables with different columns or types")
        return calls[0].lookup if calls else None

    def _next(self, node: cst.CSTNode | None) -> cst.Attribute | cst.Subscript | None:
        """The attribute or subscript that is taken of the node."""
        parent = self.source.parent(node) if node else None
        return parent if isinstance(parent, cst.Attribute | cst.Subscript) and parent.value is node else None

    def _subscript(self, node: cst.CSTNode) -> tuple[cst.Subscript | None, str]:
        """With the indexer that it goes through, if any."""
        after = self._next(node)
        if isinstance(after, cst.Attribute) and after.attr.value in (*BY_POSITION, *BY_LABEL):
            subscript = self._next(after)
            return subscript if isinstance(subscript, cst.Subscript) else None, after.attr.value
        return after if isinstance(after, cst.Subscript) else None, ""

    def _of_frame(self, frame: cst.Attribute) -> Iterator[Read]:
        source, (subscript, indexer) = self.source, self._subscript(frame)
        first = subscript or self._next(frame)
        if not first or not (lookup := self._lookup(first)):
            return
        if not indexer and not lookup.table.is_series:  # a column, and then one of its cells
            column = self._name_in(first)
            subscript, indexer = self._subscript(first)
            cell = self._lookup(subscript)
            if subscript and cell and cell.gives == "cell" and lookup.gives == "series":
                yield Read(subscript, self._row(frame, lookup.table, subscript, indexer, cell), column)
            return
        if not subscript or lookup.gives == "frame" or (lookup.table.is_series and lookup.gives != "cell"):
            return
        row = self._row(frame, lookup.table, subscript, indexer, lookup)
        if lookup.table.is_series:
            yield Read(subscript, row, None)
        elif len(subscript.slice) == 2:
            yield self._read(subscript, row, source.code(subscript.slice[1].slice), indexer in BY_POSITION, lookup)
        elif isinstance(parent := source.parent(subscript), cst.Assign) and (name := assigned_name(parent)):
            yield from self._of_variable(name, replace(row, held_by=parent))
        else:
            yield self._of_row(subscript, row)

    def _row(self, frame: cst.Attribute, table: Table, node: cst.Subscript, indexer: str, lookup: Lookup) -> Row:
        key, site, by_label = node.slice[0].slice, self.source.site(node), indexer not in BY_POSITION
        if self.source.is_written(node):
            raise Declined(f"{site} writes to the table")
        if not isinstance(key, cst.Index) or lookup.keys[0] not in ("int", *["str"] * by_label):
            raise Declined(f"{site} does not pick one row by its number or name")
        if by_label and not table.has_unique_index:
            raise Declined(f"{site} goes by the table's index, in which labels repeat")
        return Row(self.source.code(frame), table, key.value, by_label)

    def _of_variable(self, name: str, row: Row) -> Iterator[Read]:
        assert row.held_by
        for mention in self.source.mentions(name, self.method):
            if mention is not row.held_by.targets[0].target:
                yield self._of_row(mention, row)

    def _of_row(self, node: cst.BaseExpression, row: Row) -> Read:
        subscript, indexer = self._subscript(node)
        use = subscript or self._next(node)
        lookup, dtype = self._lookup(use), row.table.row_type
        if whole := self._as_array(node):
            return Read(whole, row, None, is_cell=False, dtype=dtype)
        # A branch that did not run is still known to read one cell, if it names the column.
        is_named = subscript and isinstance(getattr(subscript.slice[0].slice, "value", None), cst.SimpleString)
        if not use or not (lookup or is_named) or self.source.is_written(use):
            raise Declined(f"{self.source.site(node)} uses the row as a whole, or changes it")
        columns = self._name_in(use)
        is_slice = lookup is not None and lookup.keys == ["slice"]
        if is_slice and not indexer and any(isinstance(each, cst.SimpleString) for each in self._parts(use)):
            indexer = "loc"
        by_position = indexer in BY_POSITION or (is_slice and not indexer)
        if lookup and lookup.keys == ["int"] and not by_position and "0" not in row.table.columns:
            raise Declined(f"{self.source.site(use)} may mean a column's name or its position")
        return replace(self._read(use, row, columns, by_position, lookup), dtype=dtype)

    def _read(self, node: cst.BaseExpression, row: Row, columns: str, by_position: bool, seen: Lookup | None) -> Read:
        if not seen or seen.gives == "cell":
            return Read(node, row, columns, by_position)
        if not (whole := self._as_array(node)):
            raise Declined(f"{self.source.site(node)} uses several cells of a row as a pandas series")
        return Read(whole, row, columns, by_position, is_cell=False, dtype=seen.dtype)

    def _as_array(self, series: cst.BaseExpression) -> cst.BaseExpression | None:
        """`series.values`, or the call `series.to_numpy()`."""
        after = self._next(series)
        if not isinstance(after, cst.Attribute):
            return None
        call = self.source.parent(after)
        if isinstance(call, cst.Call) and call.func is after and method_name(call) == "to_numpy":
            is_plain = len(call.args) < 2 and all(not a.keyword or a.keyword.value == "dtype" for a in call.args)
            return call if is_plain else None
        return after if after.attr.value == "values" else None

    def _name_in(self, use: cst.Attribute | cst.Subscript) -> str:
        if isinstance(use, cst.Attribute):
            return self.source.quoted(use.attr.value)
        if len(use.slice) > 1:
            raise Declined(f"{self.source.site(use)} reads a table whose columns have several levels")
        return self.source.code(use.slice[0].slice)

    def _parts(self, use: cst.Attribute | cst.Subscript) -> list[cst.BaseExpression]:
        return self.source.find(cst.BaseExpression, use.slice[0]) if isinstance(use, cst.Subscript) else []
