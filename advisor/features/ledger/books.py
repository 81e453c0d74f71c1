"""Books each stretch of the scout's time, with its weight, to a part of the job."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from advisor.features.ledger.projection import Projection
from advisor.features.spans import Node
from advisor.features.structure import WARM_UP_STEPS
from advisor.model.ledger import Bound, Part

Gap = tuple[float, float]


class Entry(NamedTuple):
    start: float
    end: float
    part: Part
    weight: float


class Books:
    def __init__(self, projection: Projection, origin: float) -> None:
        """`origin` is when the script began."""
        self.projection = projection
        self.entries: list[Entry] = []
        self.seconds: defaultdict[Part, float] = defaultdict(float)
        self.bounds: defaultdict[Part, set[Bound]] = defaultdict(set)
        self.times: defaultdict[Part, float] = defaultdict(float)
        self.saves: list[Node] = []
        self.inline_evaluation = 0.0
        """Seconds of model calls between epochs that no loop holds."""
        self._begins = projection.passes[0].span.rounds[0].start
        self._book_run(projection.root, origin)
        self._book_slow_starts()

    def _enter(self, gaps: list[Gap], part: Part, weight: float, bounds: set[Bound]) -> None:
        for start, end in gaps:
            if part in ("between", "data") and end <= self._begins:  # the first run's set-up
                self._enter([(start, end)], "setup", 1, set())
                self._add(Entry(start, end, part, max(0.0, weight - 1)), bounds)
            else:
                self._add(Entry(start, end, part, weight), bounds)

    def _add(self, entry: Entry, bounds: set[Bound]) -> None:
        if entry.weight and entry.end > entry.start:
            self.entries.append(entry)
            self.seconds[entry.part] += entry.weight * (entry.end - entry.start)
            self.bounds[entry.part] |= bounds

    def _book_run(self, root: Node, origin: float) -> None:
        ends = max(node.span.end for node in root.children if node.holds_steps)
        is_job = self.projection.scope == "job"
        for gap in _gaps(origin, root.span.end, root.children):
            self._enter([gap], "after" if gap[0] >= ends else "between", is_job or gap[0] >= ends, set())
        for node in root.children:
            if node.holds_steps or (is_job and (node.span.trained or node.span.start > self._begins)):
                self._book(node, "between", set())
            else:
                self._book(node, "setup" if node.span.start < self._begins else "after", set())

    def _book(self, node: Node, around: Part, bounds: set[Bound]) -> None:
        if node.span.kind == "probe":
            return
        part, bounds = self._part_of(node, around), bounds | self._bounds_of(node)
        if part != around and part in ("evaluation", "saving") and (part == "saving" or node.span.forward_seconds):
            self.times[part] += node.weight
        if part == "saving" != around:
            self.saves.append(node)
        by_round = _by_round(node)
        self._enter(_outside_rounds(node, by_round[None]), "data" if node.is_step else part, node.weight, bounds)
        for index, (each, weight) in enumerate(zip(node.span.rounds, node.round_weights, strict=True)):
            gaps = _gaps(each.start, each.end, by_round[index])
            if node.is_step and each.start < self.projection.training_start:
                self._enter(gaps, "setup", 1, set())
                continue
            self._enter(gaps, part, weight, bounds)
            if part == "between":
                forward = each.forward_seconds - sum(child.span.forward_seconds for child in by_round[index])
                late = sum(end - start for start, end in gaps if end > self._begins)
                self.inline_evaluation += weight * max(0.0, min(forward, late))
        for child in node.children:
            self._book(child, part, bounds)

    def _part_of(self, node: Node, around: Part) -> Part:
        kind = node.span.kind
        if node.holds_steps:
            return "steps" if node.is_step else "between"
        if around in ("setup", "after") or (around == "steps" and node not in self.projection.chores):
            return around
        if kind == "saving":
            return "saving"
        if node.span.trained:
            return "other training"
        if around == "other training" and kind == "loop":
            return around
        if kind == "evaluation" or node.span.forward_seconds or around == "evaluation":
            return "evaluation"
        return "periodic" if around == "steps" else around

    def _bounds_of(self, node: Node) -> set[Bound]:
        span, bounds = node.span, set[Bound]()
        # Within one epoch or one step, it is of no account how long the loops around it go on.
        if node.holds_steps and self.projection.scope != "job" and not (node.is_step and node.weight):
            return bounds
        if node.is_open_ended or node in self.projection.unscheduled or (span.was_cut and span.kind != "loop"):
            bounds.add("at least")
        elif span.is_optional and span.kind == "loop" and span.was_cut:
            bounds.add("at most")
        if node in self.projection.overcounted or (span.is_optional and span.kind != "loop" and node.weight > 1):
            bounds.add("at most")
        return bounds

    def _book_slow_starts(self) -> None:
        """What the first steps of a pass take beyond steady ones: warm-up once, and a loader's start each time."""
        plan, passes = self.projection.plan, self.projection.passes
        fetch = fmean(each.data_seconds for node in passes for each in node.span.rounds[1:] or node.span.rounds)
        for node in passes:
            for index, each in enumerate(node.span.rounds[: WARM_UP_STEPS if node is passes[0] else 1]):
                chores = [child for child in node.children if child.round == index and child in self.projection.chores]
                gaps = _gaps(each.start, each.end, chores)
                seconds = sum(end - start for start, end in gaps)
                excess = seconds - plan.step_seconds
                if excess <= 0 or each.start in self.projection.steady or each.start < self.projection.training_start:
                    continue
                if node is passes[0]:
                    self._enter(gaps, "setup", excess / seconds, set())
                if not index:
                    waited = max(0.0, min(excess, each.data_seconds - fetch))
                    self.seconds["data"] += waited * max(0.0, node.weight - (node is passes[0]))


def _by_round(node: Node) -> defaultdict[int | None, list[Node]]:
    children = defaultdict[int | None, list[Node]](list)
    for child in node.children:
        children[child.round].append(child)
    return children


def _outside_rounds(node: Node, children: list[Node]) -> list[Gap]:
    """Before the first and after the last. The time between two is the scout's own."""
    span = node.span
    if not span.rounds:
        return _gaps(span.start, span.end, children)
    return _gaps(span.start, span.rounds[0].start, children) + _gaps(span.rounds[-1].end, span.end, children)


def _gaps(start: float, end: float, children: list[Node]) -> list[Gap]:
    """The stretches from `start` to `end` that none of the children covers."""
    gaps = []
    for child in children:
        if start <= child.span.start < end:
            gaps.append((start, child.span.start))
            start = child.span.end
    return [(first, last) for first, last in [*gaps, (start, end)] if last > first]
