"""What a loop runs over, and whether its body can be run for all iterations at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import libcst as cst

from advisor.analysis import Assumption, CallsTorch, Place, Unhooked
from advisor.analysis.taped import REPEATABLE, Taped
from advisor.analysis.variables import number
from advisor.engine import Declined
from advisor.patching import Source

BRANCHES = (cst.IfExp, cst.BooleanOperation, cst.Lambda, cst.BaseComp, cst.NamedExpr, cst.Yield, cst.Await)
MOST_GATHERED_VALUES = 50_000_000
Clause = cst.For | cst.CompFor


@dataclass
class Iterations:
    taped: Taped
    source: Source
    clauses: list[Clause]
    body: cst.CSTNode
    torch: str
    names: list[str] = field(default_factory=list)
    wholes: list[str] = field(default_factory=list)
    """The code for each variable's values in all iterations. One piece may serve them all."""
    indices: list[str] = field(default_factory=list)
    tensors: list[cst.BaseExpression] = field(default_factory=list)
    """Those whose rows are the iterations."""

    def __post_init__(self) -> None:
        source = self.source
        for clause in self.clauses:
            if any(source.has_name(name, within=clause.iter) for name in self.names):
                raise Declined(f"the length of the loop at {source.site(clause)} depends on the loop around it")
            self._read(clause.target, clause.iter)
        if len(self.clauses) > 1:
            if self.tensors:
                raise Declined(f"the loop at {source.site(self.clauses[0])} is not a nest of loops over `range`")
            self.wholes = [f"{self.torch}.cartesian_prod({', '.join(self.wholes)}).unbind(1)"]
        for index in (each for name in self.indices for each in source.mentions(name, self.body)):
            self._require_an_index(index)

    def _read(self, target: cst.BaseExpression, given: cst.BaseExpression) -> None:
        source = self.source
        called = source.code(given.func) if isinstance(given, cst.Call) else None
        arguments = [each.value for each in given.args] if isinstance(given, cst.Call) else []
        is_plain = not any(each.star or each.keyword for each in getattr(given, "args", ()))
        parts = [each.value for each in getattr(target, "elements", ())]
        if called == "range" and isinstance(target, cst.Name) and is_plain:
            if arguments[1:] and number(source, arguments[0]) != 0:
                raise Declined(f"the loop at {source.site(given)} does not start at 0")
            self._add_index(target, ", ".join(map(source.code, arguments)))
        elif called == "zip" and is_plain and len(parts) == len(arguments):
            for part, argument in zip(parts, arguments, strict=True):
                self._read(part, argument)
        elif called == "enumerate" and is_plain and len(parts) == 2 and isinstance(arguments[-1], cst.Name):
            self._add_index(parts[0], f"len({source.code(arguments[0])})")
            self._read(parts[1], arguments[0])
        elif isinstance(target, cst.Name) and self._is_over_rows():
            self.names.append(target.value)
            self.wholes.append(source.code(given))
            self.tensors.append(given)
        else:
            raise Declined(f"the loop at {source.site(given)} runs over neither a `range` nor the rows of tensors")

    def _add_index(self, target: cst.BaseExpression, bounds: str) -> None:
        self.names.append(self.source.code(target))
        self.indices.append(self.source.code(target))
        self.wholes.append(f"{self.torch}.arange({bounds})")

    def _is_over_rows(self) -> bool:
        """A tensor is unbound when a loop over it begins."""
        line = self.source.lines(self.clauses[0].iter)
        return any(call.name == "unbind" for call in self.taped.under(self.source.file, line))

    def _require_an_index(self, mention: cst.BaseExpression) -> None:
        """It becomes a tensor on the CPU, which could not be computed with on another device."""
        source, node = self.source, mention
        while isinstance(outer := source.parent(node), cst.BinaryOperation | cst.UnaryOperation):
            if self.taped.written_as(source, outer) or isinstance(outer.operator, cst.Divide | cst.Not):
                break
            node = outer
        subscript = source.enclosing(node, cst.Subscript)
        if not (isinstance(source.parent(node), cst.Index) and subscript and self.taped.written_as(source, subscript)):
            raise Declined(f"`{source.code(mention)}` at {source.site(mention)} is more than an index into a tensor")


def about_the_calls(taped: Taped, source: Source, bodies: Sequence[cst.CSTNode]) -> list[Assumption]:
    if any(source.find(kind, body) for kind in BRANCHES for body in bodies):
        raise Declined("the loop's body branches")
    assumes: list[Assumption] = []
    for call in (each for body in bodies for each in source.find(cst.Call, body)):
        direct, name = taped.written_as(source, call), source.code(call.func)
        made = [direct] if direct else taped.made_by(source, call)
        is_a_layer = all(each.through and each.site.line in source.lines(call) for each in made)
        if not made or not (direct or is_a_layer) or any(each.name not in REPEATABLE for each in made):
            raise Declined(f"`{name}` at {source.site(call)} cannot be run for all iterations at once")
        things = taped.evidence.program.things(call.func)
        assumes.append(CallsTorch(Place(source, call)) if direct else Unhooked(name, things))
    under = [call for body in bodies for call in taped.within(source, body)]
    if any(each.dtype == "bool" for call in under if call.name == "__getitem__" for each in call.inputs[1:]):
        raise Declined("a mask gives each iteration another number of values")
    if sum(call.output.size * call.calls / max(1, call.steps) for call in under if call.output) > MOST_GATHERED_VALUES:
        raise Declined("all iterations at once would take too much memory")
    return assumes
