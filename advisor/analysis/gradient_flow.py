"""Reads the code, run or not, for a way from a value to a backward pass."""

from dataclasses import dataclass, field

import libcst as cst

from advisor.analysis.assumptions.sharing import readers_elsewhere
from advisor.analysis.evidence import Evidence
from advisor.analysis.flow.periods import during
from advisor.analysis.flow.things import Place
from advisor.analysis.recorded_calls import called_name
from advisor.model.base import Site
from advisor.patching.source import Source, Statement, argument, method_name, receiver

BACKWARD_CALLS = (".backward", ".manual_backward", "torch.autograd.grad", "torch.autograd.backward")
CUTS_THE_GRAPH = ("detach", "item", "data", "numpy", "tolist", "argmax", "size", "shape", "eq")
STORES = ("append", "extend", "insert", "add", "update", "push")
DEEPEST_CALLER = 3


@dataclass
class Flow:
    backwards: list[Site] = field(default_factory=list)
    """Backward calls that the value may reach."""
    unseen: list[Site] = field(default_factory=list)
    """Statements that did not run, and would take the value further."""
    followed: set[tuple[Statement, frozenset[str] | None]] = field(default_factory=set)


def backward_calls(evidence: Evidence, ran: bool) -> list[Site]:
    return [at.site for at in backward_places(evidence) if evidence.program.ran(at) == ran]


def backward_places(evidence: Evidence) -> list[Place]:
    """Under any alias."""
    written = [Place(s, call) for s in evidence.program.sources for call in s.calls_to(*BACKWARD_CALLS)]
    return list(
        dict.fromkeys([*written, *(Place(at.source, at.node) for at in evidence.program.calls(*BACKWARD_CALLS))])
    )


def forward_code(evidence: Evidence) -> set[tuple[str, int]]:
    """The lines of each `forward`, and of what it may call. Calls within a model are not recorded, so these may
    serve training even where every recorded call through them is wasted."""
    functions = [(source, each) for source in evidence.project.sources() for each in source.find(cst.FunctionDef)]
    lines: set[tuple[str, int]] = set()
    seen, pending = set[str](), {"forward"}
    while pending:
        name = pending.pop()
        seen.add(name)
        for source, function in functions:
            if function.name.value == name:
                lines |= {(source.file, line) for line in source.lines(function)}
                pending |= {called_name(source, call) or name for call in source.find(cst.Call, function)} - seen
    return lines


def flow_from(evidence: Evidence, source: Source, start: Statement, names: set[str] | None = None) -> Flow:
    """Follow what `start` computes, or `names` from there on, in the order in which statements run."""
    flow = Flow()
    _follow(evidence, source, start, names, flow, DEEPEST_CALLER)
    return flow


def _follow(
    evidence: Evidence,
    source: Source,
    start: Statement,
    names: set[str] | None,
    flow: Flow,
    depth: int,
    returns: bool = True,
) -> None:
    key = start, None if names is None else frozenset(names)
    if key in flow.followed:
        return
    flow.followed.add(key)
    carriers, backwards = set(names or ()), {at.source.statement(at.node) for at in backward_places(evidence)}
    for index, statement in enumerate([start, *_statements_after(source, start)]):
        if not (index == 0 and names is None) and not _reads(source, statement, carriers):
            if index and _always_runs(evidence, source, statement, start):
                carriers -= _rebound(source, statement)
            continue
        stored = _targets(source, statement)
        carriers |= stored
        if statement in backwards or (index and _calls_a_trainer(evidence, source, statement, carriers)):
            flow.backwards.append(source.site(statement))
        if stored and not evidence.ran(source.file, source.lines(statement)):
            flow.unseen.append(source.site(statement))
        if depth:
            _follow_elsewhere(evidence, source, statement, carriers if index or names else set(), flow, depth - 1)
        if returns and any(source.find(kind, statement) for kind in (cst.Return, cst.Yield)):
            _follow_callers(evidence, source.scope(statement), flow, depth)


