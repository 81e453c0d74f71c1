"""Sums the books up into the ledger's rows."""

from collections.abc import Collection, Iterable, Mapping
from statistics import fmean
from typing import get_args

from advisor.features.ledger.books import Books
from advisor.features.ledger.lines import MOST_LINES, LineShares, Place
from advisor.features.ledger.projection import Projection
from advisor.features.spans import Node
from advisor.model.base import Site
from advisor.model.ledger import Bound, Ledger, LedgerLine, LedgerRow, Part
from advisor.model.profile import LineTime, Phases
from advisor.model.scouting import Plan, Scouting

ALWAYS_SHOWN = ("setup", "steps", "data")
SMALLEST_SHARE = 0.001
"""Of the total. Less than this gets no row, where a part is only what is left over."""
NOTABLE_SHARE = 0.02


def ledger_of(
    scouting: Scouting,
    plan: Plan,
    texts: Mapping[str, list[str]] | None = None,
    phases: Phases | None = None,
    batch_lines: Collection[Site] = (),
    line_times: Collection[LineTime] = (),
) -> Ledger | None:
    """None if the script crashed. The rest, which later runs tell, is the code and the script's own batch functions."""
    timeline = scouting.timeline
    if scouting.error or not timeline:
        return None
    projection = Projection(scouting, timeline, plan)
    if not projection.passes:
        return None
    # A script that starts its own ranks has set up in another process, before the timeline began.
    books = Books(projection, origin=min(0.0, timeline.first_work - sum(each.seconds for each in scouting.setup)))
    chore_seconds, skipped_seconds = _settle_steps(books, phases.data_ms / 1000 if phases else None)
    _settle_evaluation(books)
    if timeline.was_preloaded:
        books.bounds["setup"].add("at least")
    data_lines = {*((site.file, site.line) for site in batch_lines), *_fetching_lines(plan)}
    backward_ms = phases.backward_ms if phases else 0
    causes = {(each.file, each.line): (each.backward_ms or 0) / backward_ms for each in line_times if backward_ms}
    shares = LineShares(books, scouting, timeline, data_lines, causes)
    unseen = _unseen(projection, scouting)
    once = () if projection.scope == "job" else ("setup", "after")
    total = sum(seconds for part, seconds in books.seconds.items() if part not in once)
    rows = [_row(part, books, shares, unseen.get(part), texts or {}) for part in get_args(Part)]
    rows = [row for row in rows if _is_worth_a_row(row, total)]
    counted = [row for row in rows if row.part not in once]
    return Ledger(
        scope=projection.scope,
        rows=rows,
        seconds=sum(row.seconds or 0 for row in counted),
        bound=_combined(_bound_on_total(row, total) for row in counted),
        steps=projection.steps,
        step_seconds=plan.step_seconds,
        chore_seconds_per_step=chore_seconds,
        skipped_seconds_per_step=skipped_seconds,
    )


def _settle_steps(books: Books, data_seconds: float | None) -> tuple[float, float]:
    """Puts the plan's step in place of the timeline's. Returns its seconds in chores, and those skipped within it."""
    projection, plan = books.projection, books.projection.plan
    steady = [each for node in projection.passes for each in node.span.rounds if each.start in projection.steady]
    chores = [node for node in projection.chores if _is_in_a_steady_step(projection, node)]
    in_chores = sum(node.seconds for node in chores if not node.span.was_forced) / len(steady)
    timed = (sum(each.end - each.start for each in steady) - sum(node.seconds for node in chores)) / len(steady)
    was_cut = any(node.span.was_cut for each in projection.passes for node in each.walk() if node is not each)
    skipped = max(0.0, books.seconds["steps"] / projection.steps - timed) if was_cut else 0.0
    own = max(0.0, plan.step_seconds - in_chores)
    if any(
        node.span.forward_seconds and not node.span.was_forced for node in chores
    ):  # their loaders are in the plan's
        data_seconds = fmean(each.data_seconds for each in steady)
    data = min(own, plan.loops[plan.step].data_seconds if data_seconds is None else data_seconds)
    books.seconds["steps"] = projection.steps * (own - data + skipped)
    books.seconds["data"] += projection.steps * data
    if plan.slows_down and any(node.span.was_cut for node in projection.passes):
        books.bounds["steps"].add("at least")
    books.bounds["data"] |= books.bounds["steps"] & {"at most"}
    return in_chores, skipped


