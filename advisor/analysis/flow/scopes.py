"""Which assignments a variable may have its value from."""

from collections import defaultdict

import libcst as cst

from advisor.patching.source import Source

SCOPES = (cst.FunctionDef, cst.Lambda, cst.ClassDef, cst.BaseComp)


class Scopes:
    """A binding is the name that is assigned, a parameter, a definition or an import."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.bindings: defaultdict[tuple[cst.CSTNode, str], list[cst.CSTNode]] = defaultdict(list)
        self._reaching: dict[cst.Name, list[cst.CSTNode]] = {}
        self._outer: dict[tuple[cst.CSTNode, str], cst.CSTNode] = {}
        for statement in source.find(cst.Global):
            self._outer |= {(self.around(statement), each.name.value): source.module for each in statement.names}
        for shared in source.find(cst.Nonlocal):
            scope = self.around(shared)
            self._outer |= {(scope, each.name.value): self.around(scope) for each in shared.names}
        for name in source.find(cst.Name):
            if source.is_written(name) and not source.enclosing(name, cst.ImportAlias):
                self._add(name, name.value)
        named: list[cst.Param | cst.FunctionDef | cst.ClassDef] = [*source.find(cst.Param), *source.find(cst.ClassDef)]
        for node in (*named, *source.find(cst.FunctionDef)):
            self._add(node, node.name.value)
        for alias in source.find(cst.ImportAlias):
            self._add(alias, alias.evaluated_alias or alias.evaluated_name.partition(".")[0])

    def _add(self, node: cst.CSTNode, name: str) -> None:
        self.bindings[self.home(node, name), name].append(node)

    def around(self, node: cst.CSTNode) -> cst.CSTNode:
        return next((each for each in self.source.ancestors(node) if isinstance(each, SCOPES)), self.source.module)

    def home(self, binding: cst.CSTNode, name: str) -> cst.CSTNode:
        """The scope whose variable a binding sets."""
        scope = self.around(binding)
        while (scope, name) in self._outer:
            scope = self._outer[scope, name]
        return scope

    def owner(self, node: cst.CSTNode, name: str) -> cst.CSTNode:
        """The scope whose variable the name means at a node."""
        scope = first = self.around(node)
        while scope is not self.source.module:
            if self._outer.get((scope, name)) is self.source.module:
                break
            if (scope, name) in self.bindings and (scope is first or not isinstance(scope, cst.ClassDef)):
                return scope
            scope = self.around(scope)
        return self.source.module

    def reaching(self, mention: cst.Name) -> list[cst.CSTNode]:
        if mention not in self._reaching:
            self._reaching[mention] = self.reaching_at(mention, mention.value)
        return self._reaching[mention]

    def reaching_at(self, node: cst.CSTNode, name: str) -> list[cst.CSTNode]:
        source, scope = self.source, self.owner(node, name)
        bindings = self.bindings.get((scope, name), [])
        if len(bindings) < 2 or self.around(node) is not scope or isinstance(scope, cst.BaseComp):
            return bindings
        here, ancestors = source.span(node)[0], set(source.ancestors(node))
        own = {each: self._takes_effect(each) for each in bindings if self.around(each) is scope}
        sure = [each for each, at in own.items() if at <= here and self._block(each) in ancestors]
        since = max((own[each] for each in sure), default=-1)
        loops = [source.span(loop) for loop in source.loops_around(node) if source.span(loop)[0] >= since]
        loops = [span for span in loops if not any(span[0] <= source.span(each)[0] for each in sure)]
        until = max((end for _, end in loops), default=here)
        return [each for each in bindings if each not in own or since <= own[each] <= until]

    def _takes_effect(self, binding: cst.CSTNode) -> int:
        """An assignment reads its right side first."""
        statement = self.source.enclosing(binding, cst.Assign, cst.AnnAssign, cst.AugAssign)
        is_inner = isinstance(self.source.parent(binding), cst.NamedExpr)
        return self.source.span(statement)[1] if statement and not is_inner else self.source.span(binding)[0]

    def _block(self, binding: cst.CSTNode) -> cst.CSTNode | None:
        """The block in whose rest the binding is sure to have run."""
        holder = self.source.parent(binding)
        while isinstance(holder, cst.BaseElement | cst.Tuple | cst.List | cst.AssignTarget):
            holder = self.source.parent(holder)
        if isinstance(holder, cst.For):
            return holder.body
        line = self.source.parent(holder) if isinstance(holder, cst.Assign) else None
        return self.source.parent(line) if isinstance(line, cst.SimpleStatementLine) else line
