"""Shares each part of the job out among the user's lines, by samples of the stack."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping

from advisor.features.ledger.books import Books
from advisor.model.ledger import LedgerLine, Part
from advisor.model.scouting import Scouting
from advisor.model.timeline import Sample, Timeline

Place = tuple[str, int]

MOST_LINES = 3
SMALLEST_SHARE = 0.05
FEWEST_SAMPLED_SECONDS = 0.05
"""A line that was seen only once or twice may have been met by chance."""


class LineShares:
    def __init__(
        self,
        books: Books,
        scouting: Scouting,
        timeline: Timeline,
        data_lines: Collection[Place],
        causes: Mapping[Place, float],
    ) -> None:
        """A step is waiting for data while one of `data_lines` is running. `causes` share out its backward pass."""
        self._weighed: defaultdict[Part, defaultdict[Place | None, float]] = defaultdict(lambda: defaultdict(float))
        self._sampled: defaultdict[tuple[Part, Place | None], float] = defaultdict(float)
        samples, stacks = _with_set_up(scouting, timeline)
        times = [sample.time for sample in samples]
        for entry in (each for each in books.entries if each.part != "saving"):
            for sample in samples[bisect_left(times, entry.start) : bisect_left(times, entry.end)]:
                part, stack = entry.part, stacks[sample.stack]
                if part == "steps" and (sample.phase == "data" or any(place in data_lines for place in stack)):
                    part = "data"
                elif part == "between" and sample.phase in ("forward", "loss"):
                    part = "evaluation"
                moved = causes if part == "steps" and sample.phase == "backward" else {}
                for place, share in [*moved.items(), (stack[-1] if stack else None, 1 - sum(moved.values()))]:
                    self._add(part, place, share * entry.weight * sample.seconds, share * sample.seconds)
        for node in books.saves:  # these have been timed
            place = (node.span.site.file, node.span.site.line) if node.span.site else None
            self._add("saving", place, node.weight * node.seconds, FEWEST_SAMPLED_SECONDS)

    def _add(self, part: Part, place: Place | None, weighed: float, sampled: float) -> None:
        self._weighed[part][place] += weighed
        self._sampled[part, place] += sampled

    def dearest(self, part: Part, seconds: float) -> list[LedgerLine]:
        weighed = self._weighed[part]
        scale = seconds / max(seconds, sum(weighed.values()), 1e-12)
        lines = [
            LedgerLine(file=place[0], line=place[1], seconds=scale * each)
            for place, each in sorted(weighed.items(), key=lambda pair: -pair[1])
            if place
            and scale * each > SMALLEST_SHARE * seconds
            and self._sampled[part, place] >= FEWEST_SAMPLED_SECONDS
        ]
        return lines[:MOST_LINES]


def _with_set_up(scouting: Scouting, timeline: Timeline) -> tuple[list[Sample], list[list[Place]]]:
    samples, stacks, end = [], list(timeline.stacks), timeline.first_work
    for stretch in reversed(scouting.setup):
        samples.append(Sample(end - stretch.seconds / 2, stretch.seconds, len(stacks), ""))
        stacks.append([(site.file, site.line) for site in stretch.stack])
        end -= stretch.seconds
    return [*reversed(samples), *timeline.samples], stacks
