"""Follows a value from the call that used it back to where it is set.

A candidate counts only if its line ran and it holds the value that the run saw, so names alone decide nothing.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import libcst as cst

from advisor.model.base import Edit, Site
from advisor.model.recording import Observed
from advisor.patching import configs
from advisor.patching.changes import Origin
from advisor.patching.hydra_config import HydraConfig
from advisor.patching.project import Project
from advisor.patching.source import Declined, Source, argument, method_name, receiver

DEEPEST = 8
UNKNOWN = object()


@dataclass(frozen=True)
class Expression:
    """An expression, with the calls that led to its function, innermost first."""

    source: Source
    node: cst.BaseExpression
    callers: Sequence[Site] = ()


class ValueTracer:
    def __init__(self, project: Project, run: Observed, arguments: Sequence[str]) -> None:
        self.project, self.run, self.arguments = project, run, arguments

    @cached_property
    def hydra(self) -> HydraConfig:
        return HydraConfig(self.project, self.run.hydra, self.arguments)

    def origin(self, place: Expression, value: object, depth: int = 0) -> Origin | None:
        """Where the expression, which had `value`, is set."""
        source, node = place.source, place.node
        if (written := _literal(source, node)) is not UNKNOWN:
            start, end = source.span(node)
            return Origin(Edit(file=source.file, start=start, end=end, text="")) if written == value else None
        if depth > DEEPEST:
            return None
        key = _last_key(source, node)
        if key and (nodes := self._nodes_filling(place, key)):
            filled = {self.hydra.origin_in(each, key, value) for each in nodes} - {None}
            return filled.pop() if len(filled) == 1 else None
        outside = None if isinstance(node, cst.Name) or not key else self._from_outside(source, node, key, value)
        inside = (self.origin(earlier, value, depth + 1) for earlier in self.definitions(place))
        found = outside or next(filter(None, inside), None)
        return found.through(key) if found and key else found

    def definitions(self, place: Expression) -> Iterator[Expression]:
        """The expressions that may have given this one its value, likeliest first."""
        source, node = place.source, place.node
        if isinstance(node, cst.IfExp):
            yield from (Expression(source, branch, place.callers) for branch in (node.body, node.orelse))
        elif isinstance(node, cst.Name):
            yield from self._of_variable(place, node.value)
        elif isinstance(node, cst.Call) and source.code(node.func) in ("int", "bool") and len(node.args) == 1:
            yield Expression(source, node.args[0].value, place.callers)
        elif isinstance(node, cst.Attribute):
            yield from self._of_attribute(place, node.attr.value)
        elif key := _last_key(source, node):
            container = node.value if isinstance(node, cst.Subscript) else receiver(cst.ensure_type(node, cst.Call))
            yield from self._entries(Expression(source, container, place.callers), key, 0)
        elif isinstance(node, cst.Call):
            for other, function in self._functions(source, node):
                returned = (each.value for each in other.find(cst.Return, function) if self._ran(other, each))
                yield from (Expression(other, value) for value in returned if value)

    def _nodes_filling(self, place: Expression, key: str) -> list[str]:
        """The nodes whose `_target_` is the code that reads `key` here, as a parameter or a hyperparameter."""
        source, function = place.source, place.source.scope(place.node)
        if not self.run.hydra or not isinstance(function, cst.FunctionDef):
            return []
        owner, code = source.scope(function), source.code(place.node)
        is_parameter = any(param.name.value == code for param in source.find(cst.Param, function.params))
        if isinstance(owner, cst.ClassDef):
            reads = code.startswith("self.hparams") or (is_parameter and function.name.value == "__init__")
            nodes = self.hydra.nodes_building(owner.name.value) if reads else []
        else:
            nodes = self.hydra.nodes_building(function.name.value) if is_parameter else []
        return [node for node in nodes if self.hydra.holds(node, key)]

    def _ran(self, source: Source, node: cst.CSTNode) -> bool:
        executed = self.run.executed.get(source.file)
        return executed is None or not set(source.lines(node)).isdisjoint(executed)

    def _assigned(self, source: Source, code: str, scope: cst.CSTNode, callers: Sequence[Site]) -> Iterator[Expression]:
        for assignment in reversed(source.assignments(code, scope)):
            in_scope = "." in code or "[" in code or source.scope(assignment) is scope
            if assignment.value and in_scope and self._ran(source, assignment):
                yield Expression(source, assignment.value, callers)

    def _of_variable(self, place: Expression, name: str) -> Iterator[Expression]:
        source, scope = place.source, place.source.scope(place.node)
        for assigned in self._assigned(source, name, scope, place.callers):
            if source.span(assigned.node)[1] <= source.span(place.node)[0]:
                yield assigned
        if isinstance(scope, cst.FunctionDef) and any(
            p.name.value == name for p in source.find(cst.Param, scope.params)
        ):
            yield from self._of_parameter(place, scope, name)
            return
        if scope is not source.module:
            yield from self._assigned(source, name, source.module, ())
        module, _, original = source.imports.get(name, "").rpartition(".")
        starred = [
            source.code(i.module)
            for i in source.find(cst.ImportFrom)
            if i.module and isinstance(i.names, cst.ImportStar)
        ]
        for each in [module] if module else starred:
            yield from self._of_module(each, original or name)

    def _of_module(self, module: str, name: str) -> Iterator[Expression]:
        path = "/" + module.lstrip(".").replace(".", "/")
        for other in self.project.sources():
            if f"/{other.file}".endswith((f"{path}.py", f"{path}/__init__.py")):
                yield from self._assigned(other, name, other.module, ())

    def _of_parameter(self, place: Expression, function: cst.FunctionDef, name: str) -> Iterator[Expression]:
        source, names = place.source, [param.name.value for param in function.params.params]
        position = names.index(name) - (names[0] in ("self", "cls")) if name in names else None
        star = function.params.star_kwarg
        for caller, call, callers in self._calls_of(place, function):
            if star and star.name.value == name:
                yield Expression(caller, call, callers)  # `_entries` reads its keywords
            elif given := argument(call, name, position if position is not None and position >= 0 else None):
                yield Expression(caller, given.value, callers)
                return
            for spread in (arg for arg in call.args if arg.star == "**"):
                yield from self._entries(Expression(caller, spread.value, callers), name, 0)
        defaults = (param.default for param in source.find(cst.Param, function.params) if param.name.value == name)
        yield from (Expression(source, default) for default in defaults if default)

    def _calls_of(
        self, place: Expression, function: cst.FunctionDef
    ) -> Iterator[tuple[Source, cst.Call, Sequence[Site]]]:
        if place.callers:
            caller = self.project.source(place.callers[0].file)
            try:
                yield caller, caller.call_at(place.callers[0]), place.callers[1:]
            except Declined:
                return
            return
        owner = place.source.scope(function)
        name = owner.name.value if function.name.value == "__init__" and isinstance(owner, cst.ClassDef) else None
        for caller in self.project.sources():
            for call in caller.find(cst.Call):
                called = (caller.qualified(call.func) or "").rpartition(".")[2]
                if called == (name or function.name.value) and self._ran(caller, call):
                    yield caller, call, ()

    def _functions(self, source: Source, call: cst.Call) -> list[tuple[Source, cst.FunctionDef]]:
        name = (source.qualified(call.func) or "").rpartition(".")[2]
        return [(s, f) for s in self.project.sources() for f in s.find(cst.FunctionDef) if f.name.value == name]

    def _of_attribute(self, place: Expression, name: str) -> Iterator[Expression]:
        source = place.source
        yield from self._assigned(source, source.code(place.node), source.module, ())
        yield from self._of_module((source.qualified(place.node) or "").rpartition(".")[0], name)
        for other in self.project.sources():
            for owner in other.find(cst.ClassDef):
                fields = list(self._assigned(other, name, owner, ()))
                built = ((s, c) for s in self.project.sources() for c in s.find(cst.Call) if fields)
                for user, call in built:
                    given = argument(call, name)
                    if given and user.code(call.func).rpartition(".")[2] == owner.name.value and self._ran(user, call):
                        yield Expression(user, given.value)
                yield from self._assigned(other, f"self.{name}", owner, ())
                yield from fields
        assert isinstance(place.node, cst.Attribute)
        yield from self._entries(Expression(source, place.node.value, place.callers), name, 0)

    def _entries(self, place: Expression, key: str, depth: int) -> Iterator[Expression]:
        """The values given to `key` in the dictionary or namespace that an expression stands for."""
        source, node = place.source, place.node
        if depth > DEEPEST:
            return
        inner: list[Expression] = []
        if isinstance(node, cst.Dict):
            for element in reversed(node.elements):
                if isinstance(element, cst.DictElement) and _literal(source, element.key) == key:
                    yield Expression(source, element.value, place.callers)
                elif isinstance(element, cst.StarredDictElement):
                    inner.append(Expression(source, element.value, place.callers))
        elif isinstance(node, cst.IfExp):
            return  # which branch ran cannot be told from lines
        else:
            if isinstance(node, cst.Call) and (given := argument(node, key)):
                yield Expression(source, given.value, place.callers)
            for quoted in (f'"{key}"', f"'{key}'"):
                yield from self._assigned(source, f"{source.code(node)}[{quoted}]", source.scope(node), place.callers)
            for call in source.calls_to(".update", within=source.scope(node)):
                if source.code(receiver(call)) == source.code(node) and self._ran(source, call):
                    inner += [Expression(source, each, place.callers) for each in (call, *(a.value for a in call.args))]
            inner += self.definitions(place) if method_name(node) != "update" else []
        for each in inner:
            yield from self._entries(each, key, depth + 1)

    def _from_outside(self, source: Source, node: cst.BaseExpression, key: str, value: object) -> Origin | None:
        """The command line, an argparse default or a configuration file."""
        if any(self._ran(source, assignment) for assignment in source.assignments(source.code(node))):
            return None
        if any(known.rpartition(".")[2] == key for known in self.hydra.entries):
            return self.hydra.origin_named(source.code(node), key, value)
        for word in self.arguments:
            name, _, given = word.partition("=")
            if name.lstrip("+").rpartition(".")[2] == key and given.lower() == str(value).lower():
                return Origin(flag=name)
        options = [option for option in self.run.options if option.name == key and option.flags]
        for option in options:
            used = [flag for flag in option.flags if any(w.partition("=")[0] == flag for w in self.arguments)]
            if option.given == str(value) and used:
                return Origin(flag=used[0])
        if found := self._in_configs(source.code(node), key, value):
            return found
        for option in (option for option in options if option.given is None):
            declaring = self.project.source(option.site.file)
            if default := argument(declaring.call_at(option.site), "default"):
                return self.origin(Expression(declaring, default.value), value, DEEPEST - 2)
        return None

    def _in_configs(self, code: str, key: str, value: object) -> Origin | None:
        """Of several settings with this key and value, the one whose sections the code names."""
        found = [
            (sum(part in code for part in path), span)
            for file in self.project.configs()
            for path, held, span in configs.settings_in(file, self.project.text(file))
            if path[-1:] == [key] and held == value and type(held) is type(value)
        ]
        best = [span for score, span in found if score == max(score for score, _ in found)]
        return Origin(best[0]) if len(best) == 1 else None


def _literal(source: Source, node: cst.BaseExpression) -> object:
    if isinstance(node, cst.Integer | cst.Float | cst.SimpleString | cst.Name):
        try:
            return ast.literal_eval(source.code(node))
        except ValueError:
            pass
    return UNKNOWN


def _last_key(source: Source, node: cst.BaseExpression) -> str | None:
    """The `x` of `x`, `a.x`, `a["x"]` and `a.get("x")`."""
    if isinstance(node, cst.Name | cst.Attribute):
        return source.code(node).rpartition(".")[2]
    key = None
    if isinstance(node, cst.Subscript) and isinstance(node.slice[0].slice, cst.Index):
        key = _literal(source, node.slice[0].slice.value)
    elif isinstance(node, cst.Call) and method_name(node) == "get" and node.args:
        key = _literal(source, node.args[0].value)
    return key if isinstance(key, str) else None
