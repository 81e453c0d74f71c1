"""Finds the lines that make samples slowly, from the calls that were seen and the lines that were timed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import libcst as cst

from advisor.analysis import is_random
from advisor.analysis.variables import assigned_name, only_part
from advisor.engine import Evidence, Site
from advisor.model.samples import SampleCall
from advisor.patching import Source, method_name
from advisor_rules.data._sample_costs import Line, Stage

Kind = Literal["rows", "reopened", "reparsed", "text", "arrays", "sampling"]
MANY = {"sample": 4, "step": 16, "epoch": 200}
ROW_ACCESS = ("iloc", "loc", "iat", "at", "iterrows")
PARSERS = (
    *("pandas.read_csv", "pandas.read_table", "pandas.read_json", "pandas.read_excel", "csv.reader", "csv.DictReader"),
    *("numpy.loadtxt", "numpy.genfromtxt", "json.load", "json.loads", "yaml.load", "yaml.safe_load"),
    "xml.etree.ElementTree.parse",
)
READS = (*PARSERS, "pickle.load", "numpy.load", "torch.load", "list", "enumerate")
PICKS = ("randint", "randrange", "choice", "choices", "sample", "integers", "multinomial")
"""Draws that pick items, unlike those that make noise."""
LIGHT = (
    *("int", "float", "str", "bool", "len", "range", "list", "tuple", "dict", "set", "zip", "enumerate", "sum", "min"),
    *("max", "join", "Path", "split", "strip", "lower", "format", "append", "extend", "add", "get", "items", "keys"),
    *("array", "asarray", "from_numpy", "tensor", "as_tensor", "stack", "astype", "to_numpy", "tolist", "to_list"),
    *("to_dict", "item", "copy", "reshape", "view", "long", "unsqueeze", "drop", "iterrows", "tqdm"),
)
"""Calls that leave a line's time to the look-up or the draw on it."""


@dataclass(frozen=True)
class Cause:
    kind: Kind
    site: Site
    share: float
    fact: str
    stage: Stage
    calls: list[SampleCall] = field(default_factory=list)


def causes(evidence: Evidence, stage: Stage) -> Iterator[Cause]:
    yield from _rows(evidence, stage)
    for call in stage.calls:
        if call.kind == "file":
            yield from _file(evidence, stage, call)
        elif call.kind == "arrays":
            yield _arrays(evidence, stage, call)
    yield from _texts(evidence, stage)
    yield from _sampling(evidence, stage)


def _lines(source: Source, node: cst.CSTNode) -> set[Line]:
    return {(source.file, line) for line in source.lines(node)}


def _lines_of(evidence: Evidence, site: Site) -> set[Line]:
    source = evidence.source(site)
    return next((_lines(source, each) for each in source.expressions_at(site)[-1:]), {(site.file, site.line)})


