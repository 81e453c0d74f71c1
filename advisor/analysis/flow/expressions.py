"""What an expression may stand for, given what variables and objects are known to hold so far."""

from abc import ABC, abstractmethod

import libcst as cst

from advisor.analysis.flow.calls import RETURNED, Calls
from advisor.analysis.flow.classes import Classes, class_of
from advisor.analysis.flow.files import Files, starred
from advisor.analysis.flow.library import is_layer
from advisor.analysis.flow.scopes import Scopes
from advisor.analysis.flow.things import ANY, NONE, NOTHING, Arguments, Function, Place, Thing, Things
from advisor.patching.source import Source, literal_key

LEAVES = (cst.BaseNumber, cst.SimpleString, cst.Ellipsis)


class Expressions(ABC):
    def __init__(self, files: Files, calls: Calls) -> None:
        self.files, self.calls, self.effects, self.heap = files, calls, calls.effects, calls.heap
        self.scopes = {source: Scopes(source) for source in files.sources}
        self.values: dict[cst.CSTNode, Things] = {}
        self.source_of: dict[cst.CSTNode, Source] = {}
        self.uncertain: set[cst.CSTNode] = set()
        """Definitions with a library's decorator, which may have registered them somewhere."""
        self._modules: dict[cst.CSTNode | None, Source] = {source.module: source for source in files.sources}
        self._starred = {source: starred(source) for source in files.sources}

    @abstractmethod
    def assign(self, source: Source, target: cst.CSTNode, values: Things) -> None: ...

    def value(self, source: Source, node: cst.CSTNode) -> Things:
        if isinstance(node, LEAVES):
            return NOTHING
        self.values[node], self.source_of[node] = self._value(source, node), source
        return self.values[node]

    def _value(self, source: Source, node: cst.CSTNode) -> Things:
        at, effects = Place(source, node), self.effects
        if isinstance(node, cst.Name):
            held = self.variable(source, node.value, self.scopes[source].reaching(node), node)
            for branch in (
                (each for each in source.ancestors(node) if isinstance(each, cst.If)) if len(held) > 1 else ()
            ):
                held = _narrowed(self.heap.classes, source, node, branch, held)
            return held
        if isinstance(node, cst.Attribute):
            owners = self.value(source, node.value)
            found = effects.read(at, owners, node.attr.value) | self._of_modules(source, owners, node.attr.value)
            return self.calls.with_properties(at, found)
        if isinstance(node, cst.Call):
            return self._call(source, node)
        if isinstance(node, cst.Subscript):
            owners = self.value(source, node.value)
            own = self.calls.special(at, owners, "__getitem__", self.indices(source, node))
            if isinstance(node.slice[0].slice, cst.Slice) and (lists := {o for o in owners if o.kind == "container"}):
                return own | self.heap.items(owners - lists) | {effects.container(node, self.heap.items(lists))}
            return own | self.heap.items(owners, index_key(node))
        if isinstance(node, cst.Tuple | cst.List | cst.Set | cst.Dict):
            return {self._display(source, node)}
        if isinstance(node, cst.BaseComp):
            return {self._comprehension(source, node)}
        if isinstance(node, cst.IfExp):
            self.value(source, node.test)
            return self.value(source, node.body) | self.value(source, node.orelse)
        if isinstance(node, cst.BooleanOperation):
            return (self.value(source, node.left) - {NONE}) | self.value(source, node.right)
        if isinstance(node, cst.BinaryOperation):
            sides = self.value(source, node.left) | self.value(source, node.right)
            if lists := {each for each in sides if each.kind == "container"}:
                return {effects.container(node, self.heap.items(lists))}
            return {Thing("made", "torch.Tensor", node)} if sides else NOTHING
        if isinstance(node, cst.NamedExpr):
            self.assign(source, node.target, values := self.value(source, node.value))
            return values
        if isinstance(node, cst.Lambda):
            self.set_defaults(source, node)
            self.heap.add((node, RETURNED), self.value(source, node.body))
            return {Thing("function", "", node)}
        if isinstance(node, cst.Yield):
            given, function = node.value, source.scope(node)
            yielded = self.iterated(source, given.item) if isinstance(given, cst.From) else NOTHING
            yielded = self.value(source, given) if isinstance(given, cst.BaseExpression) else yielded
            self.heap.add((function, RETURNED), {effects.container(function, yielded)})
            return NOTHING
        for child in node.children:
            if not isinstance(child, cst.BaseParenthesizableWhitespace):
                self.value(source, child)
        return NOTHING

    def namespace(self, scope: cst.CSTNode) -> Thing:
        if isinstance(scope, cst.ClassDef):
            return class_of(scope)
        return Thing("module" if isinstance(scope, cst.Module) else "frame", "", scope)

    def variable(self, source: Source, name: str, bindings: list[cst.CSTNode], at: cst.CSTNode) -> Things:
        if name in ("None", "True", "False"):
            return {NONE} if name == "None" else NOTHING
        found = set[Thing]().union(*map(self.heap.get, bindings))
        scopes = self.scopes[source]
        if scopes.owner(at, name) is not source.module:
            return found
        found |= self.heap.attribute([self.namespace(source.module)], name)
        if (source.module, name) in scopes.bindings:
            return found
        for each in self._starred[source]:
            found |= self.member(source, self.module(source, each), name)
        return found | {Thing("library", name)}

    def module(self, source: Source, name: str) -> Things:
        own = {self.namespace(each.module) for each in self.files.named(source, name)}
        return own | {Thing("library", name)} if not own or self.files.is_folder(name) else own

    def member(self, source: Source, owners: Things, name: str) -> Things:
        return self.heap.attribute(owners, name) | self._of_modules(source, owners, name)

    def _of_modules(self, source: Source, owners: Things, name: str, depth: int = 3) -> set[Thing]:
        """The globals of the project's modules, and the modules in its packages."""
        found = set[Thing]()
        for owner in owners:
            if owner.kind == "library" and (not owner.name.strip(".") or self.files.is_folder(owner.name)):
                dotted = f"{owner.name}.{name}" if owner.name.strip(".") else owner.name + name
                found |= {self.namespace(each.module) for each in self.files.named(source, dotted)}
            elif owner.kind == "module":
                other = self._modules[owner.node]
                found = found.union(*map(self.heap.get, self.scopes[other].bindings.get((other.module, name), ())))
                for each in self._starred[other] if depth else ():
                    found |= self._of_modules(other, self.module(other, each), name, depth - 1)
                if other.file.endswith("__init__.py"):
                    found |= {self.namespace(each.module) for each in self.files.named(other, f".{name}")}
        return found

    def set_defaults(self, source: Source, function: Function) -> None:
        params = function.params
        for param in (*params.posonly_params, *params.params, *params.kwonly_params):
            if param.default:
                same = param.default if isinstance(param.default, cst.Name) else None
                outer = self.scopes[source].reaching_at(function, same.value) if same else []
                self.heap.add(param, set(self.value(source, param.default)).union(*map(self.heap.get, outer)))

    def iterated(self, source: Source, node: cst.CSTNode) -> Things:
        at, owners = Place(source, node), self.value(source, node)
        iterators = self.calls.special(at, owners, "__iter__")
        steps = self.calls.special(at, owners | iterators, "__next__") | self.calls.special(at, owners, "__getitem__")
        return steps | self.heap.items(owners | iterators)

    def indices(self, source: Source, node: cst.Subscript) -> Things:
        inner = (each.slice.value if isinstance(each.slice, cst.Index) else each.slice for each in node.slice)
        return set[Thing]().union(*(self.value(source, each) for each in inner))

    def _call(self, source: Source, node: cst.Call) -> Things:
        at, given = Place(source, node), Arguments()
        is_shifted = False
        for arg in node.args:
            values = self.value(source, arg.value)
            is_shifted |= arg.star == "*"
            if arg.keyword:
                given.keywords[arg.keyword.value] = values
            elif arg.star or is_shifted:
                given.rest |= self.heap.items(values) if arg.star else values
            else:
                given.positional.append(values)
        callees = self.value(source, node.func)
        if not isinstance(node.func, cst.Attribute):
            return self.calls.call(at, callees, given)
        owners, name = self.values.get(node.func.value, NOTHING), node.func.attr.value
        imported = self.calls.call(at, self._of_modules(source, owners, name), given)
        return imported | self.calls.call_method(at, owners, name, given)

    def _display(self, source: Source, node: cst.Tuple | cst.List | cst.Set | cst.Dict) -> Thing:
        made = Thing("container", "", node)
        is_ordered = isinstance(node, cst.Tuple)
        for index, element in enumerate(node.elements):
            values, key = self.value(source, element.value), ANY
            if isinstance(element, cst.StarredElement | cst.StarredDictElement):
                values, is_ordered = self.heap.items(values), False
            elif isinstance(element, cst.DictElement):
                values, key = values | self.value(source, element.key), literal_key(element.key) or ANY
            self.heap.put_item(made, str(index) if is_ordered else key, values)
        return made

    def _comprehension(self, source: Source, node: cst.BaseComp) -> Thing:
        clause: cst.CompFor | None = node.for_in
        while clause:
            self.assign(source, clause.target, self.iterated(source, clause.iter))
            for condition in clause.ifs:
                self.value(source, condition.test)
            clause = clause.inner_for_in
        if isinstance(node, cst.DictComp):
            return self.effects.container(node, self.value(source, node.key) | self.value(source, node.value))
        assert isinstance(node, cst.BaseSimpleComp)
        return self.effects.container(node, self.value(source, node.elt))


