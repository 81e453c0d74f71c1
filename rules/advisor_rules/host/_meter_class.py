"""What a meter's `update` does with a value, and the method that turns its tensors back into numbers."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from advisor.engine import Declined, Edit
from advisor.patching import Source, edits

READ_BACK = "read_back"
ARITHMETIC = cst.Add | cst.Subtract | cst.Multiply | cst.Divide
METHOD = '''
def {name}(self):
    """Turn the tensors that `{update}` has kept into plain numbers. This waits for the GPU."""
    for name in {attributes}:
        value = getattr(self, name, None)
        if hasattr(value, {detach}):
            setattr(self, name, value.item())'''


@dataclass(frozen=True)
class MeterClass:
    source: Source
    update: cst.FunctionDef

    @property
    def node(self) -> cst.CSTNode:
        return self.source.scope(self.update)

    @property
    def parameters(self) -> list[str]:
        return [each.name.value for each in self.update.params.params]

    def attributes_fed_by(self, values: list[cst.CSTNode]) -> list[str]:
        """Those that become tensors when these expressions do. Tensors and numbers agree in arithmetic alone."""
        source, own = self.source, f"{self.parameters[0]}."
        loops = [*source.find(cst.For, self.update), *source.find(cst.While, self.update)]
        if loops or self.update.decorators:
            raise self._refusal(self.update)
        fed, pending = dict[str, None](), list(values)
        for value in pending:
            target, assignment = self._stored(value)
            name = source.code(target)
            is_own = name.startswith(own) and name.removeprefix(own).isidentifier()
            if not (is_own or name.isidentifier()) or self._shares_what_grows(assignment, value):
                raise self._refusal(assignment)
            fed |= {name.removeprefix(own): None} if is_own else {}
            end = source.span(assignment)[1]
            later = (each for each in self.reads_of(name) if is_own or source.span(each)[0] > end)
            pending += [each for each in later if each not in pending]
        return list(fed)

    def spelled(self, attributes: list[str]) -> list[str]:
        return [f"{self.parameters[0]}.{name}" for name in attributes]

    def reads_of(self, name: str) -> Iterator[cst.CSTNode]:
        for mention in self.source.mentions(name, self.update.body):
            if not self.source.is_written(mention):
                yield mention

    def with_read_back(self, attributes: list[str]) -> list[Edit]:
        if self.source.has_name(READ_BACK, within=self.node):
            raise Declined(f"the class at {self.source.site(self.node)} has a `{READ_BACK}` already")
        listed, detach = f"[{', '.join(map(self.source.quoted, attributes))}]", self.source.quoted("detach")
        code = METHOD.format(name=READ_BACK, update=self.update.name.value, attributes=listed, detach=detach)
        return edits.insert_after(self.source, self.update, code)

    def _stored(self, value: cst.CSTNode) -> tuple[cst.CSTNode, cst.CSTNode]:
        """The target that the value reaches through arithmetic, and the assignment."""
        parent = self.source.parent(value)
        if isinstance(parent, cst.BinaryOperation) and isinstance(parent.operator, ARITHMETIC):
            return self._stored(parent)
        if isinstance(parent, cst.IfExp) and parent.test is not value:
            return self._stored(parent)
        if isinstance(parent, cst.Assign) and len(parent.targets) == 1:
            return parent.targets[0].target, parent
        if isinstance(parent, cst.AugAssign) and isinstance(parent.operator, cst.AddAssign | cst.MultiplyAssign):
            return parent.target, parent
        raise self._refusal(value)

    def _shares_what_grows(self, assignment: cst.CSTNode, value: cst.CSTNode) -> bool:
        """`+=` changes a tensor under all of its names, and a number under one."""
        if not isinstance(assignment, cst.Assign) or isinstance(assignment.value, cst.BinaryOperation):
            return False
        if isinstance(assignment.value, cst.IfExp) and self.source.parent(value) is not assignment.value:
            return False
        grown = {self.source.code(each.target) for each in self.source.find(cst.AugAssign, self.update)}
        return bool(grown & {self.source.code(assignment.targets[0].target), self.source.code(value)})

    def refuse_growth_of(self, parameter: str) -> None:
        for each in self.source.find(cst.AugAssign, self.update):
            if self.source.code(each.target) == parameter:
                raise self._refusal(each)

    def _refusal(self, node: cst.CSTNode) -> Declined:
        return Declined(f"`{self.update.name.value}` needs the value as a plain number at {self.source.site(node)}")
