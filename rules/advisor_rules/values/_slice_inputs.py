"""Turns what a constant slice reads from outside into the parameters of a function."""

import re
from dataclasses import dataclass, field

import libcst as cst

from advisor.analysis import Assumption
from advisor.analysis.taped import Taped
from advisor.engine import Declined
from advisor.patching import method_name, receiver
from advisor_rules.values import _caching
from advisor_rules.values._constant_slice import ConstantSlice, bound_in, variables_in

FORM = ("shape", "device", "dtype", "ndim")
FORM_METHODS = ("size", "dim", "numel")
VIEW_ATTRIBUTES = ("T", "mT", "data", "real")
TAKE_NUMBERS = ("range", "math.", "torch.arange", "torch.eye", "torch.linspace")


@dataclass
class SliceInputs:
    """What the slice reads from outside. Of a tensor whose form alone is read, that is the form."""

    taped: Taped
    cut: ConstantSlice
    names: dict[str, str] = field(default_factory=dict)
    """The parameter for each argument's code."""
    places: dict[cst.CSTNode, str] = field(default_factory=dict)
    objects: list[cst.BaseExpression] = field(default_factory=list)
    """Those that may be more than a plain value."""
    assumes: list[Assumption] = field(default_factory=list)

    def find_in(self, part: cst.CSTNode) -> None:
        source, own = self.cut.source, self.cut.own_names
        for name in variables_in(source, part):
            is_covered = any(each in self.places for each in source.ancestors(name))
            if is_covered or self._is_code(name):
                continue
            if name.value not in own:
                self._add(name)
            elif self._comes_from_outside(name):
                raise Declined(f"`{name.value}` has a value from before the constant code")

    def code(self, node: cst.CSTNode, indent: str) -> str:
        source = self.cut.source
        start, end = source.span(node)
        text = source.text[start:end]
        for place in sorted(self.places, key=source.span, reverse=True):
            first, last = source.span(place)
            if start <= first < end:
                text = text[: first - start] + self.places[place] + text[last - start :]
        lines = (line.removeprefix(indent) for line in text.splitlines())
        return "\n".join(re.sub("^\t+", lambda tabs: "    " * len(tabs[0]), line) for line in lines)

    def _comes_from_outside(self, name: cst.Name) -> bool:
        source = self.cut.source
        if not any(name.value in bound_in(source, each) for each in self.cut.statements):  # a comprehension's own
            return False
        first = min((m for part in self.cut.parts for m in source.mentions(name.value, part)), key=source.span)
        statement = source.statement(first)
        is_updated = isinstance(source.parent(first), cst.AugAssign)
        is_read_at_once = isinstance(statement, cst.SimpleStatementLine) and source.mentions(name.value, statement)[1:]
        return not source.is_written(first) or is_updated or bool(is_read_at_once)

    def _is_code(self, name: cst.Name) -> bool:
        source, evidence = self.cut.source, self.taped.evidence
        nodes = {each.node for each in evidence.program.things(name)}
        functions = (each for each in source.find(cst.FunctionDef) if source.scope(each) is source.module)
        if helper := next((each for each in functions if {each} == nodes), None):
            self.assumes += _caching.purity(evidence, source, helper, may_read_globals=False)
            return True
        is_pure = f"{source.imports.get(name.value)}.".startswith(_caching.PURE_PACKAGES)
        return is_pure or name.value in ("True", "False", "None", *_caching.PURE_BUILTINS)

    def _add(self, name: cst.Name) -> None:
        source = self.cut.source
        node, code, is_form = self._widest(name)
        if node is not name and source.enclosing(node, cst.If, cst.IfExp, cst.BooleanOperation) in self._branches():
            raise Declined(f"`{source.code(node)}` is read only under a condition")
        if code not in self.names:
            words = re.findall(r"\w+", code.removeprefix("self.").replace("new_empty(0)", "kind"))
            wanted = "_".join(words)
            variables = {each.value for part in self.cut.parts for each in variables_in(source, part)}
            is_taken = node is not name and wanted in variables
            self.names[code] = wanted + "_" * (is_taken or wanted in self.names.values())
            self.objects += [node] * (not is_form or code.endswith("new_empty(0)"))
        self.places[node] = self.names[code]

    def is_a_number(self, node: cst.BaseExpression) -> bool:
        """By the way in which the slice uses it, given that it is no tensor."""
        source = self.cut.source
        for use in (each for each, name in self.places.items() if name == self.places[node]):
            parent, call = source.parent(use), source.enclosing(use, cst.Call)
            called = call and isinstance(parent, cst.Arg) and (source.qualified(call.func) or source.code(call.func))
            if isinstance(parent, cst.BinaryOperation) or (called and called.startswith(TAKE_NUMBERS)):
                return True
        return False

    def _branches(self) -> list[cst.CSTNode]:
        kinds: tuple[type[cst.CSTNode], ...] = (cst.If, cst.IfExp, cst.BooleanOperation)
        return [each for part in self.cut.parts for kind in kinds for each in self.cut.source.find(kind, part)]

    def _widest(self, name: cst.Name) -> tuple[cst.BaseExpression, str, bool]:
        """The dotted name or the question about its form that starts here, as the argument that it becomes."""
        source = self.cut.source
        node: cst.BaseExpression = name
        while isinstance(outer := source.parent(node), cst.Attribute) and outer.attr.value not in VIEW_ATTRIBUTES:
            call = source.parent(outer)
            if outer.attr.value in FORM:
                return outer, source.code(outer), True
            if isinstance(call, cst.Call) and call.func is outer:
                if outer.attr.value in FORM_METHODS and not any(source.find(cst.Name, each) for each in call.args):
                    return call, source.code(call), True
                if outer.attr.value.startswith("new_"):
                    return node, f"{source.code(node)}.new_empty(0)", True
                if self.taped.written_as(source, call):
                    break
            node = outer
        call = source.enclosing(node, cst.Call)
        if call and [each.value for each in call.args] == [node]:
            if source.code(call.func) == "len":
                return call, source.code(call), True
            made = self.taped.written_as(source, call)
            if made and method_name(call) in ("to", "type_as") and len(made.inputs) == 2 and receiver(call) is not node:
                return node, f"{source.code(node)}.new_empty(0)", True
        return node, source.code(node), node is name and self._is_a_size(name)

    def _is_a_size(self, name: cst.Name) -> bool:
        """Whether every line that sets the variable takes it from a tensor's form."""
        source = self.cut.source
        mentions = source.mentions(name.value, source.scope(name))
        if any(isinstance(source.parent(each), cst.Param) for each in mentions):
            return False
        settings = [source.enclosing(each, cst.Assign) for each in mentions if source.is_written(each)]
        pattern = r"(len\([\w.]+\)|[\w.]+\.(size\(-?\d*\)|shape(\[[-\d:]+\])?|device|dtype))(, |$)"
        return bool(settings) and all(e and re.fullmatch(f"({pattern})+", source.code(e.value)) for e in settings)
