"""Follows a joined tensor to the places where each of its rows is reduced, which can as well be done batch by batch."""

from dataclasses import dataclass, field

import libcst as cst

from advisor.analysis import variables
from advisor.analysis.recorded_calls import operands
from advisor.engine import Declined
from advisor.patching import Source, Statement, argument, method_name

BATCH = "\0"
"""Stands for one batch in the code of a column."""
CROSS_ENTROPY = "torch.nn.functional.cross_entropy"
ELEMENTWISE = ("cpu", "detach", "float", "double", "numpy", "sigmoid", "exp", "abs", "square")
ALONG_AN_AXIS = ("softmax", "log_softmax")
REDUCING = ("argmax", "argmin", "amax", "amin", "logsumexp", "mean", "sum", "max", "min")
CONDITIONAL = (cst.If, cst.IfExp, cst.BooleanOperation, cst.Try, cst.Match, cst.Assert)
REPEATED = (cst.For, cst.While, cst.BaseComp, cst.Lambda, cst.FunctionDef)


@dataclass
class Reduction:
    node: cst.BaseExpression
    name: str
    columns: list[str]
    """What it makes of one batch. `max` gives two columns, values and indices."""
    is_numpy: bool
    labels: cst.BaseExpression | None = None
    """Of a cross-entropy, whose column is the loss's first argument."""


@dataclass
class Uses:
    source: Source
    reductions: list[Reduction] = field(default_factory=list)
    steps: list[Statement] = field(default_factory=list)
    """The assignments between the join and the reductions."""

    def follow(self, node: cst.BaseExpression, code: str, is_numpy: bool) -> None:
        source, parent = self.source, self.source.parent(node)
        if (name := variables.assigned_name(parent)) and variables.only_part(source.statement(node)) is parent:
            self.steps.append(source.statement(node))
            for reader in variables.readers(source, self.steps[-1], name):
                self._refuse_unless_read_once(reader, self.steps[-1])
                if not any(variables.contains(source, each.node, reader) for each in self.reductions):
                    self.follow(reader, code, is_numpy)
            return None
        if isinstance(parent, cst.Subscript) and parent.value is node and _takes_a_column(source, parent):
            column = f"{self._around(parent, node, code)}.{'copy' if is_numpy else 'clone'}()"  # a view keeps it all
            return self.reductions.append(Reduction(parent, "column", [column], is_numpy))
        call = source.parent(parent) if isinstance(parent, cst.Attribute | cst.Arg) else None
        if not isinstance(call, cst.Call) or operands(source, call)[:1] != [node]:
            return _refuse(source, node)
        name, rest = _name_of(source, call, is_numpy), operands(source, call)[1:]
        if _is_cross_entropy(source, call) and len(call.args) == 2 and rest:
            return self.reductions.append(Reduction(call, "losses", [code], False, rest[0]))
        wrapped = self._around(call, node, code)
        is_along_rows = _has_only_a_later_axis(source, call)
        if (name in ELEMENTWISE and len(call.args) == _is_a_function(source, call)) or (
            name in ALONG_AN_AXIS and is_along_rows
        ):
            return self.follow(call, wrapped, is_numpy or name == "numpy")
        if _merges_leading_axes(source, call, node) and _is_cross_entropy(source, source.enclosing(call, cst.Call)):
            return self.follow(call, wrapped, is_numpy)
        if name in REDUCING and is_along_rows:
            return self.reductions.append(self._reduction(call, name, wrapped, is_numpy))
        return _refuse(source, node)

    def _reduction(self, call: cst.Call, name: str, code: str, is_numpy: bool) -> Reduction:
        if is_numpy or name not in ("max", "min"):
            return Reduction(call, name, [code], is_numpy)
        parent = self.source.parent(call)
        if isinstance(parent, cst.Attribute | cst.Subscript):
            return Reduction(parent, name, [self._around(parent, call, code)], False)
        if not (isinstance(parent, cst.Assign) and all(isinstance(each.target, cst.Tuple) for each in parent.targets)):
            _refuse(self.source, call)
        return Reduction(call, name, [f"{code}.values", f"{code}.indices"], False)

    def _around(self, outer: cst.CSTNode, inner: cst.BaseExpression, code: str) -> str:
        if inner.lpar:
            _refuse(self.source, inner)
        is_named = isinstance(inner, cst.Name)
        places = self.source.mentions(self.source.code(inner), outer) if is_named else [inner]
        (start, end), pieces = self.source.span(outer), []
        for begins, ends in map(self.source.span, places):
            pieces.append(self.source.text[start:begins])
            start = ends
        return code.join([*pieces, self.source.text[start:end]])

    def _refuse_unless_read_once(self, reader: cst.BaseExpression, step: Statement) -> None:
        """Each reduction is going to run for every batch, so it has to be one that always ran."""
        source = self.source
        around = [each for each in source.ancestors(reader) if not variables.contains(source, each, step)]
        is_later = source.span(reader)[0] >= source.span(step)[1]
        in_reach = variables.contains(source, source.parent(step) or step, reader)
        if not (is_later and in_reach) or any(isinstance(each, (*CONDITIONAL, *REPEATED)) for each in around):
            raise Declined(f"{source.site(reader)} reads the joined outputs only at times, or more than once")


def _refuse(source: Source, node: cst.CSTNode) -> None:
    raise Declined(f"{source.site(node)} needs the joined outputs whole, or in a way that the advisor does not know")


def _is_a_function(source: Source, call: cst.Call) -> bool:
    return (source.qualified(call.func) or "").startswith(("torch.", "numpy."))


def _name_of(source: Source, call: cst.Call, is_numpy: bool) -> str | None:
    """One library's function on the other's array may return either kind."""
    if _is_a_function(source, call):
        package, _, name = (source.qualified(call.func) or "").rpartition(".")
        return name if (package == "numpy") == is_numpy else None
    return method_name(call)


def _is_cross_entropy(source: Source, call: cst.CSTNode | None) -> bool:
    return isinstance(call, cst.Call) and source.qualified(call.func) == CROSS_ENTROPY


def _has_only_a_later_axis(source: Source, call: cst.Call) -> bool:
    first = int(_is_a_function(source, call))
    given = argument(call, "dim", first) or argument(call, "axis")
    axis = variables.number(source, given.value) if given else None
    return len(call.args) == first + 1 and axis is not None and (axis == -1 or axis > 0)


def _takes_a_column(source: Source, subscript: cst.Subscript) -> bool:
    parts = [each.slice for each in subscript.slice]
    if len(parts) != 2 or source.code(parts[0]).strip() != ":" or source.is_written(subscript):
        return False
    return isinstance(parts[1], cst.Index) and variables.number(source, parts[1].value) is not None


def _merges_leading_axes(source: Source, call: cst.Call, node: cst.BaseExpression) -> bool:
    given, name = [source.code(arg.value) for arg in call.args], source.code(node)
    if method_name(call) in ("view", "reshape") and len(given) == 2 and given[0] == "-1":
        is_fixed = given[1].isdigit() or (given[1].isidentifier() and len(source.assignments(given[1])) == 1)
        return is_fixed or given[1] in (f"{name}.size(-1)", f"{name}.shape[-1]")
    return method_name(call) == "flatten" and given == ["0", "1"]
