"""Chooses where a snapshot is taken: as soon as the slow part of the set-up is over."""

import ast
import functools
from dataclasses import dataclass
from pathlib import Path

from advisor.model.base import Site
from advisor.model.scouting import Scouting
from advisor.probe.orders import ForkPoint
from advisor.probe.snapshot.point import Place, places_in

WORTH_A_SNAPSHOT_SECONDS = 3
IMPORTS_LAZILY = {"transformers"}
SPARED_SECONDS, SPARED_SHARE = 0.5, 0.03
"""What is left for each fork to repeat. An earlier point comes before more of the lines that fixes edit."""


@dataclass(frozen=True)
class LateFork:
    point: ForkPoint
    line: int
    start_seconds: float
    """From there to the first step."""


def late_fork(scouting: Scouting, root: Path, preloads_imports: bool) -> LateFork | None:
    """None if the set-up is quick, or has no statement that it can be stopped after."""
    if not scouting.setup:
        return None
    files, first_work = _Files(root), scouting.setup[-1].stack
    preloaded = {name.partition(".")[0] for name in scouting.packages if preloads_imports} - IMPORTS_LAZILY
    elapsed = repeated = 0.0
    passed: dict[tuple[ForkPoint, int], tuple[float, float]] = {}
    for stretch in scouting.setup:
        found = files.point_after(stretch.stack, first_work)
        if not stretch.can_fork:
            passed = {each: seconds for each, seconds in passed.items() if each != found}
            break
        elapsed += stretch.seconds
        repeated += 0 if files.only_imports(stretch.stack, preloaded) else stretch.seconds
        if found:
            passed[found] = repeated, elapsed
    most = max((saved for saved, _ in passed.values()), default=0)
    if most < WORTH_A_SNAPSHOT_SECONDS:
        return None
    enough = most - max(SPARED_SECONDS, SPARED_SHARE * most)
    found = next(each for each, (saved, _) in passed.items() if saved >= enough)
    return LateFork(*found, max(0.0, scouting.setup_seconds - passed[found][1]))


class _Files:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._tree, self._places = functools.cache(self._parse), functools.cache(self._find_places)
        self._imports, self._loops = functools.cache(self._lines_of_imports), functools.cache(self._lines_of_loops)

    def point_after(self, stack: list[Site], first_work: list[Site]) -> tuple[ForkPoint, int] | None:
        """The statement under way in the innermost frame that also leads to the first work, with its last line."""
        for here, there in zip(stack, first_work, strict=False):
            if here.file != there.file:
                return None
            if here.line != there.line:
                return self._between(here, there)
            if here.line in self._loops(here.file):  # its earlier iterations would go uncounted
                return None
        return None

    def only_imports(self, stack: list[Site], packages: set[str]) -> bool:
        return not stack or self._imports(stack[-1].file).get(stack[-1].line, {""}) <= packages

    def _between(self, here: Site, there: Site) -> tuple[ForkPoint, int] | None:
        holding = (each for each in self._places(here.file) if here.line in _lines(each[1].statement))
        point, place = min(holding, key=lambda each: len(_lines(each[1].statement)), default=(None, None))
        if not point or not place or there.line <= _lines(place.statement)[-1]:
            return None
        is_in_scope = isinstance(place.scope, ast.Module) or there.line in _lines(place.scope)
        return (point, _lines(place.statement)[-1]) if is_in_scope else None

    def _parse(self, file: str) -> ast.Module:
        return ast.parse((self._root / file).read_bytes() if file.endswith(".py") else "")

    def _find_places(self, file: str) -> list[tuple[ForkPoint, Place]]:
        return [
            (ForkPoint(file, scope, ast.unparse(place.statement), number), place)
            for scope, number, place in places_in(self._tree(file))
        ]

    def _lines_of_imports(self, file: str) -> dict[int, set[str]]:
        imports = (node for node in ast.walk(self._tree(file)) if isinstance(node, ast.Import | ast.ImportFrom))
        return {line: _packages(node) for node in imports for line in _lines(node)}

    def _lines_of_loops(self, file: str) -> set[int]:
        loops = (node for node in ast.walk(self._tree(file)) if isinstance(node, ast.For | ast.While))
        return {line for node in loops for line in _lines(node)}


def _packages(node: ast.Import | ast.ImportFrom) -> set[str]:
    names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
    return {name.partition(".")[0] for name in names}


def _lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
