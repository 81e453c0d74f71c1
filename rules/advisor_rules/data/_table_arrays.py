"""The patch that has a dataset read arrays in place of its pandas table."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import libcst as cst

from advisor.analysis import (
    Assumption,
    DatasetUnchanged,
    Fetching,
    Place,
    Program,
    after,
    during,
    function_of,
    is_conditional,
    is_within,
)
from advisor.analysis.variables import assigned_name, changed_in
from advisor.engine import Declined, Edit, Evidence, Fix, Site
from advisor.model.samples import SampleCall
from advisor.patching import Source, argument, edits, method_name
from advisor_rules.data._table_reads import PLAIN_TYPES, Read, Reads, Row

COPIES = ("torch.tensor", "numpy.array")


def fix(evidence: Evidence, site: Site, calls: list[SampleCall]) -> Fix:
    source = evidence.source(site)
    method = source.scope(source.statement_at(site.line))
    owner = source.scope(method)
    if not (isinstance(method, cst.FunctionDef) and isinstance(owner, cst.ClassDef)):
        raise Declined("the table is not read in a method of the dataset")
    reads = list(Reads(source, method, calls).all())
    if not reads:
        raise Declined("the table is not an attribute of the dataset")
    constructor = _constructor(evidence, source, owner, method, reads)
    arrays = _Arrays(source, method, constructor)
    changes = [edit for read in reads for edit in arrays.read(read)]
    for row in {id(read.row.held_by): read.row for read in reads if read.row.held_by}.values():
        changes += arrays.hold(row)
    _refuse_overlaps(changes)
    changes += edits.insert_after(source, source.statement(constructor.body.body[-1]), arrays.definitions())
    return Fix(
        title="Read arrays in place of the table's rows",
        effect="exact",
        edits=changes,
        precautions=evidence.in_unrun_code(changes),
        assumes=[_TableUnchanged(Place(source, constructor), method, frozenset(arrays.attributes))],
        caveat="The arrays are taken in `__init__`, so a change that you later make to the table would not be seen.",
    )


def _refuse_overlaps(changes: list[Edit]) -> None:
    in_order = sorted(changes, key=lambda each: each.start)
    if any(first.end > second.start for first, second in pairwise(in_order)):
        raise Declined("one look-up in the table is part of another")


def _constructor(
    evidence: Evidence, source: Source, owner: cst.ClassDef, method: cst.FunctionDef, reads: list[Read]
) -> cst.FunctionDef:
    """It has to end with every table in place, whatever its arguments."""
    methods = (each for each in source.find(cst.FunctionDef, owner) if source.scope(each) is owner)
    constructor = next((each for each in methods if each.name.value == "__init__"), None)
    if not constructor or not isinstance(constructor.body, cst.IndentedBlock) or source.find(cst.Return, constructor):
        raise Declined(f"`{owner.name.value}` has no `__init__` that always runs to its end")
    if any(function_of(at) is constructor for at in evidence.program.callers(method)) or any(
        source.code(each.value) == "self" for each in source.find(cst.Subscript, constructor)
    ):
        raise Declined("`__init__` already reads samples")
    for heir, lineage in evidence.program.solved.heap.classes.lineage.items():
        own = (getattr(each, "name", None) for each in cst.ensure_type(heir, cst.ClassDef).body.body)
        if owner in lineage[1:] and any(isinstance(name, cst.Name) and name.value == "__init__" for name in own):
            raise Declined(f"`{lineage[0].name.value}` inherits from the dataset, and may set its table up otherwise")
    for frame in {read.row.frame for read in reads}:
        if not _is_always_set(source, constructor.body, frame):
            raise Declined(f"`__init__` does not always set `{frame}`")
        if all(_may_be_skipped(source, each.row.held_by or each.node) for each in reads if each.row.frame == frame):
            raise Declined(f"`{frame}` is read only under a condition, so it may not always be a table")
    return constructor


def _may_be_skipped(source: Source, node: cst.CSTNode) -> bool:
    method = source.scope(node)
    has_left = any(source.span(each)[1] < source.span(node)[0] for each in source.find(cst.Return, method))
    return (
        has_left or is_conditional(Place(source, node)) or bool(source.enclosing(node, cst.Try, cst.BooleanOperation))
    )


def _is_always_set(source: Source, block: cst.CSTNode | None, name: str) -> bool:
    if isinstance(block, cst.If):
        return _is_always_set(source, block.body, name) and _is_always_set(source, block.orelse, name)
    if isinstance(block, cst.Else | cst.With):
        return _is_always_set(source, block.body, name)
    if isinstance(block, cst.IndentedBlock):
        return any(_is_always_set(source, each, name) for each in block.body)
    return isinstance(block, cst.SimpleStatementLine) and any(map(source.is_written, source.mentions(name, block)))


@dataclass
class _Arrays:
    """Names each array as a read asks for it."""

    source: Source
    method: cst.FunctionDef
    constructor: cst.FunctionDef
    attributes: set[str] = field(default_factory=set)
    """Those of the dataset that the arrays are made from."""
    _by_name: dict[tuple[str, str], tuple[str, list[Read]]] = field(default_factory=dict)
    _others: dict[str, str] = field(default_factory=dict)
    _taken: set[str] = field(default_factory=set)

    def read(self, read: Read) -> list[Edit]:
        self.attributes.add(read.row.frame.removeprefix("self."))
        self._refuse_other_types(read)
        row = read.row
        position = assigned_name(row.held_by) if self._keeps_variable(row) else self._position(row)
        if read.is_cell and read.columns and not read.by_position:
            key = row.frame, self._cast(read)
            if key not in self._by_name:
                self._by_name[key] = self._name(row.frame, "columns"), []
            self._by_name[key][1].append(read)
            code = f"{self._by_name[key][0]}[{read.columns}][{position}]"
        else:
            code = f"{self._array(read)}[{position}]{self._ending(read)}"
        return edits.replace(self.source, read.node, code)

    def hold(self, row: Row) -> list[Edit]:
        """The row's variable becomes its number, or goes where a plain name already has that."""
        assert row.held_by
        if self._keeps_variable(row):
            return edits.replace(self.source, row.held_by.value, self._position(row))
        return edits.remove_statements(self.source, [self.source.statement(row.held_by)])

    def definitions(self) -> str:
        lines = []
        for (frame, cast), (name, reads) in self._by_name.items():
            names = list(dict.fromkeys(each.columns or "" for each in reads))
            chosen = frame
            if all(map(self._is_fixed, names)):
                self.attributes.update(*map(_attributes_in, names))
                chosen = f"[{', '.join(names)}]"
                # A test set may lack the labels.
                chosen += f" if name in {frame}" * any(_may_be_skipped(self.source, each.node) for each in reads)
            entries = f"name: {frame}[name].to_numpy({cast}) for name in {chosen}"
            is_long = len(name + entries) > 100
            lines.append(f"{name} = {{\n    {entries}\n}}" if is_long else f"{name} = {{{entries}}}")
        return "\n".join([*lines, *(f"{name} = {code}" for code, name in self._others.items())])

    def _keeps_variable(self, row: Row) -> bool:
        if not row.held_by:
            return False
        written = (each for each in self.source.find(cst.Name, self.method) if self.source.is_written(each))
        start = self.source.span([row.held_by, *self.source.loops_around(row.held_by)][-1])[0]
        rewritten = {each.value for each in written if self.source.span(each)[0] > start}
        return row.by_label or not isinstance(row.key, cst.Name) or row.key.value in rewritten

    def _position(self, row: Row) -> str:
        key = self.source.code(row.key)
        return f"{row.frame}.index.get_loc({key})" if row.by_label else key

    def _array(self, read: Read) -> str:
        frame, columns = read.row.frame, read.columns
        if columns and not self._is_fixed(columns):
            raise Declined(f"{self.source.site(read.node)} chooses its columns anew for each sample")
        if columns and _may_be_skipped(self.source, read.node):
            raise Declined(f"{self.source.site(read.node)} reads columns that the table may not always have")
        self.attributes |= _attributes_in(columns or "0")
        chosen = f"{frame}.{'iloc' if read.by_position else 'loc'}[:, {columns}]" if columns else frame
        code = f"{chosen}.to_numpy({self._cast(read)})"
        if code not in self._others:
            self._others[code] = self._name(frame, "column" if read.is_cell and columns else "values")
        return self._others[code]

    def _cast(self, read: Read) -> str:
        """A row of numbers has one type for them all, whereas a row of objects leaves each cell its own."""
        if read.dtype == "object" and not read.is_cell and not self._is_converted(read):
            raise Declined(f"{self.source.site(read.node)} makes an array of Python objects")
        table = read.row.table
        if len(set(table.columns.values())) == 1 or not read.dtype:
            return ""
        if "int" in table.row_type:  # a cast could cut off the fractions of other data
            raise Declined(f"{self.source.site(read.node)} mixes integers of several widths in one row")
        return self.source.quoted(read.dtype) if "float" in read.dtype else ""

    def _is_converted(self, read: Read) -> bool:
        call = self.source.parent(self.source.parent(read.node) or read.node)
        if isinstance(read.node, cst.Call) and read.node.args:
            return True
        is_typed = isinstance(call, cst.Call) and argument(call, "dtype") is not None
        return method_name(call or read.node) == "astype" or (is_typed and self._callee(read) == "numpy.array")

    def _callee(self, read: Read) -> str | None:
        call = self.source.parent(self.source.parent(read.node) or read.node)
        return self.source.qualified(call.func) if isinstance(call, cst.Call) else None

    def _ending(self, read: Read) -> str:
        """Each sample gets numbers of its own, so that nothing can write into the shared array."""
        if read.is_cell:
            return ""
        if isinstance(read.node, cst.Call) and read.node.args:
            return f".astype({self.source.code(read.node.args[0].value)})"
        call = self.source.parent(self.source.parent(read.node) or read.node)
        is_copied = isinstance(call, cst.Call) and not argument(call, "copy") and method_name(call) == "astype"
        return "" if is_copied or self._callee(read) in COPIES else ".copy()"

    def _refuse_other_types(self, read: Read) -> None:
        columns = read.row.table.columns
        literal = _literal(read.columns) if not read.by_position else None
        types = [columns.get(repr(literal), "object")] if isinstance(literal, str) else list(columns.values())
        for dtype in (*types, read.dtype or "object"):
            if not PLAIN_TYPES.fullmatch(dtype):
                raise Declined(f"an array would give other values than a column of type `{dtype}` does")

    def _is_fixed(self, columns: str) -> bool:
        """Whether `__init__` can work the choice out too."""
        tree = ast.parse(f"_[{columns}]")
        names = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)} - {"_", "self"}
        constructor, local = self.constructor, set[str]()
        for function in (self.method, constructor):
            local |= changed_in(self.source, [function]) | {each.name.value for each in function.params.params}
        is_set = all(_is_always_set(self.source, constructor.body, f"self.{a}") for a in _attributes_in(columns))
        return is_set and not names & local and not any(isinstance(each, ast.Call) for each in ast.walk(tree))

    def _name(self, frame: str, ending: str) -> str:
        wanted = name = f"{frame}_{ending}"
        count = 1
        while name in self._taken or self.source.has_name(name.removeprefix("self.")):
            name = f"{wanted}_{(count := count + 1)}"
        self._taken.add(name)
        return name


