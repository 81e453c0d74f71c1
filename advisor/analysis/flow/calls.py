"""Passes arguments into the project's functions, and their results back."""

from collections import defaultdict
from collections.abc import Iterable

import libcst as cst

from advisor.analysis.flow import library
from advisor.analysis.flow.classes import instance_of
from advisor.analysis.flow.effects import Effects
from advisor.analysis.flow.heap import GIVEN, ITEMS, OPAQUE, answering, decorators
from advisor.analysis.flow.library_calls import LibraryCalls
from advisor.analysis.flow.things import ANY, NOTHING, Arguments, Function, Place, Thing, Things

RETURNED = "<returned>"
OF_NAMED_TUPLES = ("_replace", "_asdict", "_make")
CALLABLE = ("function", "method", "partial", "class", "instance", "made")


class Calls:
    def __init__(self, effects: Effects) -> None:
        self.effects, self.heap, self.classes = effects, effects.heap, effects.heap.classes
        self.library = LibraryCalls(effects, self.call)
        self.methods: defaultdict[str, set[Thing]] = defaultdict(set)
        """All of the project's, by name."""
        self._open: set[Thing] = set()

    def call(self, at: Place, callees: Iterable[Thing], given: Arguments) -> set[Thing]:
        self.heap.check_work()
        found, fresh = set[Thing](), set(callees) - self._open
        holders = {each for each in fresh if each.kind not in ("function", "method", "library")}
        self._open |= holders  # they may hold each other
        opaque = {each for each in fresh if each.kind in OPAQUE and not _is_a_method(each)}
        for callee in fresh - opaque:
            found |= self._call_one(at, callee, given)
        if opaque:  # together, since they often wrap the same things
            found |= self.call(at, self._wrapped(opaque), given) | self.library.method(at, opaque, "__call__", given)
        self._open -= holders
        return found

    def call_method(self, at: Place, owners: Things, name: str, given: Arguments) -> set[Thing]:
        own, foreign = set[Thing](), set[Thing]()
        tuples = {each for each in owners if name in OF_NAMED_TUPLES and self._is_a_named_tuple(each)}
        if tuples:
            return self._call_named_tuples(tuples, name, given) | self.call_method(at, owners - tuples, name, given)
        for owner in answering(self.heap.wrapped(owners, name)) | owners:
            members = self.heap.own_attribute(owner, name)
            keyed = self.heap.get((owner, ITEMS)) if name in library.METHODS else NOTHING  # in a `ModuleDict`
            own |= {each for each in members - keyed - {owner} if not (each.kind == "part" and each.name == name)}
            if owner not in owners:
                continue
            if owner.kind == "super":
                foreign |= self.classes.instances(owner.node) if self.classes.library_bases(owner.node) else set()
            elif owner.kind in (*OPAQUE, "container", "attributes") or owner.part(name) in members:
                foreign.add(owner)
        if any(self.library.is_foreign(each) for each in foreign) and name not in library.CHANGES:
            for method in self.methods.get(name, ()):  # it may be anything that has such a method
                self._enter(at, method, given)
        found = self.call(at, own, given)
        return found | self.library.method(at, foreign, name, given) if foreign else found

    def _is_a_named_tuple(self, thing: Thing) -> bool:
        return thing.kind in ("instance", "class") and bool(self.classes.fields(thing.node))

    def _call_named_tuples(self, tuples: Things, name: str, given: Arguments) -> set[Thing]:
        instances = {each._replace(kind="instance") for each in tuples}
        if name == "_asdict":
            return {Thing("attributes", "", None, each) for each in instances}
        for each in instances:
            self._fill_fields(each, Arguments(rest=self.heap.items(given.all)) if name == "_make" else given)
        return instances

    def _fill_fields(self, instance: Thing, given: Arguments) -> None:
        """Taken for a library's object, each field could be any other, and large projects would never settle."""
        for index, field in enumerate(self.classes.fields(instance.node)):
            self.heap.put(instance, field, given.at(index, field))
            self.heap.put_item(instance, str(index), given.at(index, field))

    def with_properties(self, at: Place, found: Things, assigned: Things | None = None) -> Things:
        """Reading or setting a property is a call."""
        accessors = {"property", "cached_property", "setter"}
        special = {each for each in found if each.kind == "method" and decorators(each.node) & accessors}
        run = (each for each in special if ("setter" in decorators(each.node)) == (assigned is not None))
        return (found - special) | self.call(at, run, Arguments([assigned] if assigned else [])) if special else found

    def special(self, at: Place, owners: Things, name: str, *given: Things) -> set[Thing]:
        """Call a method such as `__getitem__`, where a class of the project's has it."""
        lineages = (self.classes.lineage[each.node] for each in owners if each.kind == "instance")
        members = {member for lineage in lineages for member in self.heap.members(lineage, name, bound=True)}
        return self.call(at, members, Arguments(list(given)))

    def _call_one(self, at: Place, callee: Thing, given: Arguments) -> Things:
        if callee.kind in ("function", "method"):
            return self._enter(at, callee, given)
        if callee.kind == "library":
            return self.library.function(at, callee.name, given)
        if callee.kind == "class" and isinstance(callee.node, cst.ClassDef):
            instance = instance_of(callee.node)
            constructors = self.heap.members(self.classes.lineage[callee.node], "__init__", bound=True)
            self.call(at, constructors, given)
            if self.classes.fields(callee.node):
                self._fill_fields(instance, given)
            elif not self.classes.declares(callee.node, "__init__"):
                self.library.construct(at, instance, given)
            return {instance}
        if callee.kind == "partial" and isinstance(callee.node, cst.Call):
            fixed = [set[Thing]() for arg in callee.node.args[1:] if not arg.keyword]
            later = Arguments([*fixed, *given.positional], given.keywords, given.rest)
            return self.call(at, self.heap.get((callee, "func")), later)
        if callee.kind == "instance":
            entries = self.heap.attribute([callee], "__call__") | self.heap.attribute([callee], "forward")
            result = Thing("made", "torch.Tensor", at.node)
            return {result} | self.call(at, (each for each in entries if each.kind in CALLABLE), given)
        if _is_a_method(callee) and callee.parent:
            return self.library.method(at, {callee.parent}, callee.name, given)
        return set()

    def _wrapped(self, wrappers: Things) -> set[Thing]:
        """The project's own code in something like a `Sequential` or a `Compose`, however deep."""
        found, pending = set(wrappers), list(wrappers)
        for each in pending:
            new = (self.heap.get((each, GIVEN)) | self.heap.get((each, ITEMS))) - found
            found |= new
            pending += (thing for thing in new if thing.kind in ("made", "container"))
        return {each for each in found if each.kind in CALLABLE and each.kind != "made"}

    def _enter(self, at: Place, callee: Thing, given: Arguments) -> Things:
        function = callee.node
        assert isinstance(function, Function)
        self.effects.callers[function][at] = None
        params, keywords = function.params, dict(given.keywords)
        ordered = [*params.posonly_params, *params.params][callee.kind == "method" :]
        for index, param in enumerate([*ordered, *params.kwonly_params]):
            is_positional = index < min(len(ordered), len(given.positional))
            self.heap.add(
                param, given.positional[index] if is_positional else keywords.pop(param.name.value, given.rest)
            )
        if isinstance(params.star_arg, cst.Param):
            extra = set(given.rest).union(*given.positional[len(ordered) :])
            self.heap.add(params.star_arg, {self.effects.container(params.star_arg, extra)})
        if params.star_kwarg:
            options = self.effects.container(params.star_kwarg, given.rest)
            for name, values in keywords.items():
                self.heap.put_item(options, name, values)
            self.heap.add(params.star_kwarg, {options})
        return self.heap.get((function, RETURNED))


def _is_a_method(callee: Thing) -> bool:
    return callee.kind == "part" and callee.name != ANY
