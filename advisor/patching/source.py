"""One Python file of the user's, parsed, with the look-ups that fixes need."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeVar

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

from advisor.model.base import Site

Node = TypeVar("Node", bound=cst.CSTNode)
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
Scope = cst.FunctionDef | cst.ClassDef | cst.Module

NEWLINE = re.compile(r"\r\n|\r|\n")


class Declined(Exception):
    """No safe patch can be written. The message tells the user why."""


class Source:
    def __init__(self, file: str, text: str) -> None:
        self.file, self.text = file, text
        self.module = cst.parse_module(text)
        wrapper = MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._positions = wrapper.resolve(PositionProvider)
        self._parents = wrapper.resolve(ParentNodeProvider)
        self._line_starts = [0, *(match.end() for match in NEWLINE.finditer(text)), len(text)]
        self._by_kind: dict[type, tuple[list[Any], list[tuple[int, int]]]] = {}

    def span(self, node: cst.CSTNode) -> tuple[int, int]:
        """Offsets into the text, without the node's own parentheses."""
        start, end = self._positions[node].start, self._positions[node].end
        return self.line_start(start.line) + start.column, self.line_start(end.line) + end.column

    def line_start(self, line: int) -> int:
        return self._line_starts[min(line, len(self._line_starts)) - 1]

    def lines(self, node: cst.CSTNode) -> range:
        return range(self._positions[node].start.line, self._positions[node].end.line + 1)

    def line_text(self, line: int) -> str:
        return self.text[self.line_start(line) : self.line_start(line + 1)].rstrip("\r\n")

    def site(self, node: cst.CSTNode) -> Site:
        return Site(file=self.file, line=self.lines(node).start)

    def code(self, node: cst.CSTNode) -> str:
        start, end = self.span(node)
        return NEWLINE.sub("\n", self.text[start:end])

    def indent(self, node: cst.CSTNode) -> str:
        text = self.line_text(self.lines(node).start)
        return text[: len(text) - len(text.lstrip())]

    def find(self, kind: type[Node], within: cst.CSTNode | None = None) -> list[Node]:
        """Nodes of a kind in reading order, `within` itself included."""
        if kind not in self._by_kind:
            nodes = sorted((node for node in self._positions if isinstance(node, kind)), key=self.span)
            self._by_kind[kind] = nodes, [self.span(node) for node in nodes]
        nodes, spans = self._by_kind[kind]
        if within is None or within is self.module:
            return list(nodes)
        start, end = self.span(within)
        return [
            nodes[i] for i in range(bisect_left(spans, (start,)), bisect_left(spans, (end + 1,))) if spans[i][1] <= end
        ]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        return self._parents.get(node)

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while parent := self.parent(node):
            yield (node := parent)

    def enclosing(self, node: cst.CSTNode, *kinds: type[Node]) -> Node | None:
        return next((ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, kinds)), None)

    def scope(self, node: cst.CSTNode) -> Scope:
        return next((a for a in self.ancestors(node) if isinstance(a, cst.FunctionDef | cst.ClassDef)), self.module)

    def loops_around(self, node: cst.CSTNode) -> list[cst.For | cst.While]:
        """Innermost first, within the node's function."""
        loops = (ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, cst.For | cst.While))
        return [loop for loop in loops if self.scope(loop) is self.scope(node)]

    def statement(self, node: cst.CSTNode) -> Statement:
        """The statement that holds the node and has lines of its own. An `elif` belongs to its `if`."""
        return next(
            candidate
            for candidate in (node, *self.ancestors(node))
            if isinstance(candidate, Statement) and isinstance(self.parent(candidate), cst.IndentedBlock | cst.Module)
        )

    def siblings(self, statement: Statement) -> list[Statement]:
        block = self.parent(statement)
        assert isinstance(block, cst.IndentedBlock | cst.Module)
        return [each for each in block.body if isinstance(each, Statement)]

    def statement_at(self, line: int) -> Statement:
        """The innermost statement that covers a line."""
        statements: list[Statement] = [*self.find(cst.SimpleStatementLine), *self.find(cst.BaseCompoundStatement)]
        covering = [statement for statement in statements if line in self.lines(statement)]
        if not covering:
            raise Declined(f"no statement is at {self.file}:{line}")
        return self.statement(min(covering, key=lambda statement: len(self.lines(statement))))

    def expressions_at(self, site: Site) -> list[cst.BaseExpression]:
        """The expressions that end where the site's call or operator ends, outermost first."""
        if not site.call_end:
            return []
        line, column = site.call_end
        end = self.line_start(line) + len(self.line_text(line).encode()[:column].decode(errors="ignore"))
        return [node for node in self.find(cst.BaseExpression) if self.span(node)[1] == end]

    def call_at(self, site: Site) -> cst.Call:
        calls = [node for node in self.expressions_at(site) if isinstance(node, cst.Call)]
        if not calls:
            raise Declined(f"the call at {site} is made indirectly")
        return calls[0]

    def calls_to(self, *names: str, within: cst.CSTNode | None = None) -> list[cst.Call]:
        """Calls by full name, such as `torch.cuda.empty_cache`, or to a method of anything, such as `.item`."""
        return [
            call
            for call in self.find(cst.Call, within)
            if self.qualified(call.func) in names or f".{method_name(call)}" in names
        ]

    def mentions(self, code: str, within: cst.CSTNode | None = None) -> list[cst.BaseExpression]:
        """Where a variable or dotted name is read or written."""
        dotted = [node for node in self.find(cst.Attribute, within) if self.code(node) == code]
        plain = [node for node in self.find(cst.Name, within) if node.value == code and not self._is_label(node)]
        return [*dotted, *plain]

    def has_name(self, *names: str, within: cst.CSTNode | None = None) -> bool:
        """Whether the code has such a variable, attribute, keyword or import. Comments and strings do not count."""
        return any(node.value in names for node in self.find(cst.Name, within))

    def _is_label(self, name: cst.Name) -> bool:
        parent = self.parent(name)
        is_attribute = isinstance(parent, cst.Attribute) and parent.attr is name
        return is_attribute or (isinstance(parent, cst.Arg) and parent.keyword is name)

    def assignments(self, code: str, within: cst.CSTNode | None = None) -> list[cst.Assign | cst.AnnAssign]:
        """Statements whose whole target is `code`."""
        plain = [a for a in self.find(cst.Assign, within) if any(self.code(t.target) == code for t in a.targets)]
        typed = [a for a in self.find(cst.AnnAssign, within) if a.value and self.code(a.target) == code]
        found: list[cst.Assign | cst.AnnAssign] = [*plain, *typed]
        return sorted(found, key=self.span)

    def is_written(self, node: cst.CSTNode) -> bool:
        """Whether a name, attribute or subscript is the target of an assignment or loop."""
        parent = self.parent(node)
        if isinstance(parent, cst.Element | cst.StarredElement | cst.Tuple | cst.List):
            return self.is_written(parent)
        return isinstance(parent, cst.AssignTarget | cst.AsName) or getattr(parent, "target", None) is node

    @cached_property
    def imports(self) -> dict[str, str]:
        """Each imported name with what it stands for."""
        names = {}
        for statement in self.find(cst.Import):
            for alias in statement.names:
                top = alias.evaluated_name.partition(".")[0]
                names[alias.evaluated_alias or top] = alias.evaluated_name if alias.asname else top
        for taken in self.find(cst.ImportFrom):
            package = "." * len(taken.relative) + (self.code(taken.module) + "." if taken.module else "")
            for alias in () if isinstance(taken.names, cst.ImportStar) else taken.names:
                names[alias.evaluated_alias or alias.evaluated_name] = package + alias.evaluated_name
        return names

    def qualified(self, node: cst.CSTNode) -> str | None:
        """A dotted name with import aliases resolved: `F.relu` gives `torch.nn.functional.relu`."""
        base = node
        while isinstance(base, cst.Attribute):
            base = base.value
        if not isinstance(base, cst.Name):
            return None
        head, dot, rest = (get_full_name_for_node(node) or "").partition(".")
        return self.imports.get(head, head) + dot + rest

    def unused_name(self, wanted: str) -> str:
        while self.mentions(wanted):
            wanted += "_"
        return wanted

    def quoted(self, text: str) -> str:
        """A string literal in the quotes that the file prefers."""
        quotes = [string.quote for string in self.find(cst.SimpleString)]
        quote = "'" if quotes.count("'") > quotes.count('"') else '"'
        return f"{quote}{text}{quote}"


def method_name(call: cst.CSTNode) -> str | None:
    return call.func.attr.value if isinstance(call, cst.Call) and isinstance(call.func, cst.Attribute) else None


def receiver(call: cst.Call) -> cst.BaseExpression:
    """The `x` of `x.method()`."""
    assert isinstance(call.func, cst.Attribute)
    return call.func.value


def argument(call: cst.Call, keyword: str | None, position: int | None = None) -> cst.Arg | None:
    named = [arg for arg in call.args if arg.keyword and arg.keyword.value == keyword]
    positional = [arg for arg in call.args if not arg.keyword and arg.star != "**"]
    by_position = position is not None and not any(arg.star for arg in positional[: position + 1])
    return next(iter(named or (positional[position:][:1] if by_position else [])), None)


def literal_key(node: cst.CSTNode | None) -> str | None:
    """The text of a string, or the digits of an integer."""
    if isinstance(node, cst.SimpleString | cst.Integer):
        return str(node.evaluated_value)
    return None


def is_constant(node: cst.CSTNode | None, *words: str) -> bool:
    """Whether the node is one of `True`, `False` and `None`."""
    return isinstance(node, cst.Name) and node.value in words
