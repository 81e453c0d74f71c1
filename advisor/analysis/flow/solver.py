"""Goes through every statement of the project, run or not, until it is known what each expression may stand for."""

import libcst as cst

from advisor.analysis.flow.calls import RETURNED, Calls
from advisor.analysis.flow.classes import Classes, class_of
from advisor.analysis.flow.effects import Effects
from advisor.analysis.flow.expressions import Expressions, index_key
from advisor.analysis.flow.files import Files, imported_from
from advisor.analysis.flow.heap import Heap, decorators
from advisor.analysis.flow.things import ANY, NOTHING, Arguments, Function, Place, Thing, Things
from advisor.patching.source import Source

HEADERS = (cst.If, cst.While, cst.For, cst.With, cst.Match, cst.FunctionDef, cst.ClassDef)


class Solver(Expressions):
    def __init__(self, files: Files) -> None:
        super().__init__(files, Calls(Effects(Heap(Classes(files.sources)))))
        kinds: tuple[type[cst.CSTNode], ...] = (cst.BaseSmallStatement, *HEADERS)
        self._statements = {node: s for s in files.sources for kind in kinds for node in s.find(kind)}
        functions: tuple[type[Function], ...] = (cst.FunctionDef, cst.Lambda)
        self.functions: dict[cst.CSTNode, Source] = {
            node: source for source in files.sources for kind in functions for node in source.find(kind)
        }
        for function, source in self.functions.items():
            if isinstance(function, cst.FunctionDef) and isinstance(source.scope(function), cst.ClassDef):
                self.calls.methods[function.name.value].add(Thing("method", function.name.value, function))
        self.heap.stale = dict.fromkeys(sorted(self._statements, key=lambda node: self._statements[node].span(node)))
        self._settle()
        self.uncalled = {each for each in self.functions if each not in self.effects.callers}
        for function in self.uncalled:
            assert isinstance(function, Function)
            for param in self.functions[function].find(cst.Param, function.params):
                if not any(each.kind in ("instance", "class") for each in self.heap.get(param)):
                    self.heap.add(param, {Thing("unknown", "", param)})
        self._settle()

    def _settle(self) -> None:
        heap = self.heap
        while heap.stale:
            for statement in list(heap.stale):
                del heap.stale[statement]
                heap.reader = statement
                self._run(self._statements[statement], statement)
                heap.check_work()
        heap.reader = None

    def _run(self, source: Source, node: cst.CSTNode) -> None:
        if isinstance(node, cst.Assign):
            values = self.value(source, node.value)
            for each in node.targets:
                self.assign(source, each.target, values)
        elif isinstance(node, cst.AnnAssign):
            if node.value:
                self.assign(source, node.target, self.value(source, node.value))
        elif isinstance(node, cst.AugAssign):
            held, added = self.value(source, node.target), self.value(source, node.value)
            self.effects.change(Place(source, node), held)
            items = self.heap.items(added)
            for container in _containers(held):
                self.heap.put_item(container, ANY, items)
            self.assign(source, node.target, held)
        elif isinstance(node, cst.For):
            self.assign(source, node.target, self.iterated(source, node.iter))
        elif isinstance(node, cst.With):
            for item in node.items:
                values, at = self.value(source, item.item), Place(source, item.item)
                self.calls.special(at, values, "__exit__")
                entered = values | self.calls.special(at, values, "__enter__")
                if item.asname:
                    self.assign(source, item.asname.name, entered | self.heap.items(_containers(values)))
        elif isinstance(node, cst.Return):
            self.heap.add((source.scope(node), RETURNED), self.value(source, node.value) if node.value else NOTHING)
        elif isinstance(node, cst.Del):
            if not isinstance(node.target, cst.Name):
                self.assign(source, node.target, NOTHING)
        elif isinstance(node, cst.FunctionDef | cst.ClassDef):
            self._define(source, node)
        elif isinstance(node, cst.Import | cst.ImportFrom):
            self._import(source, node)
        elif isinstance(node, cst.If | cst.While | cst.Assert):
            self.value(source, node.test)
        elif isinstance(node, cst.Expr | cst.Match):
            self.value(source, node.value if isinstance(node, cst.Expr) else node.subject)

    def assign(self, source: Source, target: cst.CSTNode, values: Things) -> None:
        at = Place(source, target)
        if isinstance(target, cst.Name):
            self._bind(source, target, target.value, values)
        elif isinstance(target, cst.Attribute):
            owners, name = self.value(source, target.value), target.attr.value
            self.calls.with_properties(at, self.heap.attribute(owners, name), assigned=values)
            self.effects.set_attribute(at, owners, name, values)
        elif isinstance(target, cst.Subscript):
            owners = self.value(source, target.value)
            self.calls.special(at, owners, "__setitem__", self.indices(source, target), values)
            self.effects.set_item(at, owners, index_key(target), values)
        elif isinstance(target, cst.Tuple | cst.List):
            is_starred = any(isinstance(each, cst.StarredElement) for each in target.elements)
            for index, element in enumerate(target.elements):
                items: Things = self.heap.items(values, ANY if is_starred else str(index))
                if isinstance(element, cst.StarredElement):
                    items = {self.effects.container(element, items)}
                self.assign(source, element.value, items)

    def _bind(self, source: Source, binding: cst.CSTNode, name: str, values: Things) -> None:
        self.heap.add(binding, values)
        owner = self.namespace(self.scopes[source].home(binding, name))
        self.effects.set_variable(Place(source, binding), owner, name, values)

    def _define(self, source: Source, node: cst.FunctionDef | cst.ClassDef) -> None:
        if isinstance(node, cst.ClassDef):
            defined = class_of(node)
            for base in node.bases:
                self.value(source, base.value)
        else:
            defined, owner = Thing("function", node.name.value, node), source.scope(node)
            self.set_defaults(source, node)
            first = [*node.params.posonly_params, *node.params.params][:1]
            if isinstance(owner, cst.ClassDef) and first and "staticmethod" not in decorators(node):
                selves = self.heap.classes.instances(owner)
                is_of_class = "classmethod" in decorators(node)
                self.heap.add(first[0], {each._replace(kind="class") for each in selves} if is_of_class else selves)
        values = {defined}
        for each in node.decorators:
            own = {thing for thing in self.value(source, each.decorator) if thing.kind in ("function", "method")}
            values |= self.calls.call(Place(source, each), own, Arguments([{defined}]))
            name = source.qualified(getattr(each.decorator, "func", each.decorator)) or ""
            if "." in name and not name.startswith(("torch.", "functools.", "contextlib.")) and not own:
                self.uncertain.add(node)
        self._bind(source, node, node.name.value, values)

    def _import(self, source: Source, node: cst.Import | cst.ImportFrom) -> None:
        for alias in () if isinstance(node.names, cst.ImportStar) else node.names:
            name, bound = alias.evaluated_name, alias.evaluated_alias
            if isinstance(node, cst.Import):
                name = name if bound else name.partition(".")[0]
                values = self.module(source, name)
            else:
                values = self.member(source, self.module(source, imported_from(source, node)), name)
            self._bind(source, alias, bound or name, values)


def _containers(things: Things) -> set[Thing]:
    return {each for each in things if each.kind == "container"}