def _literal(code: str | None) -> object:
    try:
        return ast.literal_eval(code or "")
    except (ValueError, SyntaxError):
        return None


def _attributes_in(columns: str) -> set[str]:
    nodes = (each for each in ast.walk(ast.parse(f"_[{columns}]")) if isinstance(each, ast.Attribute))
    return {each.attr for each in nodes if isinstance(each.value, ast.Name) and each.value.id == "self"}


@dataclass(frozen=True)
class _TableUnchanged(Assumption):
    """Once any dataset of the class is built, no line changes its table or its choice of columns."""

    constructor: Place
    method: cst.FunctionDef
    attributes: frozenset[str]

    def breaches(self, program: Program) -> Iterator[str]:
        source = self.constructor.source
        datasets = program.solved.heap.classes.instances(source.scope(self.constructor.node))
        mentions = [each for name in self.attributes for each in source.mentions(f"self.{name}", self.method)]
        tables = {thing for each in mentions for thing in program.things(each) if thing.kind != "none"}
        later = after(program, self._ways_in(program))
        for write in program.writes:
            is_set = write.name in self.attributes and (write.owners & datasets or program.is_foreign(write.owners))
            if is_set and function_of(write) is not self.constructor.node and write in later:
                yield f"{write.site} may replace `{write.name}` once the dataset is built"
        reading = Fetching(tables, frozenset(), self.attributes, during(program, []))
        yield from DatasetUnchanged(reading, later, "once it is built").breaches(program)
        for call in program.library_calls:
            in_place = isinstance(call.node, cst.Call) and argument(call.node, "inplace")
            may_be_ours = is_within(call.owners, tables) or (call.owners and program.is_foreign(call.owners))
            if in_place and may_be_ours and call in later and function_of(call) is not self.constructor.node:
                yield f"{call.site} may change the table once the dataset is built"

    def _ways_in(self, program: Program) -> list[Site]:
        """Every call that may lead to the constructor, directly or through other functions."""
        places = program.callers(self.constructor.node)
        for at in places:
            function = function_of(at)
            places += [each for each in (program.callers(function) if function else []) if each not in places]
        return [_end_of(at) for at in places if program.was_loaded(at.source)]


def _end_of(at: Place) -> Site:
    source, last = at.source, at.source.lines(at.node)[-1]
    column = len(source.text[source.line_start(last) : source.span(at.node)[1]].encode())
    return Site(file=source.file, line=at.site.line, call_end=(last, column))
