"""Puts a cache on a function whose result depends on its plain arguments alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from advisor.analysis import Assumption, NeverUses, NotChangedInPlace, Place, SetOnce, is_random, require
from advisor.analysis.taped import Line
from advisor.engine import Declined, Edit, Evidence, Fix
from advisor.model.tape import Returned
from advisor.patching import Source, edits, method_name

PURE_PACKAGES = ("torch.", "numpy.", "math.", "itertools.", "scipy.special.", "scipy.linalg.")
PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "divmod", "enumerate", "float", "int", "len", "list", "max", "min", "pow", "range"),
    *("reversed", "round", "set", "dict", "sorted", "sum", "tuple", "zip", "ValueError"),
}
IMPURE = (
    "load",
    "save",
    "read",
    "write",
    "fromfile",
    "genfromtxt",
    "memmap",
    "seed",
    "set_",
    "get_",
    "is_",
    "Parameter",
)
SAME_EVERYWHERE = NeverUses(
    ("torch.nn.DataParallel", "torch.jit", "torch.set_default_device", "torch.set_default_dtype"),
    "a cached tensor would not follow",
)


@dataclass(frozen=True)
class Function:
    source: Source
    node: cst.FunctionDef
    calls: list[Returned]

    @property
    def name(self) -> str:
        return self.node.name.value

    @property
    def lines(self) -> list[Line]:
        return [(self.source.file, line) for line in self.source.lines(self.node.body)]


def cache_all(evidence: Evidence, functions: list[Function]) -> Fix:
    changes, assumes, done, reasons = list[Edit](), list[Assumption](), list[str](), list[Declined]()
    for function in functions:
        try:
            assumed = list(_assumptions(evidence, function))
            require(evidence.program, assumed)
            changes += _decorate(evidence, function)
        except Declined as reason:
            reasons.append(reason)
        else:
            assumes += assumed
            done.append(f"`{function.name}`")
    if not done:
        raise reasons[0]
    return Fix(f"Cache {', '.join(done)}", "exact", list(dict.fromkeys(changes)), assumes=assumes)


def _decorate(evidence: Evidence, function: Function) -> list[Edit]:
    """A tensor that is made in inference mode could not take part in a later backward pass."""
    source = function.source
    cache, changes = edits.reference(source, "functools.lru_cache")
    decorators = [f"{cache}(maxsize=16, typed=True)"]
    if evidence.framework or evidence.program.mentions("torch.inference_mode"):
        mode, imports = edits.reference(source, "torch.inference_mode")
        decorators, changes = [*decorators, f"{mode}(False)"], [*changes, *imports]
    return [*changes, *edits.decorate(source, function.node, f"\n{source.indent(function.node)}@".join(decorators))]


def _assumptions(evidence: Evidence, function: Function) -> Iterator[Assumption]:
    source, node, program = function.source, function.node, evidence.program
    _require_plain_inputs(function)
    seen = {evidence.source(each.caller).call_at(each.caller) for each in function.calls}
    for caller in program.callers(node):
        if caller.node not in seen:
            raise Declined(f"`{function.name}` is also called at {caller.site}, with arguments that were not seen")
        yield NotChangedInPlace(caller)
    if node.name.value == "forward" or not seen <= {each.node for each in program.callers(node)}:
        raise Declined(f"`{function.name}` is called indirectly")
    yield SAME_EVERYWHERE
    yield from purity(evidence, source, node)


def _require_plain_inputs(function: Function) -> None:
    source, node = function.source, function.node
    if any(source.code(each.decorator) != "staticmethod" for each in node.decorators):
        raise Declined(f"`{function.name}` has a decorator already")
    if source.enclosing(node, cst.FunctionDef) or node.params.star_kwarg or isinstance(node.params.star_arg, cst.Param):
        raise Declined(f"`{function.name}` is a nested function, or takes any number of arguments")
    for name in (name for each in function.calls for name in each.changeable):
        if source.mentions(name, node):
            raise Declined(f"`{function.name}` reads `{name}`, which is not a plain value that a cache can be keyed on")


def purity(
    evidence: Evidence,
    source: Source,
    node: cst.FunctionDef,
    outer: Sequence[cst.FunctionDef] = (),
    may_read_globals: bool = True,
) -> Iterator[Assumption]:
    if node in outer or any(source.find(kind, node) for kind in (cst.Global, cst.Nonlocal, cst.Yield)):
        raise Declined(f"`{node.name.value}` does more than compute a result")
    names = [each for each in source.find(cst.Name, node) if each in source.mentions(each.value, node)]
    own = {each.name.value for each in source.find(cst.Param, node)} | {n.value for n in names if source.is_written(n)}
    for name in (each for each in names if each is not node.name):
        parent, things = source.parent(name), evidence.program.things(name)
        if name.value == "self" and not isinstance(parent, cst.Param):
            if not isinstance(parent, cst.Attribute) or source.is_written(parent) or parent.attr.value == "training":
                raise Declined(f"`{node.name.value}` depends on its object's state at {source.site(name)}")
            yield SetOnce(Place(source, parent))
        elif name.value in own or name.value in ("True", "False", "None", *PURE_BUILTINS):
            continue
        elif helpers := [each for each in source.find(cst.FunctionDef) if {each} == {t.node for t in things}]:
            yield from purity(evidence, source, helpers[0], [*outer, node], may_read_globals=False)
        elif name.value in source.imports:
            if not f"{source.imports[name.value]}.".startswith(PURE_PACKAGES):
                raise Declined(f"`{node.name.value}` uses `{name.value}`, which may give another value later")
        elif isinstance(parent, cst.Call) and parent.func is name:
            raise Declined(f"`{name.value}` at {source.site(name)} may do more than compute a value")
        elif not may_read_globals:
            raise Declined(f"`{node.name.value}` reads `{name.value}`, which may change")
        else:
            yield SetOnce(Place(source, name))
    refuse_draws_and_files(source, node)


def refuse_draws_and_files(source: Source, node: cst.CSTNode) -> None:
    for call in source.find(cst.Call, node):
        called = source.qualified(call.func) or method_name(call) or ""
        if is_random(called) or called.rpartition(".")[2].startswith(IMPURE):
            raise Declined(f"`{called}` at {source.site(call)} may give another value later")
