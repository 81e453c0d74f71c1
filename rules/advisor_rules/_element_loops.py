"""Rewrites a loop over the elements of tensors as whole-tensor code. Variables keep their Python type."""

import ast
from dataclasses import dataclass, replace

import libcst as cst

from advisor.engine import Declined
from advisor.model.base import Edit
from advisor.patching import edits
from advisor.patching.source import Source, Statement, method_name, receiver
from advisor_rules._recorded_calls import RecordedCalls, called_name, operands
from advisor_rules._variables import (
    assigned_name,
    changed_in,
    contains,
    definition,
    names_in,
    number,
    only_part,
    readers,
)

COMPARISONS = (cst.Equal, cst.NotEqual, cst.LessThan, cst.LessThanEqual, cst.GreaterThan, cst.GreaterThanEqual)
ARITHMETIC = (cst.Add, cst.Subtract, cst.Multiply, cst.Divide, cst.Power)
KINDS = {"bool": "bool", "int32": "int", "int64": "int", "float32": "float", "float64": "float"}
"""Narrower types would overflow or round where Python's numbers do not."""
CASTS = {"int": "long()", "float": "float()", "bool": "bool()"}
PURE = ("len", "size", "numel", "view", "reshape", "flatten", "squeeze", "argmax", "max", "cpu", "detach", "long", "eq")
ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)


@dataclass(frozen=True)
class Column:
    """The values that an expression takes over all iterations, as the code of one tensor."""

    code: str
    depth: int = 0
    """How many nested loops it varies with. 0 is a value that stays the same."""
    kind: str | None = None
    """`bool`, `int` or `float`, where known."""
    python: str | None = None
    """The Python type that the loop had it as. None for a tensor."""

    @property
    def tight(self) -> str:
        is_atom = isinstance(ast.parse(f"({self.code})", mode="eval").body, ATOMS)
        return self.code if is_atom else f"({self.code})"

    def then(self, method: str) -> "Column":
        return replace(self, code=f"{self.tight}.{method}")

    def typed(self) -> "Column":
        """As a tensor of the type that Python saw."""
        needs_cast = self.python and self.kind != self.python
        return replace(self.then(CASTS[self.python or ""]), kind=self.python) if needs_cast else self

    def where(self, mask: "Column | None") -> "Column":
        if mask:
            return replace(self, code=f"{self.tight}[{mask.code}]")
        return self.then("flatten()") if self.depth > 1 else self


def vectorise(calls: RecordedCalls, node: cst.CSTNode) -> list[Edit]:
    source = calls.source
    if any(op.name == "__bool__" and op.inputs[0].shape for op in calls.within(node)):
        raise Declined(f"the loop at {source.site(node)} tests tensors that have a dimension, which would broadcast")
    if isinstance(node, cst.For):
        rewriter = _Rewriter(calls, node)
        for name in rewriter.changed - rewriter.accumulators():
            if any(not contains(source, node, each) for each in readers(source, node, name)):
                raise Declined(f"`{name}` is still read after the loop at {source.site(node)}")
        return edits.replace_statements(source, node, node, "\n".join(rewriter.loop(node, None)))
    if isinstance(node, cst.Call):
        return edits.replace(source, node, f"{edits.operand(source, node.args[0].value)}.sum()")
    assert isinstance(node, cst.ListComp | cst.GeneratorExp)
    return _Rewriter(calls, node).comprehension(node)