def _runs_often(stage: Stage) -> dict[Line, int]:
    """Lines in loops, with how often each runs for a sample, a step or an epoch."""
    counts = {(each.file, each.line): each.hits // stage.turns for each in stage.lines}
    return {line: count for line, count in counts.items() if count >= MANY[stage.unit]}


def _rows(evidence: Evidence, stage: Stage) -> Iterator[Cause]:
    """One cause for each function, at its dearest line."""
    seen = [call for call in stage.calls if call.kind == "table"]
    sites = [call.stack[0] for call in seen if _is_of_one_row(call)]
    if not stage.loader:
        often = _runs_often(stage)
        sites = [each for each in sites if (each.file, each.line) in often]
        sites += [] if stage.unit == "step" else [Site(file=f, line=n) for f, n in often if _names_rows(evidence, f, n)]
    by_function: dict[cst.CSTNode, list[Site]] = {}
    for site in sites:
        source = evidence.source(site)
        by_function.setdefault(source.scope(source.statement_at(site.line)), []).append(site)
    for group in by_function.values():
        lines = {(each.file, each.line) for each in group if not _also_computes(evidence, stage, each)}
        if lines:
            file, line = max(sorted(lines), key=lambda each: stage.own_share({each}))
            numbers = ", ".join(str(number) for _, number in sorted(lines))
            where = f"Lines {numbers} look" if len(lines) > 1 else "It looks"
            fact = f"{where} up one row at a time, and pandas takes far longer over that than an array does."
            yield Cause("rows", Site(file=file, line=line), stage.own_share(lines), fact, stage, seen)


def _is_of_one_row(call: SampleCall) -> bool:
    if not call.lookup:
        return call.name == "iterrows"
    picks_a_row = call.lookup.keys[0] == "int" and call.lookup.gives != "frame"
    return picks_a_row or call.lookup.gives == "cell" or (call.lookup.table.is_series and call.lookup.keys == ["list"])


def _names_rows(evidence: Evidence, file: str, line: int) -> bool:
    """Calls between steps are not listened to, because that would slow the lines that are timed there."""
    source = evidence.project.source(file)
    uses: list[cst.CSTNode] = [each for each in source.find(cst.Attribute) if each.attr.value in ROW_ACCESS]
    for loop in source.find(cst.For):
        if source.calls_to(".iterrows", within=loop.iter):
            uses += source.mentions(source.find(cst.Name, loop.target)[-1].value, loop.body)
    return any(line in source.lines(each) for each in uses)


def _also_computes(evidence: Evidence, stage: Stage, site: Site) -> bool:
    """Whether the line's time may be that of a file, a tokeniser, a transform or a model."""
    others = [call.stack[0] for call in stage.calls if call.kind in ("file", "text")]
    others += [each for forward in evidence.survey.forwards for each in forward.stack[:1]]
    is_shared = any((each.file, each.line) == (site.file, site.line) for each in others)
    return is_shared or not _is_light(evidence.source(site), site.line)


def _is_light(source: Source, line: int, besides: tuple[str, ...] = ()) -> bool:
    calls = (each for each in source.find(cst.Call) if line in source.lines(each))
    names = (method_name(call) or (source.qualified(call.func) or "").rpartition(".")[2] for call in calls)
    return all(name in LIGHT or name in besides or name.endswith("Tensor") for name in names)


def _file(evidence: Evidence, stage: Stage, call: SampleCall) -> Iterator[Cause]:
    site = call.stack[0]
    source = evidence.source(site)
    readers = _readers(source, site)
    lines = _lines_of(evidence, site).union(*(_lines(source, each) for each in readers))
    calls = (each for each in source.find(cst.Call) if (source.file, source.site(each).line) in lines)
    parser = next((name for each in calls if (name := source.qualified(each.func)) in PARSERS), None)
    if call.repeats and 4 * call.repeats >= call.calls:
        fact = f"It opens `{call.file}` again for one {stage.unit} after another, and the file has not changed."
        yield Cause("reopened", site, stage.own_share(lines), fact, stage, [call])
    elif parser and stage.loader and is_revisited(evidence):
        fact = f"`{parser}` parses a sample's file, such as `{call.file}`, again in every epoch."
        yield Cause("reparsed", site, stage.own_share(lines), fact, stage, [call])


def _readers(source: Source, site: Site) -> list[cst.CSTNode]:
    """The expressions that read from what the line opened."""
    statement = source.statement_at(site.line)
    items = statement.items if isinstance(statement, cst.With) else ()
    names = [*(source.code(each.asname.name) for each in items if each.asname), assigned_name(only_part(statement))]
    found: list[cst.CSTNode] = []
    for mention in (each for name in names if name for each in source.mentions(name, source.scope(statement))):
        parent, call = source.parent(mention), source.enclosing(mention, cst.Call)
        is_read = call and (source.qualified(call.func) in READS or (method_name(call) or "").startswith("read"))
        if is_read or isinstance(parent, cst.For | cst.CompFor) or (items and isinstance(parent, cst.Subscript)):
            found.append(mention)
    return found


def is_revisited(evidence: Evidence) -> bool:
    return evidence.plan.epoch is not None and evidence.plan.epochs != 1


def _texts(evidence: Evidence, stage: Stage) -> Iterator[Cause]:
    """Only the outermost call counts, where one function that tokenises calls another."""
    same = [call for call in stage.calls if call.kind == "text" and not call.varies and _recurs(evidence, stage, call)]
    lines = {(call.stack[0].file, call.stack[0].line): call for call in same}
    for line, call in lines.items():
        if not any((each.file, each.line) in lines.keys() - {line} for each in call.stack[1:]):
            fact = "It turns the same text into the same tokens in every epoch."
            yield Cause("text", call.stack[0], stage.share(_lines_of(evidence, call.stack[0])), fact, stage, [call])


def _recurs(evidence: Evidence, stage: Stage, call: SampleCall) -> bool:
    if stage.loader:
        return is_revisited(evidence) and 3 * call.repeats >= call.calls
    fetches = [each.dataset.fetch if each.dataset else None for each in evidence.survey.loaders if each.in_step]
    are_fixed = bool(fetches) and all(fetch and fetch.deterministic for fetch in fetches)
    return 3 * call.repeats >= call.calls or (are_fixed and is_revisited(evidence))


def _arrays(evidence: Evidence, stage: Stage, call: SampleCall) -> Cause:
    fact = "Given a list of arrays, torch copies their numbers one by one."
    return Cause("arrays", call.stack[0], stage.own_share(_lines_of(evidence, call.stack[0])), fact, stage, [call])


def _sampling(evidence: Evidence, stage: Stage) -> Iterator[Cause]:
    """One cause for each loop that draws items one at a time, and calls no model."""
    often, found = _runs_often(stage), dict[cst.CSTNode, tuple[Source, cst.Call]]()
    for source in map(evidence.project.source, sorted({file for file, _ in often})):
        for call in source.find(cst.Call):
            name = source.qualified(call.func) or f".{method_name(call)}"
            picks = is_random(name) and name.rpartition(".")[2] in PICKS
            if (
                picks
                and (source.file, source.site(call).line) in often
                and (loop := _sampling_loop(evidence, source, call))
            ):
                found.setdefault(loop, (source, call))
    for loop, (source, call) in found.items():
        site, lines = source.site(call), {each for each in _lines(source, loop) if _is_light(source, each[1], PICKS)}
        when = (
            "between epochs"
            if stage.unit == "epoch"
            else f"about {often[site.file, site.line]:,} for each {stage.unit}"
        )
        fact = f"A Python loop draws items one at a time, {when}."
        yield Cause("sampling", site, stage.own_share(lines), fact, stage)


def _sampling_loop(evidence: Evidence, source: Source, call: cst.Call) -> cst.CSTNode | None:
    """The outermost loop around the draw that holds no part of training."""
    working = [site for each in evidence.survey.forwards for site in each.stack]
    working += [site for each in evidence.survey.backwards for site in each.stack]
    working += [each.site for each in evidence.plan.loops.values() if each.site]
    busy = {(site.file, site.line) for site in working}
    loops = (each for each in source.ancestors(call) if isinstance(each, cst.For | cst.While | cst.BaseComp))
    free = [each for each in loops if source.scope(each) is source.scope(call) and not busy & _lines(source, each)]
    return free[-1] if free else None