def index_key(node: cst.Subscript) -> str:
    first = node.slice[0].slice
    return (literal_key(first.value) if isinstance(first, cst.Index) else None) or ANY


def _narrowed(classes: Classes, source: Source, name: cst.Name, branch: cst.If, things: Things) -> Things:
    """Under `if isinstance(layer, nn.Linear):`, it is none of torch's other layers, and no plain `Module`."""
    test = branch.test if branch.body in source.ancestors(name) else None
    if not (isinstance(test, cst.Call) and source.qualified(test.func) == "isinstance" and len(test.args) == 2):
        return things
    tested, kinds = (arg.value for arg in test.args)
    listed = [each.value for each in kinds.elements] if isinstance(kinds, cst.Tuple) else [kinds]
    names = {source.qualified(each) or "" for each in listed}
    are_leaves = all(each.count(".") == 2 and each.startswith("torch.nn.") for each in names)
    is_rebound = any(map(source.is_written, source.mentions(name.value, branch.body)))
    if not tested.deep_equals(cst.Name(name.value)) or not are_leaves or "torch.nn.Module" in names or is_rebound:
        return things
    others = {each for each in things if each.kind == "made" and is_layer(each.name) and each.name not in names}
    plain = {e for e in things if e.kind == "instance" and classes.library_bases(e.node) == ["torch.nn.Module"]}
    return things - others - plain