class _Rewriter:
    def __init__(self, calls: RecordedCalls, root: cst.CSTNode) -> None:
        self.calls, self.root = calls, root
        self.source: Source = calls.source
        self.changed = changed_in(self.source, [root])
        self.changed |= {self.source.code(receiver(call)) for call in self.source.calls_to(".append", within=root)}
        self.columns: dict[str, Column] = {}
        self.counters: list[tuple[str | None, cst.BaseExpression | None]] = []
        """For each open loop, its index variable and the argument of its `range`."""
        self.filled: set[str] = set()
        self.sample: Column | None = None

    def accumulators(self) -> set[str]:
        source = self.source
        targets = [each.target for each in source.find(cst.AugAssign, self.root)]
        lists = [receiver(call) for call in source.calls_to(".append", within=self.root)]
        return {source.code(each).partition("[")[0] for each in (*targets, *lists)}

    def refuse(self, node: cst.CSTNode) -> Declined:
        shown = self.source.code(node).partition("\n")[0]
        return Declined(f"`{shown}` at {self.source.site(node)} has no whole-tensor form that is sure to be the same")

    def loop(self, loop: cst.For, mask: Column | None) -> list[str]:
        if loop.orelse or mask:
            raise self.refuse(loop)
        outer = dict(self.columns)
        self._open(loop.target, loop.iter)
        lines = self._block(loop.body, None)
        self.counters.pop()
        self.columns = outer
        return lines

    def comprehension(self, node: cst.ListComp | cst.GeneratorExp) -> list[Edit]:
        source, clause = self.source, node.for_in
        self._open(clause.target, clause.iter)
        while clause.inner_for_in and not clause.ifs:
            clause = clause.inner_for_in
            self._open(clause.target, clause.iter)
        if clause.inner_for_in:
            raise self.refuse(node)
        mask = None
        for condition in clause.ifs:
            mask = _both(mask, self._condition(condition.test))
        call = source.parent(source.parent(node) or node)
        if isinstance(call, cst.Call) and len(call.args) == 1 and source.code(call.func) == "sum":
            return edits.replace(source, call, self._total(self._value(node.elt), mask, tight=True))
        if isinstance(call, cst.Call) and source.code(call.func) == "len" and mask:
            return edits.replace(source, call, self._total(Column("1"), mask))
        values = self._value(node.elt)
        if not (isinstance(node, cst.ListComp) and values.python and values.depth):
            raise self.refuse(node)
        return edits.replace(source, node, values.typed().where(mask).then("tolist()").code)

    def _open(self, target: cst.BaseExpression, iterable: cst.BaseExpression) -> None:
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
            self._open(target.elements[1].value, given[0])
            self.counters[-1] = (index, None)
            return
        pairs = [(target, iterable)]
        if name == "zip" and isinstance(target, cst.Tuple) and len(target.elements) == len(given):
            pairs = [(element.value, each) for element, each in zip(target.elements, given, strict=True)]
        if not self._iterates_tensors(iterable, [each for _, each in pairs]):
            raise Declined(f"not all of `{source.code(iterable)}` at {source.site(iterable)} was seen to be a tensor")
        opened = {}
        for element, sequence in pairs:
            whole = self._value(sequence)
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

    def _block(self, block: cst.BaseSuite, mask: Column | None) -> list[str]:
        lines: list[str] = []
        for statement in block.body:
            part = only_part(statement) or statement
            if isinstance(statement, Statement):
                lines += [line.comment.value for line in statement.leading_lines if line.comment]
            if isinstance(part, cst.For):
                lines += self.loop(part, mask)
            elif isinstance(part, cst.If) and _only_continues(part) and self.source.parent(block) in self._loops():
                mask = _both(mask, _negated(self._condition(part.test)))
            elif isinstance(part, cst.If):
                lines += self._branches(part, mask)
            elif isinstance(part, cst.Assign) and self.source.parent(block) in self._loops():
                self._bind(part)
            elif isinstance(part, cst.AugAssign) and isinstance(part.operator, cst.AddAssign):
                lines += self._add(part.target, self._value(part.value), mask)
            elif isinstance(part, cst.Expr) and isinstance(part.value, cst.Call):
                lines.append(self._append(part.value, mask))
            else:
                raise self.refuse(part)
        return lines

    def _loops(self) -> list[cst.For]:
        return self.source.find(cst.For, self.root)

    def _branches(self, branch: cst.If, mask: Column | None) -> list[str]:
        condition = self._condition(branch.test)
        lines, otherwise = self._block(branch.body, _both(mask, condition)), _both(mask, _negated(condition))
        if isinstance(branch.orelse, cst.If):
            return lines + self._branches(branch.orelse, otherwise)
        return lines + (self._block(branch.orelse.body, otherwise) if branch.orelse else [])

    def _bind(self, assignment: cst.Assign) -> None:
        target, value = assignment.targets[0].target, assignment.value
        pairs: list[tuple[cst.BaseExpression, cst.BaseExpression]] = (
            [(target, value)] if assigned_name(assignment) else []
        )
        if isinstance(target, cst.Tuple) and isinstance(value, cst.Tuple) and len(assignment.targets) == 1:
            pairs = [(a.value, b.value) for a, b in zip(target.elements, value.elements, strict=False)]
        names = {self.source.code(name) for name, _ in pairs if isinstance(name, cst.Name)}
        taken = {*self.accumulators(), *(name for name, _ in self.counters)}
        if len(self.counters) > 1:  # an outer loop's variable would keep the inner loop's last value
            taken |= set(self.columns)
        if not pairs or len(names) < len(pairs) or names & taken:
            raise self.refuse(assignment)
        self.columns |= {self.source.code(name): self._value(each) for name, each in pairs}

    def _add(self, target: cst.BaseExpression, value: Column, mask: Column | None) -> list[str]:
        base, indices = _indexed(target)
        varying = {*self.columns, *(name for name, _ in self.counters)}
        if not names_in(self.source, target) & varying:
            return [f"{self.source.code(target)} += {self._total(value, mask)}"]
        keys = [self._full(self._value(index), index) for index in indices]
        if names_in(self.source, base) & varying or not all((key.python or key.kind) in ("int", None) for key in keys):
            raise self.refuse(target)
        table = self.source.code(base)
        if stored := self.calls.of(target, "__setitem__"):
            rank = len(stored.inputs[0].shape) + len(keys) - len(cst.ensure_type(target, cst.Subscript).slice)
            if rank != len(keys) or any(each.shape for each in stored.inputs[1:]):
                raise self.refuse(target)
            # Indices on the host suit a table on any device.
            places = ", ".join(key.typed().where(mask).then("cpu()").code for key in keys) + "," * (len(keys) == 1)
            amounts = (
                value.where(mask).then(f"to({table})").code if value.depth else f"{table}.new_tensor({value.code})"
            )
            return [f"{table}.index_put_(({places}), {amounts}, accumulate=True)"]
        as_index = all(key.python for key in keys) or self.calls.of(target, "__index__")
        if not as_index or (value.depth and not value.python):
            raise self.refuse(target)  # a tensor is a dictionary key by identity, and stays a tensor in a list
        return self._add_on_host(target, keys, value, mask)

    def _add_on_host(
        self, target: cst.BaseExpression, keys: list[Column], value: Column, mask: Column | None
    ) -> list[str]:
        """Lists, dictionaries and arrays are still filled one by one, but from Python numbers."""
        base, indices = _indexed(target)
        wanted = ("index",) if len(keys) == 1 else ("row", "column", *(f"index{n}" for n in range(2, len(keys))))
        names = [self.source.unused_name(name) for name in wanted]
        is_chain = isinstance(target, cst.Subscript) and len(target.slice) < len(indices)
        place = f"{self.source.code(base)}[{('][' if is_chain else ', ').join(names)}]"
        amount = self.source.unused_name("amount") if value.depth else value.code
        columns = [*keys, self._full(value, target)] if value.depth else keys
        lists = ", ".join(column.typed().where(mask).then("tolist()").code for column in columns)
        variables = ", ".join([*names, amount][: len(columns)])
        return [f"for {variables} in {f'zip({lists})' if len(columns) > 1 else lists}:", f"    {place} += {amount}"]

    def _append(self, call: cst.Call, mask: Column | None) -> str:
        if method_name(call) != "append" or len(call.args) != 1:
            raise self.refuse(call)
        value, name = self._full(self._value(call.args[0].value), call), self.source.code(receiver(call))
        if not value.python or name in self.filled or not name.replace(".", "").isidentifier():
            raise self.refuse(call)
        self.filled.add(name)
        return f"{name}.extend({value.typed().where(mask).then('tolist()').code})"

    def _total(self, value: Column, mask: Column | None, tight: bool = False) -> str:
        if not value.depth:
            count = mask.then("sum().item()").code if mask else self._iterations()
            product = count if value.code == "1" else f"{value.tight} * {count}"
            return f"({product})" if tight and product != count else product
        self._full(value, self.root)
        exact = value.typed() if value.kind == "float" or value.python == "bool" else value
        total = (exact.where(mask) if mask else exact).then("sum()").code
        if value.python == "float" and value.kind != "float":
            return f"float({total})"
        return f"{total}.item()" if value.python else total

    def _iterations(self) -> str:
        bounds = [bound for _, bound in self.counters]
        if all(bounds):
            return " * ".join(edits.operand(self.source, bound) for bound in bounds if bound)
        if not self.sample or self.sample.depth != len(bounds):
            raise self.refuse(self.root)
        return f"len({self.sample.code})" if len(bounds) == 1 else self.sample.then("numel()").code

    def _full(self, column: Column, node: cst.CSTNode) -> Column:
        if column.depth != len(self.counters):
            raise self.refuse(node)
        return column

    def _condition(self, node: cst.BaseExpression) -> Column:
        value = self._full(self._value(node), node)
        truth = value if value.kind == "bool" else value.typed().then("bool()")
        return Column(truth.code, value.depth, "bool")

    def _value(self, node: cst.BaseExpression) -> Column:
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
            left, right = self._condition(node.left), self._condition(node.right)
            return replace(
                left, code=f"{left.tight} {'&' if isinstance(node.operator, cst.And) else '|'} {right.tight}"
            )
        if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not):
            return replace(_negated(self._condition(node.expression)), python="bool")
        if isinstance(node, cst.IfExp) and (number(source, node.body), number(source, node.orelse)) == (1, 0):
            return replace(self._condition(node.test), python=type(number(source, node.body)).__name__)
        raise self.refuse(node)

    def _is_tested(self, node: cst.CSTNode) -> bool:
        """`a and b` gives one of its operands, so only its truth can be vectorised."""
        parent = self.source.parent(node)
        if isinstance(parent, cst.BooleanOperation):
            return self._is_tested(parent)
        return getattr(parent, "test", None) is node or isinstance(parent, cst.UnaryOperation)

    def _element(self, node: cst.Subscript) -> Column:
        source, (base, indices), fetched = self.source, _indexed(node), self.calls.of(node)
        if not indices:
            raise self.refuse(node)
        whole = self._value(base)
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
        indexed = {
            self.source.code(each.value) for each in self.source.find(cst.Subscript, self.root) if self.calls.of(each)
        }
        forms = ("{0}.size({1})", "{0}.shape[{1}]", "{0}.size()[{1}]", *["len({0})"] * (axis == 0))
        return any(code == form.format(name, axis) for name in indexed for form in forms)

    def _kind(self, dtype: str, node: cst.CSTNode) -> str:
        if dtype not in KINDS:
            raise Declined(f"{self.source.site(node)} works on {dtype}, which may overflow or round as a whole tensor")
        return KINDS[dtype]

    def _call(self, call: cst.Call) -> Column:
        name, given, made = called_name(self.source, call), operands(self.source, call), self.calls.of(call)
        if len(given) != 1 or any(arg.keyword or arg.star for arg in call.args):
            raise self.refuse(call)
        value = self._value(given[0])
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
        first, second = self._value(left), self._value(right)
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
            item, row = self._full(self._value(node.left), node), self._full(self._value(other), node)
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