def _is_in_a_steady_step(projection: Projection, chore: Node) -> bool:
    inner = next(node for node in chore.lineage() if node.parent and node.parent.is_step)
    assert inner.parent
    return inner.round is not None and inner.parent.span.rounds[inner.round].start in projection.steady


def _settle_evaluation(books: Books) -> None:
    if moved := min(books.inline_evaluation, books.seconds["between"]):
        books.seconds["between"] -= moved
        books.seconds["evaluation"] += moved
        books.bounds["evaluation"] |= books.bounds["between"]
        books.times.pop("evaluation", None)


def _fetching_lines(plan: Plan) -> list[Place]:
    """The head of a `for` statement. A comprehension has its body on the same line."""
    site = plan.loops[plan.step].site
    return [(site.file, site.line)] if site and "|[" not in plan.step else []


def _unseen(projection: Projection, scouting: Scouting) -> dict[Part, LedgerRow]:
    """What the job does, or may do, that the scout did not."""
    unseen: dict[Part, LedgerRow] = {}
    for period, times in projection.unseen:
        lines = [LedgerLine(file=period.site.file, line=period.site.line, seconds=None)] if period.site else []
        other = unseen.get(period.kind)
        count = round(times) + (other.times or 0 if other else 0)
        lines += other.lines if other else []
        unseen[period.kind] = LedgerRow(part=period.kind, seconds=None, times=count or None, lines=lines)
    interrupted = [node for node in projection.root.walk() if node.was_interrupted and len(node.span.rounds) == 1]
    if interrupted and projection.scope != "step":
        unseen["between"] = LedgerRow(part="between", seconds=None)
    if scouting.ended != "completed":
        unseen["after"] = LedgerRow(part="after", seconds=None)
    return unseen


def _row(
    part: Part, books: Books, shares: LineShares, unseen: LedgerRow | None, texts: Mapping[str, list[str]]
) -> LedgerRow:
    seconds = books.seconds[part]
    if unseen and (not seconds or part in ("between", "after")):
        row = unseen
    else:
        times = books.projection.steps if part == "steps" else books.times[part]
        row = LedgerRow(
            part=part,
            seconds=seconds,
            bound=_combined([*books.bounds[part], "at least" if unseen else None]),
            times=round(times) if times >= 1 and not unseen else None,
            lines=(unseen.lines if unseen else []) + shares.dearest(part, seconds),
        )
    lines = [each.model_copy(update={"code": _code(texts, each)}) for each in row.lines[:MOST_LINES]]
    return row.model_copy(update={"lines": lines})


def _code(texts: Mapping[str, list[str]], line: LedgerLine) -> str:
    return "".join(texts.get(line.file, [])[line.line - 1 : line.line]).strip()[:200]


def _is_worth_a_row(row: LedgerRow, total: float) -> bool:
    if row.seconds is None or row.part in ALWAYS_SHOWN:
        return True
    return row.seconds > (SMALLEST_SHARE * total if row.part in ("periodic", "between", "after") else 0)


def _bound_on_total(row: LedgerRow, total: float) -> Bound | None:
    """A row that is too high cannot mislead by more than it holds. One that is too low can."""
    if row.seconds is None:
        return "at least"
    if row.seconds < NOTABLE_SHARE * total and row.bound != "at least":
        return "at least" if row.bound == "either way" else None
    return row.bound


def _combined(bounds: Iterable[Bound | None]) -> Bound | None:
    kinds = {bound for bound in bounds if bound}
    return "either way" if len(kinds) > 1 else next(iter(kinds), None)
