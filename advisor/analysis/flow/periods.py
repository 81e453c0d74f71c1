"""The code that may run in some stretch of a job, such as after a loader was built or during a step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import libcst as cst

from advisor.analysis.flow.heap import decorators
from advisor.analysis.flow.library import last_part
from advisor.analysis.flow.program import Program
from advisor.analysis.flow.things import Function, Place
from advisor.model.base import Site
from advisor.patching.source import Source

PASSIVE_BASES = ("Module", "Dataset", "IterableDataset", "Sequential")
"""Beyond special methods, a library calls only `HOOKS` of a class that inherits from one of these."""
HOOKS = ("forward", "train", "extra_repr")


@dataclass(frozen=True)
class CodeSpan:
    source: Source
    start: int
    end: int
    function: Function | None


@dataclass(frozen=True)
class Period:
    program: Program
    spans: Sequence[CodeSpan]
    """Of functions that are already running."""
    functions: frozenset[cst.CSTNode]
    """Those that may be called afresh."""

    def __contains__(self, at: Place) -> bool:
        return function_of(at) in self.functions or self.continues_into(at)

    @cached_property
    def starts(self) -> list[CodeSpan]:
        """Its own spans, and the calls that lead to them."""
        found = list(self.spans)
        for span in found:
            calls = self.program.callers(span.function) if span.function else []
            spans = (CodeSpan(at.source, *at.source.span(at.node), function_of(at)) for at in calls)
            found += [each for each in spans if each not in found]
        return found

    def is_over_at(self, at: Place) -> bool:
        """Whether the place comes later in a function that went through the period."""
        start, function = at.source.span(at.node)[0], function_of(at)
        return any(each.source is at.source and each.function is function and each.end <= start for each in self.starts)

    def continues_into(self, at: Place) -> bool:
        """By where it ends, since a call is made after its arguments and its receiver."""
        end, function = at.source.span(at.node)[1], function_of(at)
        spans = (span for span in self.spans if span.source is at.source and span.function is function)
        return any(span.start < end <= span.end for span in spans)


def function_of(at: Place) -> Function | None:
    return next((each for each in at.source.ancestors(at.node) if isinstance(each, Function)), None)


def is_conditional(at: Place) -> bool:
    """Whether a branch of its own function, other than a main guard, decides if it runs."""
    child = at.node
    for parent in at.source.ancestors(child):
        if isinstance(parent, Function):
            break
        is_branch = isinstance(parent, cst.If | cst.IfExp) and child is not parent.test
        if isinstance(parent, cst.Match) or (is_branch and not is_main_guard(at.source, parent)):
            return True
        child = parent
    return False


def is_main_guard(source: Source, branch: cst.CSTNode) -> bool:
    return isinstance(branch, cst.If) and source.has_name("__name__", within=branch.test)


def after(program: Program, stack: Sequence[Site]) -> Period:
    """Once the innermost call of a recorded stack has returned, until the job ends."""
    spans = [CodeSpan(each, 0, len(each.text), None) for each in program.sources if not program.was_loaded(each)]
    for site in stack:
        source = program.project.source(site.file)
        statement = source.statement_at(site.line)
        call = next((each for each in source.expressions_at(site) if isinstance(each, cst.Call)), None)
        loops = source.loops_around(statement)
        start = source.span(loops[-1])[0] if loops else source.span(call)[1] if call else source.span(statement)[0]
        spans.append(CodeSpan(source, start, len(source.text), function_of(Place(source, call or statement))))
    return _with_callees(program, spans, callbacks(program))


def during(program: Program, places: Iterable[Place], functions: Iterable[cst.CSTNode] = ()) -> Period:
    """While some statements, loops or functions run."""
    spans = [CodeSpan(at.source, *at.source.span(at.node), function_of(at)) for at in places]
    return _with_callees(program, spans, functions)


def callbacks(program: Program) -> set[cst.CSTNode]:
    """The functions that a library may call."""
    solved, found = program.solved, set[cst.CSTNode]()
    mentioned = {
        each.node for things in solved.values.values() for each in things if each.kind in ("function", "method")
    }
    asked_of_anything = {use.name for use in solved.effects.uses.values() if program.is_foreign(use.owners)}
    for function, source in solved.functions.items():
        owner, name = source.scope(function), function.name.value if isinstance(function, cst.FunctionDef) else ""
        if "setter" in decorators(function):
            continue
        if function in solved.uncalled and (function in solved.uncertain | mentioned or name in asked_of_anything):
            found.add(function)
        elif name and name != "__init__" and isinstance(owner, cst.ClassDef):
            is_driven = any(last_part(each) not in PASSIVE_BASES for each in solved.heap.classes.library_bases(owner))
            if name.startswith("__") or name in HOOKS or (is_driven and function in solved.uncalled):
                found.add(function)
    return found | solved.effects.callbacks


def _with_callees(program: Program, spans: Sequence[CodeSpan], functions: Iterable[cst.CSTNode]) -> Period:
    running, callers = Period(program, spans, frozenset()), program.solved.effects.callers
    found = {*functions, *(callee for callee, places in callers.items() if any(map(running.continues_into, places)))}
    called_from = {callee: set(map(function_of, places)) for callee, places in callers.items()}
    while new := {callee for callee, sources in called_from.items() if callee not in found and sources & found}:
        found |= new
    return Period(program, spans, frozenset(found))
