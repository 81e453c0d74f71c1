"""Weighs the scout's spans so that they add up to the whole job, or else to one epoch or one step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from advisor.features.spans import Node, tree_of
from advisor.model.scouting import LIBRARY_LOOP, Iteration, Plan, Scouting
from advisor.model.timeline import Period, Round, Span, Timeline


class Projection:
    def __init__(self, scouting: Scouting, timeline: Timeline, plan: Plan) -> None:
        self.plan, iterations = plan, scouting.loops[plan.step].iterations
        if plan.step == LIBRARY_LOOP:
            timeline = _with_library_loop(timeline, iterations, is_whole=scouting.ended == "completed")
        self.root = tree_of(timeline, plan.step, plan.kind != "inference")
        self.passes = [node for node in self.root.walk() if node.is_step]
        self.training_start = iterations[0].start
        """Steps before it did not train, as while a replay buffer fills."""
        self.steady = {step.start for step in plan.steady}
        self.scope: Literal["job", "epoch", "step"] = "step"
        self.steps = 1
        self.chores: set[Node] = set()
        """Those that interrupt a step."""
        self.unscheduled: set[Node] = set()
        """Chores of which we cannot tell how often they come."""
        self.overcounted: set[Node] = set()
        self.unseen: list[tuple[Period, float]] = []
        """Chores that never ran, and how often they come."""
        self._choose_scope()
        self._weigh_steps()
        self._weigh_chores(timeline.periods)

    def _choose_scope(self) -> None:
        if self.plan.job_steps:
            idle = sum(each.start < self.training_start for node in self.passes for each in node.span.rounds)
            self.scope, self.steps = "job", max(1, self.plan.job_steps - idle)
            return
        for node in self.root.children:
            node.weigh(0 if node.holds_steps else 1)
        epochs = [node for node in self.root.walk() if node.holds_steps and node.span.key == self.plan.epoch]
        if epochs and self.plan.steps_per_epoch:
            typical = epochs[0].typical_rounds()
            epochs[0].weigh(0, [(index in typical) / len(typical) for index in range(len(epochs[0].span.rounds))])
            self.scope, self.steps = "epoch", round(sum(node.weight * node.length for node in self.passes)) or 1

    def _weigh_steps(self) -> None:
        """The steady steps stand for all, so that a step takes as long here as elsewhere in the report."""
        rounds = sum(len(node.span.rounds) for node in self.passes)
        for node in self.passes:
            each = self.steps / len(self.steady)
            node.weigh(node.weight, [each * (step.start in self.steady) for step in node.span.rounds])
        for visits in _by_key(child for node in self.passes for child in _within_step(node)).values():
            is_rare = len({(visit.parent, visit.round) for visit in visits}) < rounds / 2
            if visits[0].span.kind == "loop" and not is_rare:
                continue
            self.chores.update(visits)
            is_known = len(visits) > 1 or self.steps <= rounds
            for visit in visits:
                visit.weigh(self.steps / rounds if is_known else 1)
            self.unscheduled.update([] if len(visits) > 1 or not self._was_shortened(self.passes) else visits)

    def _weigh_chores(self, periods: list[Period]) -> None:
        nodes = _by_key(self.root.walk())
        for node in self.root.walk():
            if node.span.was_forced and node.weight:
                node.weigh(0)
        # Outer ones first, since to weigh a chore is to weigh all within it.
        for period in sorted(periods, key=lambda each: -max((node.seconds for node in nodes[each.key]), default=0)):
            visits, passes = list(filter(_tells_its_cost, nodes[period.key])), nodes[period.loop]
            if any(visit.span.trained for visit in visits) or not self._was_shortened(passes):
                continue
            if period.loop == self.plan.step:
                passes = self.passes
            times = self._times(period, passes)
            self.unscheduled.difference_update(visits)
            self.overcounted.update(visits if period.passed_over > len(passes) else ())
            if not visits and times:
                self.unseen.append((period, times))
            # The first run is cold, so it stands for itself where there are others.
            first = times / max(1, len(visits)) if len(visits) < 2 or times < len(visits) else 1
            for index, visit in enumerate(visits):
                visit.weigh((times - first) / (len(visits) - 1) if index else first)

    def _was_shortened(self, passes: list[Node]) -> bool:
        is_cut = any(each.span.was_cut for node in passes for each in node.lineage())
        return bool(passes) and (is_cut or self.scope != "job")

    def _times(self, period: Period, passes: list[Node]) -> float:
        if period.times_in_pass is not None:
            return sum(period.times_in_pass * sum(node.round_weights) / node.length for node in passes)
        iterations = sum(sum(node.round_weights) for node in passes)
        if period.restarts and any(node.weight for node in passes):
            return sum(node.weight * _times_due(period, node.length) for node in passes)
        if self.scope == "job":
            return _times_due(period, round(iterations))
        return iterations * min(1, period.slope / period.every)


def _tells_its_cost(visit: Node) -> bool:
    """Not a rehearsal that failed before it came to any work."""
    return not (visit.span.was_forced and visit.span.has_failed) or bool(visit.span.forward_seconds or visit.children)


def _times_due(period: Period, iterations: int) -> int:
    checks, ahead = iterations - period.unchecked, period.remainder - period.first
    if period.slope == int(period.slope):
        common = math.gcd(int(period.slope), period.every)
        gap = period.every // common
        first = ahead // common * pow(int(period.slope) // common, -1, gap) % gap
        due = 0 if ahead % common else math.ceil((checks - first) / gap)
    else:
        due = math.ceil((period.slope * checks - ahead % period.every) / period.every)
    return max(0, due - bool(period.passed_over))


def _within_step(node: Node) -> Iterator[Node]:
    """The outermost spans that do not train."""
    for child in node.children:
        if child.span.trained:
            yield from _within_step(child)
        else:
            yield child


def _by_key(nodes: Iterator[Node]) -> defaultdict[str, list[Node]]:
    grouped = defaultdict[str, list[Node]](list)
    for node in nodes:
        grouped[node.span.key].append(node)
    return grouped


def _with_library_loop(timeline: Timeline, steps: list[Iteration], is_whole: bool) -> Timeline:
    """A loop in installed code shows only its updates, and whatever comes between two of them is part of a step."""
    ends = [*(step.start for step in steps[1:]), steps[-1].start + steps[-1].seconds]
    rounds = [Round(step.start, end, step.phases["data"], 0) for step, end in zip(steps, ends, strict=True)]
    start, end = rounds[0].start, rounds[-1].end
    loop = Span(key=LIBRARY_LOOP, kind="loop", start=start, end=end, rounds=rounds, trained=True, was_cut=not is_whole)
    apart = [span for span in timeline.spans if span.end <= start or span.start >= end]
    return timeline.model_copy(update={"spans": [*apart, loop], "periods": []})
