"""The scout's spans as a tree, in which each has a weight: how many like it the whole job has."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from advisor.model.timeline import Span, Timeline


@dataclass(eq=False)
class Node:
    span: Span
    parent: "Node | None" = None
    round: int | None = None
    """The iteration of its parent in which it lies."""
    children: list["Node"] = field(default_factory=list)
    is_step: bool = False
    holds_steps: bool = False
    """It is a pass of the step loop, or has one within it."""
    weight: float = 1
    round_weights: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.span.end - self.span.start

    @property
    def is_open_ended(self) -> bool:
        return self.span.kind == "loop" and self.span.was_cut and not self.span.length

    @property
    def length(self) -> int:
        return max(self.span.length or 0, len(self.span.rounds))

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def lineage(self) -> Iterator["Node"]:
        """Itself, and then outwards."""
        yield self
        if self.parent:
            yield from self.parent.lineage()

    def typical_rounds(self) -> range:
        """Those that stand for the skipped ones: not the first, which is cold, nor one that the scout's end cut off."""
        rounds = self.span.rounds
        first = next((child.round or 0 for child in self.children if child.holds_steps), 0)
        end = len(rounds) - (self.was_interrupted and len(rounds) - first > 1)
        return range(first + (end - first > 1), end)

    @property
    def was_interrupted(self) -> bool:
        return self.span.is_running and any(child.span.is_running for child in self.children)

    def weigh(self, weight: float, round_weights: list[float] | None = None) -> None:
        self.weight = weight
        if round_weights is None:
            typical, skipped = self.typical_rounds(), self.length - len(self.span.rounds)
            more = skipped / max(1, len(typical))
            round_weights = [weight * (1 + more * (index in typical)) for index in range(len(self.span.rounds))]
        self.round_weights = round_weights
        for child in self.children:
            child.weigh(weight if child.round is None else round_weights[child.round])


def tree_of(timeline: Timeline, step: str, trains: bool) -> Node:
    """The root is the whole run. `trains` tells whether a pass of the step loop counts only if it trained."""
    root = top = Node(Span(key="", kind="loop", start=0, end=timeline.end))
    # Spans are listed as they ended, so of two with the same times the later one is the outer.
    for _, span in sorted(enumerate(timeline.spans), key=lambda pair: (pair[1].start, -pair[1].end, -pair[0])):
        while top.parent and span.end > top.span.end:
            top = top.parent
        node = Node(span, top, _round_at(top.span, span), is_step=span.key == step and (span.trained or not trains))
        top.children.append(node)
        if node.is_step and any(each.is_step or each.span.was_forced for each in top.lineage()):
            node.is_step = False
        for each in node.lineage() if node.is_step else ():
            each.holds_steps = True
        top = node
    root.weigh(1)
    return root


def _round_at(loop: Span, inner: Span) -> int | None:
    index = bisect_right(loop.rounds, inner.start, key=lambda each: each.start) - 1
    return index if index >= 0 and inner.end <= loop.rounds[index].end else None
