"""Translates the expressions in a loop over elements into whole-tensor code."""

from dataclasses import replace

import libcst as cst

from advisor.analysis.recorded_calls import RecordedCalls, called_name, operands
from advisor.analysis.variables import changed_in, definition, names_in, number
from advisor.engine import Declined
from advisor.patching import Source, receiver
from advisor_rules.host._columns import CASTS, Column, negated

COMPARISONS = (cst.Equal, cst.NotEqual, cst.LessThan, cst.LessThanEqual, cst.GreaterThan, cst.GreaterThanEqual)
ARITHMETIC = (cst.Add, cst.Subtract, cst.Multiply, cst.Divide, cst.Power)
KINDS = {"bool": "bool", "int32": "int", "int64": "int", "float32": "float", "float64": "float"}
"""Narrower types would overflow or round where Python's numbers do not."""
PURE = ("len", "size", "numel", "view", "reshape", "flatten", "squeeze", "argmax", "max", "cpu", "detach", "long", "eq")


class ElementValues:
    def __init__(self, calls: RecordedCalls, root: cst.CSTNode) -> None:
        self.calls, self.root = calls, root
        self.source: Source = calls.source
        self.changed = changed_in(self.source, [root])
        self.changed |= {self.source.code(receiver(call)) for call in self.source.calls_to(".append", within=root)}
        self.columns: dict[str, Column] = {}
        self.counters: list[tuple[str | None, cst.BaseExpression | None]] = []
        """For each open loop, its index variable and the argument of its `range`."""
        self.sample: Column | None = None

    def refuse(self, node: cst.CSTNode) -> Declined:
        shown = self.source.code(node).partition("\n")[0]
        return Declined(f"`{shown}` at {self.source.site(node)} has no whole-tensor form that is sure to be the same")

    def enter(self, target: cst.BaseExpression, iterable: cst.BaseExpression) -> None:
        source = self.source
        name = source.code(iterable.func) if isinstance(iterable, cst.Call) else None
        given = [arg.value for arg in iterable.args if not arg.keyword] if isinstance(iterable, cst.Call) else []
        if name == "range" and len(given) == 1 and isinstance(target, cst.Name):
            self.counters.append((target.value, self._steady(given[0])))
            return
        if name == "enumerate" and isinstance(iterable, cst.Call):
            if len(iterable.args) != 1 or not isinstance(target, cst.Tuple):
                raise self.refuse(iterable)
            index = source.code(target.elements[0].value)
            self.enter(target.elements[1].value, given[0])
            self.counters[-1] = (index, None)
            return
        pairs = [(target, iterable)]
        if name == "zip" and isinstance(target, cst.Tuple) and len(target.elements) == len(given):
            pairs = [(element.value, each) for element, each in zip(target.elements, given, strict=True)]
        if not self._iterates_tensors(iterable, [each for _, each in pairs]):
            raise Declined(f"not all of `{source.code(iterable)}` at {source.site(iterable)} was seen to be a tensor")
        opened = {}
        for element, sequence in pairs:
            whole = self.value(sequence)
            if not isinstance(element, cst.Name) or whole.depth != len(self.counters):
                raise self.refuse(iterable)
            self.sample = opened[element.value] = Column(whole.code, whole.depth + 1)
        self.columns |= opened
        self.counters.append((None, None))

    def _iterates_tensors(self, iterable: cst.BaseExpression, sequences: list[cst.BaseExpression]) -> bool:
        """Iterating a tensor unbinds it. One record covers all of a `zip`, so its calls are counted."""
        unbound = next((op for op in self.calls.within(iterable) if op.name == "unbind"), None)
        if not unbound:
            return all(self._is_tensor(each) for each in sequences)
        loop = self.source.enclosing(iterable, cst.For, cst.ListComp, cst.GeneratorExp) or self.root
        busiest = min((op.calls for op in self.calls.within(loop) if op.calls > unbound.calls), default=0)
        return unbound.calls * unbound.inputs[0].shape[0] >= len(sequences) * busiest

    def _is_tensor(self, node: cst.BaseExpression) -> bool:
        assignment = definition(self.source, node) if isinstance(node, cst.Name) else None
        node = assignment.value if assignment else node
        made = (
            self.calls.of(node, "__eq__", "ne", "gt", "lt") if isinstance(node, cst.Comparison) else self.calls.of(node)
        )
        return bool(made and made.output and made.name not in ("unbind", "split", "chunk"))

    def _steady(self, node: cst.BaseExpression) -> cst.BaseExpression:
        """An expression that is the same in every iteration, and has no effect."""
        pure = all(called_name(self.source, call) in PURE for call in self.source.find(cst.Call, node))
        if not pure or names_in(self.source, node) & self.changed:
            raise self.refuse(node)
        return node

    def full(self, column: Column, node: cst.CSTNode) -> Column:
        if column.depth != len(self.counters):
            raise self.refuse(node)
        return column

    def condition(self, node: cst.BaseExpression) -> Column:
        value = self.full(self.value(node), node)
        truth = value if value.kind == "bool" else value.typed().then("bool()")
        return Column(truth.code, value.depth, "bool")

    def value(self, node: cst.BaseExpression) -> Column:
        source = self.source
        if not names_in(source, node) & {*self.columns, *(name for name, _ in self.counters)}:
            return Column(source.code(self._steady(node)))
        if isinstance(node, cst.Name) and node.value in self.columns:
            return self.columns[node.value]
        if isinstance(node, cst.Subscript):
            return self._element(node)
        if isinstance(node, cst.Call):
            return self._call(node)
        if isinstance(node, cst.Comparison) and len(node.comparisons) == 1:
            return self._comparison(node)
        if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, ARITHMETIC):
            return self._arithmetic(node)
        if isinstance(node, cst.BooleanOperation) and self._is_tested(node):
            left, right = self.condition(node.left), self.condition(node.right)
            return replace(
                left, code=f"{left.tight} {'&' if isinstance(node.operator, cst.And) else '|'} {right.tight}"
            )
        if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not):
            return replace(negated(self.condition(node.expression)), python="bool")
        if isinstance(node, cst.IfExp) and (number(source, node.body), number(source, node.orelse)) == (1, 0):
            return replace(self.condition(node.test), python=type(number(source, node.body)).__name__)
        raise self.refuse(node)

    def _is_tested(self, node: cst.CSTNode) -> bool:
        """`a and b` gives one of its operands, so only its truth can be vectorised."""
        parent = self.source.parent(node)
        if isinstance(parent, cst.BooleanOperation):
            return self._is_tested(parent)
        return getattr(parent, "test", None) is node or isinstance(parent, cst.UnaryOperation)

    def _element(self, node: cst.Subscript) -> Column:
        source, (base, indices), fetched = self.source, indexed(node), self.calls.of(node)
        if not indices:
            raise self.refuse(node)
        whole = self.value(base)
        counters = self.counters[whole.depth : whole.depth + len(indices)]
        if not (fetched and fetched.output) or [source.code(each) for each in indices] != [n for n, _ in counters]:
            raise self.refuse(node)
        limits = [
            ":" if self._covers(bound, axis) else f":{source.code(bound or node)}"
            for axis, (_, bound) in enumerate(counters, whole.depth)
        ]
        parts = [":"] * whole.depth + limits + ["0"] * (fetched.output.shape == [1] and self._is_read(node))
        code = whole.code if set(parts) == {":"} else f"{whole.tight}[{', '.join(parts)}]"
        return Column(code, whole.depth + len(indices), self._kind(fetched.output.dtype, node))

    def _is_read(self, node: cst.CSTNode) -> bool:
        call = self.source.parent(self.source.parent(node) or node)
        return called_name(self.source, call) in ("item", "int", "float")

    def _covers(self, bound: cst.BaseExpression | None, axis: int) -> bool:
        """Whether a `range` runs over the whole of a tensor that the loop indexes."""
        if bound is None:
            return True
        assignment = definition(self.source, bound) if isinstance(bound, cst.Name) else None
        code = self.source.code(assignment.value if assignment else bound)
        tensors = {
            self.source.code(each.value) for each in self.source.find(cst.Subscript, self.root) if self.calls.of(each)
        }
        forms = ("{0}.size({1})", "{0}.shape[{1}]", "{0}.size()[{1}]", *["len({0})"] * (axis == 0))
        return any(code == form.format(name, axis) for name in tensors for form in forms)

    def _kind(self, dtype: str, node: cst.CSTNode) -> str:
        if dtype not in KINDS:
            raise Declined(f"{self.source.site(node)} works on {dtype}, which may overflow or round as a whole tensor")
        return KINDS[dtype]

    def _call(self, call: cst.Call) -> Column:
        name, given, made = called_name(self.source, call), operands(self.source, call), self.calls.of(call)
        if len(given) != 1 or any(arg.keyword or arg.star for arg in call.args):
            raise self.refuse(call)
        value = self.value(given[0])
        if name in ("item", *CASTS) and (name == "item" or isinstance(call.func, cst.Name)):
            if value.python:
                return replace(value if value.kind == "bool" else value.typed(), python=name)
            if not made or (made.inputs[0].shape and not isinstance(given[0], cst.Subscript)):
                raise self.refuse(call)
            kind = self._kind(made.inputs[0].dtype, call)
            return replace(value, kind=kind, python=kind if name == "item" else name)
        if name == "abs" and (made or value.python) and value.kind != "bool":
            return value.typed().then("abs()")
        if made and name in ("cpu", "detach"):
            return value
        if made and name in ("float", "long", "int", "round", "sigmoid") and made.output:
            return replace(value.then(f"{name}()"), kind=self._kind(made.output.dtype, call))
        if made and name in ("argmax", "argmin") and len(made.inputs[0].shape) == 1:
            return replace(value.then(f"{name}(-1)"), kind="int")
        raise self.refuse(call)

    def _sides(
        self, node: cst.BaseExpression, left: cst.BaseExpression, right: cst.BaseExpression, *names: str
    ) -> tuple[Column, Column, bool]:
        """Both operands, and whether they were Python numbers. Each must be a single value, or it would broadcast."""
        first, second = self.value(left), self.value(right)
        varying = [side for side in (first, second) if side.depth]
        made, tensors = self.calls.of(node, *names), sum(not side.python for side in varying)
        if tensors and not (made and len(made.inputs) >= tensors and not any(each.shape for each in made.inputs)):
            raise self.refuse(node)
        if len({side.depth for side in varying}) != 1:
            raise self.refuse(node)
        return first.typed(), second.typed(), not made

    def _comparison(self, node: cst.Comparison) -> Column:
        operator, other = node.comparisons[0].operator, node.comparisons[0].comparator
        if isinstance(operator, cst.In) and (made := self.calls.of(node, "__contains__")):
            item, row = self.full(self.value(node.left), node), self.full(self.value(other), node)
            if [len(each.shape) for each in made.inputs] in ([1], [1, 0]):
                return Column(f"({row.tight} == {item.tight}.unsqueeze(-1)).any(-1)", row.depth, "bool", "bool")
        if not isinstance(operator, COMPARISONS):
            raise self.refuse(node)
        left, right, on_host = self._sides(node, node.left, other, "__eq__", "eq", "ne", "lt", "le", "gt", "ge")
        code = f"{left.tight} {self.source.code(operator).strip()} {right.tight}"
        return Column(code, max(left.depth, right.depth), "bool", "bool" if on_host else None)

    def _arithmetic(self, node: cst.BinaryOperation) -> Column:
        left, right, on_host = self._sides(node, node.left, node.right)
        literals = [number(self.source, each) for each in (node.left, node.right)]
        kinds = {
            side.kind or (type(n).__name__ if n is not None else None)
            for side, n in zip((left, right), literals, strict=True)
        }
        kind = (
            "float"
            if "float" in kinds or isinstance(node.operator, cst.Divide)
            else "int"
            if kinds == {"int"}
            else None
        )
        if "bool" in kinds or (on_host and not kind):
            raise self.refuse(node)
        code = f"{left.tight} {self.source.code(node.operator).strip()} {right.tight}"
        return Column(code, max(left.depth, right.depth), kind, kind if on_host else None)


def indexed(node: cst.BaseExpression) -> tuple[cst.BaseExpression, list[cst.BaseExpression]]:
    """`a[i][j]` and `a[i, j]` both give `a` and `[i, j]`."""
    if not isinstance(node, cst.Subscript):
        return node, []
    indices = [each.slice.value for each in node.slice if isinstance(each.slice, cst.Index)]
    if len(indices) < len(node.slice):
        return node, []
    base, earlier = indexed(node.value)
    return base, earlier + indices
