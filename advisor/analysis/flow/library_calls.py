"""What a call of installed code returns, keeps and changes."""

from collections.abc import Callable, Iterable

import libcst as cst

from advisor.analysis.flow import library
from advisor.analysis.flow.effects import Effects
from advisor.analysis.flow.heap import GIVEN, is_loader
from advisor.analysis.flow.things import ANY, NONE, Arguments, LibraryCall, Place, Thing, Things
from advisor.patching.source import argument, literal_key

FUNCTIONS = ("function", "method", "partial")
UNDERSTOOD = ("torch", "torchvision", "numpy", "argparse", "math", "random", "PIL", "os", "time")
"""Packages whose functions return no object of the project's that they were not given."""
KEEP_NOTHING = ("torch.", "numpy.", "math.", "os.", "time.")
"""Their functions, unlike their classes, hold on to no argument."""


class LibraryCalls:
    def __init__(self, effects: Effects, call: Callable[[Place, Iterable[Thing], Arguments], Things]) -> None:
        self.effects, self.heap, self._call = effects, effects.heap, call

    def package(self, thing: Thing) -> str:
        root = thing.root
        if root.kind == "instance":
            return next(iter(self.heap.classes.library_bases(root.node)), "").partition(".")[0]
        return root.name.partition(".")[0] if root.kind == "made" else "" if root.kind == "unknown" else "torch"

    def is_foreign(self, thing: Thing) -> bool:
        """Whether it came from code that the analysis cannot see into, and so might be anything."""
        is_opaque = thing.kind in ("made", "part", "unknown")
        return is_opaque and (self.package(thing) not in UNDERSTOOD or thing.root.name == "torch.load")

    def function(self, at: Place, name: str, given: Arguments) -> Things:
        self.effects.library_calls[at.node, name] = LibraryCall(at.source, at.node, name, set(), given)
        last, first = library.last_part(name), given.at(0, "input") | given.keywords.get("tensor", set())
        self._note_changes(at, given)
        if library.is_in_place(last) or last in library.CHANGES_ARGUMENT:
            self.effects.change(at, first | self.heap.items(each for each in first if each.kind == "container"))
            return first
        if name in library.PLAIN_RESULTS:
            return set()
        for model in (self._reflection, self._sequence):
            if (found := model(at, name, given)) is not None:
                return found
        if last in library.SAME_OBJECT or name == "copy.copy":
            return first | {Thing("made", name, at.node)} if last == "Parameter" or not first else first
        if last in library.VIEWS:
            return first | {Thing("view", last, at.node)}
        made = Thing("made", name, at.node)
        computes = name.startswith(KEEP_NOTHING) and last.islower() and ".utils." not in name
        if computes or name == "open":
            self._call_back(at, given)
        else:
            self.construct(at, made, given)
        return {made}

    def construct(self, at: Place, made: Thing, given: Arguments) -> None:
        if is_loader(made):
            self.heap.put(made, "dataset", given.at(0, "dataset"))
            self.heap.put(made, "collate_fn", given.at(6, "collate_fn"))
        elif library.last_part(made.name) in library.LAYER_LISTS:
            for index, layers in enumerate(given.positional):
                listed = {each for each in layers if each.kind == "container"}
                self.heap.put_item(made, str(index), layers - listed)
                self.heap.put_item(made, ANY, self._leaves(listed))
            self.heap.put_item(made, ANY, given.rest)
        elif not library.is_layer(made.name) or library.last_part(made.name) in library.WRAPS_LAYERS:
            self.heap.put(made, GIVEN, given.all - {NONE})
        self._call_back(at, given)

    def method(self, at: Place, owners: Things, name: str, given: Arguments) -> Things:
        earlier = self.effects.library_calls.get((at.node, f".{name}"))
        every = owners | earlier.owners if earlier else owners
        self.effects.library_calls[at.node, f".{name}"] = LibraryCall(at.source, at.node, f".{name}", every, given)
        self._note_changes(at, given)
        if name == "__init__":
            for owner in owners:
                self.construct(at, owner, given)
        if name == "__call__" and any(_works_in_place(each.node) for each in owners):
            self.effects.change(at, given.at(0))
        if library.is_in_place(name):
            self.effects.change(at, owners)
            return owners
        if name in ("to", "cuda") and _moves_to_a_device(at):
            return {each for each in owners if not is_loader(each.root)} | {Thing("view", name, at.node)}
        if name in library.SAME_OBJECT | library.KEEPS_VALUES:
            return owners
        if name in library.VIEWS:
            return owners | {Thing("view", name, at.node)}
        if name in library.PLAIN_RESULTS:
            return set()
        if name in ("parse_args", "parse_known_args"):
            options = Thing("made", "argparse.Namespace", at.node)
            return {options if name == "parse_args" else self.effects.container(at.node, {options})}
        for model in (self._of_a_module, self._of_a_container):
            if (found := model(at, owners, name, given)) is not None:
                return found
        self._call_back(at, given)
        results = {Thing("made", f"{self.package(owner)}.{name}", at.node) for owner in owners}
        for made in filter(self.is_foreign, results) if name != "__call__" else ():
            self.heap.put(made, GIVEN, {each for each in given.all if each.kind not in ("none", "library")})
        return results

    def _note_changes(self, at: Place, given: Arguments) -> None:
        if "out" in given.keywords:
            self.effects.change(at, given.keywords["out"])
        elif _works_in_place(at.node) and given.positional:
            self.effects.change(at, given.positional[0])

    def _reflection(self, at: Place, name: str, given: Arguments) -> Things | None:
        first = given.at(0)
        if name == "getattr":
            return self.effects.read(at, first, _key(at, 1)) | given.at(2)
        if name in ("setattr", "delattr", "object.__setattr__"):
            self.effects.set_attribute(at, first, _key(at, 1), given.at(2))
            return set()
        if name in ("vars", "globals"):
            owners = first if name == "vars" else {Thing("module", "", at.source.module)}
            return self.heap.attribute(owners, "__dict__")
        if name == "type":
            return self.heap.attribute(first, "__class__")
        if name == "super":
            return {Thing("super", "", owner)} if (owner := at.source.enclosing(at.node, cst.ClassDef)) else set()
        if name == "functools.partial":
            self._call(at, first, Arguments(given.positional[1:], given.keywords, given.rest))
            self.heap.put(partial := Thing("partial", "", at.node), "func", first)
            return {partial}
        return None

    def _sequence(self, at: Place, name: str, given: Arguments) -> Things | None:
        last, items = library.last_part(name), self.heap.items
        if name == "next":
            return items(given.at(0)) | given.at(1)
        if last in ("zip", "zip_longest", "product") and not given.rest:
            return {self.effects.pairs(at.node, [items(each) for each in given.positional])}
        if name == "enumerate":
            return {self.effects.pairs(at.node, [set(), items(given.at(0))])}
        if last not in library.SEQUENCES | {"map", "zip"}:
            return None
        functions = {each for each in given.all if each.kind in (*FUNCTIONS, "library")} if last != "dict" else set()
        functions -= {each for each in functions if library.last_part(each.name) in library.SEQUENCES | {"map", "zip"}}
        held = items(set(given.rest).union(*given.positional) - functions)
        results = self._call(at, functions, Arguments(rest=held - functions)) if functions else held
        if last in ("dict", "OrderedDict"):
            held |= items(each for each in held if each.kind == "container")
        made = self.effects.container(at.node, results if name == "map" else held)
        for key, values in given.keywords.items() if last in ("dict", "OrderedDict") else ():
            self.heap.put_item(made, key, values)
        if name == "zip":
            self.heap.put_item(made, ANY, {made})
        return {made}

    def _of_a_module(self, at: Place, owners: Things, name: str, given: Arguments) -> Things | None:
        kind = name.removeprefix("named_")
        if name in library.SETS_ATTRIBUTE:
            self.effects.set_attribute(at, owners, library.last_part(_key(at, 0)), given.all)
            return set()
        if kind in library.WEIGHTS:
            found = {owner.part(ANY) for owner in owners}
        elif kind in library.LAYERS or name == "apply":
            found = {each for each in self.heap.inside(owners) if self._may_be_a_layer(each)}
            found |= {owner.part(ANY) for owner in owners if owner.kind != "instance"}
        else:
            return None
        if name == "apply":
            self._call(at, (each for each in given.at(0, "fn") if each.kind in FUNCTIONS), Arguments([found]))
            return owners
        if name.startswith("get_"):
            return found
        return {self.effects.container(at.node, found) if kind == name else self.effects.pairs(at.node, [set(), found])}

    def _may_be_a_layer(self, thing: Thing) -> bool:
        is_named_like_one = library.last_part(thing.name)[:1].isupper() and thing.name != "torch.Tensor"
        return thing.kind == "instance" or (thing.kind == "made" and (is_named_like_one or self.is_foreign(thing)))

    def _of_a_container(self, at: Place, owners: Things, name: str, given: Arguments) -> Things | None:
        if name == "add" and all(self.package(each) == "torch" and each.kind != "container" for each in owners):
            return None
        if name in library.ADDS_ONE:
            self.effects.set_item(at, owners, ANY, given.all)
        elif name in library.ADDS_MANY:
            if given.positional or given.rest:
                self.effects.set_item(at, owners, ANY, self.heap.items(given.at(0)) | given.rest)
            for key, values in given.keywords.items():
                self.effects.set_item(at, owners, key, values)
        elif name in library.CHANGES:
            self.effects.change(at, owners)
        if name in library.TAKES_ONE:
            return self.heap.items(owners) | given.at(1)
        if name == "items":
            return {self.effects.pairs(at.node, [set(), self.heap.items(owners)])}
        if name == "values" or (name == "copy" and any(each.kind == "container" for each in owners)):
            return {self.effects.container(at.node, self.heap.items(owners))}
        return set() if name in library.CHANGES else None

    def _leaves(self, containers: Things) -> set[Thing]:
        items = self.heap.items(containers)
        return {each for each in items | self.heap.items(items & _lists(items)) if each.kind != "container"}

    def _call_back(self, at: Place, given: Arguments) -> None:
        """A library may call a function that it is given, at any time and with anything."""
        passed = given.all | self.heap.items(_lists(given.all))
        if functions := {each for each in passed if each.kind in FUNCTIONS}:
            targets = functions.union(*(self.heap.get((each, "func")) for each in functions))
            self.effects.callbacks |= {each.node for each in targets if each.node and each.kind != "partial"}
            others = self.heap.items(given.keywords.get("args", ()))
            self._call(at, functions, Arguments(rest={Thing("unknown", "", at.node), *others}))


def _lists(things: Things) -> set[Thing]:
    return {each for each in things if each.kind == "container"}


def _key(at: Place, position: int) -> str:
    given = argument(at.node, "name", position) if isinstance(at.node, cst.Call) else None
    return (literal_key(given.value) if given else None) or ANY


def _works_in_place(node: cst.CSTNode | None) -> bool:
    given = argument(node, "inplace") if isinstance(node, cst.Call) else None
    return given is not None and not (isinstance(given.value, cst.Name) and given.value.value == "False")


def _moves_to_a_device(at: Place) -> bool:
    """As opposed to a change of type, which may return the tensor itself."""
    given = argument(at.node, "device", 0) if isinstance(at.node, cst.Call) else None
    if not given:
        return isinstance(at.node, cst.Call) and not argument(at.node, "dtype")
    name = at.source.qualified(given.value) or ""
    return not (name.startswith("torch.") or library.last_part(name) == "dtype" or literal_key(given.value) == "cpu")
