"""Divides the forward and backward passes among a few parts of the model, with its repeated layers taken together."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from advisor.model.profile import ModuleTime
from advisor.model.report import Report
from advisor_reports import formats

MOST_PARTS = 10
LARGEST_WHOLE_SHARE = 0.15
"""Of the two passes. A dearer module is shown as its children, while there is room."""
SMALLEST_SHARE = 0.02
OUTSIDE = "Other modules, and work outside them"

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class Part:
    name: str
    kind: str
    forward_ms: float
    backward_ms: float
    is_rest: bool = False
    """Without those of its children that are parts of their own."""

    @property
    def ms(self) -> float:
        return self.forward_ms + self.backward_ms


@dataclass
class _Group:
    """Modules of one type, whose names differ only in their numbers."""

    members: list[ModuleTime] = field(default_factory=list)
    children: defaultdict[tuple[str, str], "_Group"] = field(default_factory=lambda: defaultdict(_Group))

    def whole(self) -> Part:
        first, count = self.members[0], len(self.members)
        return Part(
            _pattern([each.name for each in self.members]),
            first.type if count == 1 else f"{count} {formats.TIMES} {first.type}",
            sum(each.forward_ms for each in self.members),
            sum(each.backward_ms or 0 for each in self.members),
        )

    def notable_children(self, least_ms: float) -> list["_Group"]:
        notable = (child for child in self.children.values() if child.whole().ms >= least_ms)
        return sorted(notable, key=lambda child: -child.whole().ms)


def parts_of(report: Report) -> list[Part]:
    """The dearest first, and then the rest, which has no name. They add up to the two passes."""
    phases, modules = report.profile.phases, report.profile.modules
    # Older reports have the times of a profiled forward pass, which are on another scale.
    if report.crash or not phases or not modules or not report.profile.arithmetic:
        return []
    passes = Part("", OUTSIDE, phases.forward_ms, phases.backward_ms)
    least_ms = SMALLEST_SHARE * passes.ms
    whole, divided = _tree(modules).notable_children(least_ms)[:MOST_PARTS], list[Part]()
    while dear := [each for each in whole if each.whole().ms > LARGEST_WHOLE_SHARE * passes.ms]:
        group = max(dear, key=lambda each: each.whole().ms)
        whole = [each for each in whole if each is not group]
        children = group.notable_children(least_ms)
        rest = _without(group.whole(), [child.whole() for child in children])
        if not children or len(whole) + len(divided) + len(children) + (rest.ms >= least_ms) > MOST_PARTS:
            divided.append(group.whole())
            continue
        whole += children
        if rest.ms >= least_ms:
            divided.append(replace(rest, is_rest=True))
    named = sorted([*divided, *(each.whole() for each in whole)], key=lambda part: -part.ms)
    return [*named, _without(passes, named)] if named and passes.ms else []


def _tree(modules: list[ModuleTime]) -> _Group:
    """A container such as a `ModuleList` is never called, so its modules belong to the one above it."""
    root, groups = _Group(), dict[str, _Group]()
    for module in sorted(modules, key=lambda each: each.name.count(".")):
        above = module.name.rpartition(".")[0]
        while above and above not in groups:
            above = above.rpartition(".")[0]
        group = groups[module.name] = groups.get(above, root).children[_INDEX.sub("*", module.name), module.type]
        group.members.append(module)
    return root


def _pattern(names: list[str]) -> str:
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(pieces[0] if len(set(pieces)) == 1 else "*" for pieces in columns)


def _without(part: Part, others: list[Part]) -> Part:
    forward_ms = max(0.0, part.forward_ms - sum(each.forward_ms for each in others))
    return Part(part.name, part.kind, forward_ms, max(0.0, part.backward_ms - sum(each.backward_ms for each in others)))
