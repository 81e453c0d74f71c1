"""Writes the loop that runs a batch in parts."""

import re
from textwrap import indent

import libcst as cst

from advisor.analysis import variables
from advisor.engine import Declined, Edit, Evidence
from advisor.model.weighing import WeighedLoss
from advisor.patching import NEWLINE, Statement, edits, method_name, receiver


class Accumulation:
    def __init__(self, evidence: Evidence, loss: WeighedLoss) -> None:
        self.source, self.loss = evidence.source(loss.site), loss
        self.backward = self.source.call_at(loss.site)
        self.leading, self.trailing = self._on_the_same_line()
        self.block = self._block()
        self.divisor, counting = self._divisor()
        if not (self.divisor or loss.is_a_mean or loss.is_a_sum):
            raise Declined("the loss is no plain mean over the batch, nor a sum")
        self.is_weighted = loss.is_a_mean and not self.divisor
        self.before = [each for each in self.block if self._clears_gradients(each) or each in counting]
        self.inside = [each for each in self.block[:-1] if each not in self.before and self._only_assigns(each)]
        self.after = [each for each in self.block[:-1] if each not in (*self.before, *self.inside)]
        self.made = variables.changed_in(self.source, self.inside)
        self.root = self._root()
        self.split = self._split()
        self._refuse_entangled()

    def _on_the_same_line(self) -> tuple[list[cst.BaseSmallStatement], list[cst.BaseSmallStatement]]:
        """What stands before and after the backward pass, as in `zero_grad(); loss.backward(); step()`."""
        line, own = self.source.statement(self.backward), self.source.parent(self.backward)
        if method_name(self.backward) != "backward":
            raise Declined("a framework runs the backward pass: use its own setting for gradient accumulation")
        if not (isinstance(line, cst.SimpleStatementLine) and isinstance(own, cst.Expr)):
            raise Declined("the backward pass is no statement of its own")
        parts, index = list(line.body), line.body.index(own)
        if not all(isinstance(each, cst.Expr) and method_name(each.value) == "zero_grad" for each in parts[:index]):
            raise Declined("the backward pass shares its line with a statement before it")
        return parts[:index], parts[index + 1 :]

    def _block(self) -> list[Statement]:
        """From the first call of a model to the backward pass."""
        source, last = self.source, self.source.statement(self.backward)
        siblings = source.siblings(last)[: source.siblings(last).index(last) + 1]
        starts = []
        for stack in self.loss.forward_stacks:
            lines = {site.line for site in stack if site.file == source.file}
            starts.append(next((i for i, each in enumerate(siblings) if not lines.isdisjoint(source.lines(each))), -1))
        if min(starts) < 0 or min(starts) == len(siblings) - 1:
            raise Declined("the model's call and the backward pass are not lines of one block")
        return siblings[min(starts) :]

    def _divisor(self) -> tuple[cst.BaseExpression | None, list[Statement]]:
        """What a summed loss is divided by, if the batch alone decides that, and the lines that it needs."""
        source, parts = self.source, {each: variables.only_part(each) for each in self.block[:-1]}
        roots = variables.names_in(source, self.backward) & set(self.loss.ratios)
        setters = [each for each in parts if roots & variables.changed_in(source, [each])]
        value = getattr(parts[setters[0]], "value", None) if len(setters) == 1 else None
        if not (isinstance(value, cst.BinaryOperation) and isinstance(value.operator, cst.Divide)):
            return None, []
        needed, counting = variables.names_in(source, value.right), list[Statement]()
        called = {site.line for stack in self.loss.forward_stacks for site in stack if site.file == source.file}
        for statement, part in reversed(parts.items()):
            if needed & (changed := variables.changed_in(source, [statement])):
                is_plain = isinstance(part, cst.Assign) and {variables.assigned_name(part)} == changed
                if not (is_plain and called.isdisjoint(source.lines(statement))) or statement is setters[0]:
                    return None, []
                if any(map(self._is_read_before_it_is_set, changed)):
                    return None, []
                needed |= variables.names_in(source, cst.ensure_type(part, cst.Assign).value)
                counting.append(statement)
        return value.right, counting

    def _clears_gradients(self, statement: Statement) -> bool:
        part = variables.only_part(statement)
        return isinstance(part, cst.Expr) and method_name(part.value) == "zero_grad"

    def _only_assigns(self, statement: cst.CSTNode) -> bool:
        if isinstance(statement, cst.With):
            return all(map(self._only_assigns, statement.body.body))
        part = variables.only_part(statement)
        if not isinstance(part, cst.Assign | cst.AugAssign):
            return False
        targets = [each.target for each in part.targets] if isinstance(part, cst.Assign) else [part.target]
        if any(self.source.find(kind, each) for each in targets for kind in (cst.Attribute, cst.Subscript)):
            return False
        names = variables.changed_in(self.source, [part])
        is_a_running_sum = any(map(self._is_read_before_it_is_set, names))
        return not is_a_running_sum and self._leads_to_the_loss(statement, names)

    def _is_read_before_it_is_set(self, name: str) -> bool:
        mentions = [node for each in self.block for node in self.source.mentions(name, each)]
        first = self.source.enclosing(mentions[0], cst.BaseSmallStatement)
        own = [node for node in mentions if first and variables.contains(self.source, first, node)]
        return isinstance(first, cst.AugAssign) or not all(map(self.source.is_written, own))

    def _leads_to_the_loss(self, statement: cst.CSTNode, names: set[str]) -> bool:
        needed = variables.names_in(self.source, self.backward)
        parts = [part for each in self.block[:-1] for part in self.source.find(cst.BaseSmallStatement, each)]
        for part in reversed(parts):
            if variables.contains(self.source, statement, part):
                break
            if isinstance(part, cst.Assign | cst.AugAssign) and needed & variables.changed_in(self.source, [part]):
                needed |= variables.names_in(self.source, part.value)
        return bool(needed & names)

    def _root(self) -> str:
        roots = variables.names_in(self.source, self.backward) & self.made
        if len(roots) != 1:
            raise Declined("the loss has no name of its own")
        return roots.pop()

    def _split(self) -> dict[str, str]:
        """The variables with one row for each sample, each with an expression whose length is the batch's."""
        found: dict[str, str] = {}
        for expression, rows in self.loss.variables.items():
            name = expression.partition("[")[0]
            is_read = any(self.source.mentions(name, each) for each in self.inside)
            if rows == self.loss.rows and is_read and name not in self.made and self._is_set_in_each_step(name):
                found.setdefault(name, expression)
        if not found:
            raise Declined("no variable holds the batch as tensors")
        if any(rows != self.loss.rows for e, rows in self.loss.variables.items() if e.partition("[")[0] in found):
            raise Declined("the batch holds tensors of different lengths")
        return found

    def _is_set_in_each_step(self, name: str) -> bool:
        around = next(iter(self.source.loops_around(self.backward)), self.source.scope(self.backward))
        mentions = self.source.mentions(name, around)
        return any(self.source.is_written(each) or isinstance(self.source.parent(each), cst.Param) for each in mentions)

    def _refuse_entangled(self) -> None:
        source = self.source
        strings = (
            s
            for each in self.block
            for kind in (cst.SimpleString, cst.FormattedString)
            for s in source.find(kind, each)
        )
        if any(len(source.lines(each)) > 1 for each in strings):
            raise Declined("the lines hold a string that spans lines")
        for statement in self.after:
            later = [each for each in (*self.inside, self.block[-1]) if source.span(each) > source.span(statement)]
            is_plain = isinstance(statement, cst.SimpleStatementLine) and not any(
                source.find(kind, statement) for kind in (cst.Continue, cst.Break, cst.Return, cst.Del)
            )
            changed = variables.changed_in(source, [statement])
            is_needed = any(source.mentions(name, each) for name in changed for each in later)
            is_stale = any(source.mentions(name, statement) for name in variables.changed_in(source, later))
            reads_a_result = any(source.mentions(name, statement) for name in self.made)
            if not is_plain or is_needed or is_stale or not reads_a_result:
                raise Declined(f"{source.site(statement)} would have to run between the parts of a batch")

    def _read_later(self) -> list[str]:
        def is_read(name: str) -> bool:
            in_block = any(self.source.mentions(name, each) for each in (*self.after, *self.trailing))
            later = variables.readers(self.source, self.block[-1], name)
            return in_block or any(not any(variables.contains(self.source, s, n) for s in self.inside) for n in later)

        return sorted(filter(is_read, self.made))

    def edits(self, size: int) -> list[Edit]:
        source, ignoring = self.source, self.loss.ignoring
        start, rows, share = map(source.unused_name, ("start", "rows", "share"))
        count, later = f"len({next(iter(self.split.values()))})", self._read_later()
        mappings = {name: source.unused_name(f"{name}_part") for name, each in self.split.items() if each != name}
        parts = {name: mappings.get(name, f"{name}[{rows}]") for name in self.split}

        def of_part(expression: str) -> str:
            name = re.split(r"\[", expression)[0]
            if name not in parts:
                raise Declined("the labels are not among the batch's tensors")
            return parts[name] + expression.removeprefix(name)

        if ignoring and ignoring.labels:
            weight = " / ".join(f"({e} != {ignoring.value}).sum()" for e in (of_part(ignoring.labels), ignoring.labels))
        else:
            weight = f"len({of_part(next(iter(self.split.values())))}) / {count}"
        lists = {name: source.unused_name(f"{name}_parts") for name in later}
        joined, imports = self._joined(lists)
        # A part without any label has a mean that is no number, and no gradient.
        mean = f"({share} * {{}}.detach()).masked_fill({share} == 0, 0)" if ignoring else f"{share} * {{}}.detach()"
        means = [name for name in later if self._is_a_mean(name)]
        kept = [f"{lists[name]}.append({(mean if name in means else '{}.detach()').format(name)})" for name in later]
        whole = source.unused_name("divisor")
        body = [
            f"{rows} = slice({start}, {start} + {size})",
            *(f"{part} = {{key: value[{rows}] for key, value in {name}.items()}}" for name, part in mappings.items()),
            *[f"{share} = {weight}"] * (self.is_weighted or bool(means)),
            *(self._text(each, parts, whole) for each in self.inside),
            self._backward_text({self.root: self._weighted(share)} if self.is_weighted else {}),
            *kept,
        ]
        lines = [
            *(self._text(each, {}) for each in self.before),
            *map(source.code, self.leading),
            "# The batch goes through in parts to save memory. Their gradients add up to those of the whole.",
            *([f"{whole} = {source.code(self.divisor)}"] if self.divisor else []),
            *(f"{each} = []" for each in lists.values()),
            f"for {start} in range(0, {count}, {size}):",
            indent("\n".join(body), "    "),
            *joined,
            *(self._text(each, {}) for each in self.after),
            *map(source.code, self.trailing),
        ]
        return [*imports, *edits.replace_statements(source, self.block[0], self.block[-1], "\n".join(lines))]

    def _backward_text(self, replacements: dict[str, str]) -> str:
        if not (self.leading or self.trailing):
            return self._text(self.block[-1], replacements)
        return re.sub(
            r"(?<![\w.])\w+", lambda word: replacements.get(word[0], word[0]), self.source.code(self.backward)
        )

    def _is_a_mean(self, name: str) -> bool:
        return self.is_weighted if name == self.root else name in self.loss.means

    def _joined(self, lists: dict[str, str]) -> tuple[list[str], list[Edit]]:
        lines, imports = [], list[Edit]()
        for name, parts in lists.items():
            if self.loss.variables.get(name) == self.loss.rows:
                cat, imports = edits.reference(self.source, "torch.cat")
                lines.append(f"{name} = {cat}({parts})")
            elif name in (self.root, *self.loss.means, *self.loss.sums):
                lines.append(f"{name} = sum({parts})")
            else:
                raise Declined(f"`{name}` is read after the backward pass, and cannot be put together from parts")
        return lines, imports

    def _weighted(self, share: str) -> str:
        if self.loss.ignoring:
            return f"({share} * {self.root}).masked_fill({share} == 0, 0)"
        (mention, *_) = self.source.mentions(self.root, self.backward)
        is_bare = isinstance(self.source.parent(mention), cst.Arg) and receiver(self.backward) is not mention
        return f"{share} * {self.root}" if is_bare else f"({share} * {self.root})"

    def _text(self, statement: Statement, replacements: dict[str, str], divisor: str = "") -> str:
        """With its comments, without the block's indent, and with some variables replaced."""
        source, lines = self.source, self.source.lines(statement)
        comments = sum(bool(each.comment) for each in statement.leading_lines) and len(statement.leading_lines)
        first = source.line_start(lines.start - (comments if statement is not self.block[0] else 0))
        text, found = source.text[first : source.line_start(lines.stop)], []
        for name, code in replacements.items():
            found += [(*source.span(node), code) for node in source.mentions(name, statement)]
        if divisor and self.divisor and variables.contains(source, statement, self.divisor):
            start, end = source.span(self.divisor)
            found = [*(each for each in found if not start <= each[0] < end), (start, end, divisor)]
        for start, end, code in sorted(found, reverse=True):
            text = text[: start - first] + code + text[end - first :]
        bare = [line.removeprefix(source.indent(statement)) for line in NEWLINE.split(text.rstrip())]
        unit = re.compile(f"^({re.escape(source.module.default_indent)})+")
        width = len(source.module.default_indent)
        return "\n".join(unit.sub(lambda match: "    " * (len(match[0]) // width), line) for line in bare)
