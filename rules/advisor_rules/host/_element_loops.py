"""Rewrites a loop over the elements of tensors as whole-tensor code. Variables keep their Python type."""

import libcst as cst

from advisor.analysis.recorded_calls import RecordedCalls
from advisor.analysis.variables import assigned_name, contains, names_in, only_part, readers
from advisor.engine import Declined, Edit
from advisor.patching import Statement, edits, method_name, receiver
from advisor_rules.host._columns import Column, both, negated
from advisor_rules.host._element_values import ElementValues, indexed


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


class _Rewriter(ElementValues):
    """Translates the statements."""

    def __init__(self, calls: RecordedCalls, root: cst.CSTNode) -> None:
        super().__init__(calls, root)
        self.filled: set[str] = set()

    def accumulators(self) -> set[str]:
        source = self.source
        targets = [each.target for each in source.find(cst.AugAssign, self.root)]
        lists = [receiver(call) for call in source.calls_to(".append", within=self.root)]
        return {source.code(each).partition("[")[0] for each in (*targets, *lists)}

    def loop(self, loop: cst.For, mask: Column | None) -> list[str]:
        if loop.orelse or mask:
            raise self.refuse(loop)
        outer = dict(self.columns)
        self.enter(loop.target, loop.iter)
        lines = self._block(loop.body, None)
        self.counters.pop()
        self.columns = outer
        return lines

    def comprehension(self, node: cst.ListComp | cst.GeneratorExp) -> list[Edit]:
        source, clause = self.source, node.for_in
        self.enter(clause.target, clause.iter)
        while clause.inner_for_in and not clause.ifs:
            clause = clause.inner_for_in
            self.enter(clause.target, clause.iter)
        if clause.inner_for_in:
            raise self.refuse(node)
        mask = None
        for condition in clause.ifs:
            mask = both(mask, self.condition(condition.test))
        call = source.parent(source.parent(node) or node)
        if isinstance(call, cst.Call) and len(call.args) == 1 and source.code(call.func) == "sum":
            return edits.replace(source, call, self._total(self.value(node.elt), mask, tight=True))
        if isinstance(call, cst.Call) and source.code(call.func) == "len" and mask:
            return edits.replace(source, call, self._total(Column("1"), mask))
        values = self.value(node.elt)
        if not (isinstance(node, cst.ListComp) and values.python and values.depth):
            raise self.refuse(node)
        return edits.replace(source, node, values.typed().where(mask).then("tolist()").code)

    def _block(self, block: cst.BaseSuite, mask: Column | None) -> list[str]:
        lines: list[str] = []
        for statement in block.body:
            part = only_part(statement) or statement
            if isinstance(statement, Statement):
                lines += [line.comment.value for line in statement.leading_lines if line.comment]
            if isinstance(part, cst.For):
                lines += self.loop(part, mask)
            elif isinstance(part, cst.If) and _only_continues(part) and self.source.parent(block) in self._loops():
                mask = both(mask, negated(self.condition(part.test)))
            elif isinstance(part, cst.If):
                lines += self._branches(part, mask)
            elif isinstance(part, cst.Assign) and self.source.parent(block) in self._loops():
                self._bind(part)
            elif isinstance(part, cst.AugAssign) and isinstance(part.operator, cst.AddAssign):
                lines += self._add(part.target, self.value(part.value), mask)
            elif isinstance(part, cst.Expr) and isinstance(part.value, cst.Call):
                lines.append(self._append(part.value, mask))
            else:
                raise self.refuse(part)
        return lines

    def _loops(self) -> list[cst.For]:
        return self.source.find(cst.For, self.root)

    def _branches(self, branch: cst.If, mask: Column | None) -> list[str]:
        condition = self.condition(branch.test)
        lines, otherwise = self._block(branch.body, both(mask, condition)), both(mask, negated(condition))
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
        self.columns |= {self.source.code(name): self.value(each) for name, each in pairs}

    def _add(self, target: cst.BaseExpression, value: Column, mask: Column | None) -> list[str]:
        base, indices = indexed(target)
        varying = {*self.columns, *(name for name, _ in self.counters)}
        if not names_in(self.source, target) & varying:
            return [f"{self.source.code(target)} += {self._total(value, mask)}"]
        keys = [self.full(self.value(index), index) for index in indices]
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
        base, indices = indexed(target)
        wanted = ("index",) if len(keys) == 1 else ("row", "column", *(f"index{n}" for n in range(2, len(keys))))
        names = [self.source.unused_name(name) for name in wanted]
        is_chain = isinstance(target, cst.Subscript) and len(target.slice) < len(indices)
        place = f"{self.source.code(base)}[{('][' if is_chain else ', ').join(names)}]"
        amount = self.source.unused_name("amount") if value.depth else value.code
        columns = [*keys, self.full(value, target)] if value.depth else keys
        lists = ", ".join(column.typed().where(mask).then("tolist()").code for column in columns)
        variables = ", ".join([*names, amount][: len(columns)])
        return [f"for {variables} in {f'zip({lists})' if len(columns) > 1 else lists}:", f"    {place} += {amount}"]

    def _append(self, call: cst.Call, mask: Column | None) -> str:
        if method_name(call) != "append" or len(call.args) != 1:
            raise self.refuse(call)
        value, name = self.full(self.value(call.args[0].value), call), self.source.code(receiver(call))
        if not value.python or name in self.filled or not name.replace(".", "").isidentifier():
            raise self.refuse(call)
        self.filled.add(name)
        return f"{name}.extend({value.typed().where(mask).then('tolist()').code})"

    def _total(self, value: Column, mask: Column | None, tight: bool = False) -> str:
        if not value.depth:
            count = mask.then("sum().item()").code if mask else self._iterations()
            product = count if value.code == "1" else f"{value.tight} * {count}"
            return f"({product})" if tight and product != count else product
        self.full(value, self.root)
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


def _only_continues(branch: cst.If) -> bool:
    parts = [only_part(statement) or statement for statement in branch.body.body]
    return not branch.orelse and len(parts) == 1 and isinstance(parts[0], cst.Continue)