def _indexed(node: cst.BaseExpression) -> tuple[cst.BaseExpression, list[cst.BaseExpression]]:
    """`a[i][j]` and `a[i, j]` both give `a` and `[i, j]`."""
    if not isinstance(node, cst.Subscript):
        return node, []
    indices = [each.slice.value for each in node.slice if isinstance(each.slice, cst.Index)]
    if len(indices) < len(node.slice):
        return node, []
    base, earlier = _indexed(node.value)
    return base, earlier + indices


def _only_continues(branch: cst.If) -> bool:
    parts = [only_part(statement) or statement for statement in branch.body.body]
    return not branch.orelse and len(parts) == 1 and isinstance(parts[0], cst.Continue)


def _both(mask: Column | None, condition: Column) -> Column:
    return replace(condition, code=f"{mask.tight} & {condition.tight}") if mask else condition


def _negated(condition: Column) -> Column:
    tree = ast.parse(f"({condition.code})", mode="eval").body
    if isinstance(tree, ast.Compare) and isinstance(tree.ops[0], ast.Eq | ast.NotEq):
        tree.ops = [ast.NotEq() if isinstance(tree.ops[0], ast.Eq) else ast.Eq()]
        return replace(condition, code=ast.unparse(tree))
    return replace(condition, code=f"~{condition.tight}")