def _follow_elsewhere(
    evidence: Evidence, source: Source, statement: Statement, carriers: set[str], flow: Flow, depth: int
) -> None:
    """Through what the statement leaves in an attribute, a global or a list, and into the functions that it calls."""
    program = evidence.program
    for at in readers_elsewhere(program, Place(source, statement)):
        reader = at.source.statement(at.node)
        if isinstance(reader, cst.SimpleStatementLine) and not _is_cut(at.source, at.node):
            _follow(evidence, at.source, reader, None, flow, depth)
    for call in source.find(cst.Call, statement):
        for callee in (each for each in program.things(call.func) if isinstance(each.node, cst.FunctionDef)):
            function = cst.ensure_type(callee.node, cst.FunctionDef)
            other, params = program.solved.functions[function], function.params.params[callee.kind == "method" :]
            given = ((param.name.value, argument(call, param.name.value, at)) for at, param in enumerate(params))
            if names := {name for name, arg in given if arg and _reads(source, arg, carriers)}:
                # What it returns is followed here, and its other callers do not get this value.
                first = other.statement(other.find(cst.BaseSmallStatement, function)[0])
                _follow(evidence, other, first, names, flow, depth, returns=False)


def _follow_callers(evidence: Evidence, function: cst.CSTNode, flow: Flow, depth: int) -> None:
    if not depth or not isinstance(function, cst.FunctionDef):
        return
    for source, call in calls_of(evidence, function):
        _follow(evidence, source, source.statement(call), None, flow, depth - 1)


def calls_of(evidence: Evidence, function: cst.FunctionDef) -> list[tuple[Source, cst.CSTNode]]:
    """By its name, and wherever it may arrive as a value."""
    named = [
        Place(source, call)
        for source in evidence.project.sources()
        for call in source.find(cst.Call)
        if (source.qualified(call.func) or "").rpartition(".")[2] == function.name.value
    ]
    aliased = evidence.program.callers(function) if function.name.value != "forward" else []
    return [(at.source, at.node) for at in dict.fromkeys([*named, *aliased])]


def _calls_a_trainer(evidence: Evidence, source: Source, statement: Statement, carriers: set[str]) -> bool:
    """Whether the value is handed to a function of the user's that may run a backward pass."""
    calls = (call for call in source.find(cst.Call, statement) if any(_reads(source, a, carriers) for a in call.args))
    places = [Place(source, call) for call in calls]
    called = during(evidence.program, places) if places else ()
    return any(at in called for at in backward_places(evidence))


def _statements_after(source: Source, start: Statement) -> list[Statement]:
    scope, offset = source.scope(start), source.span(start)[0]
    simple = {source.statement(small) for small in source.find(cst.BaseSmallStatement, scope)}
    ordered = sorted((each for each in simple if source.scope(each) is scope), key=source.span)
    loops = source.loops_around(start)
    again = [each for each in ordered if loops and source.span(loops[-1])[0] < source.span(each)[0] < offset]
    later = [each for each in ordered if source.span(each)[0] > offset]
    inside = [each for each in later if loops and source.span(each)[0] < source.span(loops[-1])[1]]
    return [*later, *again, *inside]  # once more round the loop


def _always_runs(evidence: Evidence, source: Source, statement: Statement, start: Statement) -> bool:
    conditions = {each for each in source.ancestors(statement) if isinstance(each, cst.If)}
    return evidence.ran(source.file, source.lines(statement)) and conditions <= set(source.ancestors(start))


def _reads(source: Source, node: cst.CSTNode, names: set[str]) -> bool:
    for mention in (mention for name in names for mention in source.mentions(name, node)):
        parent = source.parent(mention)
        overwritten = source.is_written(mention) and not isinstance(parent, cst.AugAssign)
        if not overwritten and not _is_cut(source, mention):
            return True
    return False


def _is_cut(source: Source, node: cst.CSTNode) -> bool:
    return any(isinstance(each, cst.Attribute) and each.attr.value in CUTS_THE_GRAPH for each in source.ancestors(node))


def _targets(source: Source, statement: Statement) -> set[str]:
    nodes = (
        *source.find(cst.Name, statement),
        *source.find(cst.Attribute, statement),
        *source.find(cst.Subscript, statement),
    )
    written = [node.value if isinstance(node, cst.Subscript) else node for node in nodes if source.is_written(node)]
    holders = [receiver(call) for call in source.find(cst.Call, statement) if method_name(call) in STORES]
    return {source.code(node).partition("[")[0] for node in (*written, *holders)}


def _rebound(source: Source, statement: Statement) -> set[str]:
    targets = source.find(cst.AssignTarget, statement)
    return {name.value for target in targets for name in source.find(cst.Name, target) if source.is_written(name)}
