"""Notes which of the user's lines run, in every process of a run, and reads the conditions on them."""

import ast
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..hooks.lines import Line, LineTracer
from ..hooks.sites import Sites
from ..hooks.work import Event, Listener
from .accumulators import fetches
from .conditions import Condition, conditions_by_line

MOST_RECENT = 8


class LineCoverage(LineTracer):
    def __init__(self, sites: Sites, changed: dict[str, list[int]]) -> None:
        super().__init__(sites)
        self.path = os.path.join(sites.spec.folder, "lines")
        self.changed = {(file, line) for file, lines in changed.items() for line in lines}
        self.recent: dict[Line, None] = {}
        """The changed lines that ran, the latest last."""
        self.on_condition: Callable[[Condition, float, Any], None] = lambda *_: None
        self.fetching: dict[Line, str] = {}
        self.fetched: Counter[str] = Counter()
        """How often the lines that call `next` have done so, by the iterator's name."""
        self._conditions: dict[Line, list[Condition]] = {}
        self._read: set[Condition] = set()
        self._awaited: dict[Any, set[Line]] = {}
        self._owner = os.getpid(), threading.get_ident()
        self._log = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)  # a loader's workers inherit it
        threading.settrace(self._call)

    def learn(self, file: str, tree: ast.AST) -> None:
        self._conditions |= {(file, line): found for line, found in conditions_by_line(file, tree).items()}
        self.fetching |= {(file, line): name for line, name in fetches(tree).items()}

    def begin_step(self) -> None:
        """Code that ran too often to be traced may take another branch now."""
        for condition in self._read:
            condition.readings = 0
        for counts in (self._calls, self._lines, self._read):
            counts.clear()
        self.start()

    def sit_out(self, listeners: list[Listener]) -> None:
        """The probe's own work is slow when it is traced."""
        tracers = []

        def pause(_: Event) -> None:
            tracers.append(sys.gettrace())
            sys.settrace(None)

        listeners[:] = [pause, *listeners, lambda _: sys.settrace(tracers.pop())]

    def is_unexplored(self, condition: Condition) -> bool:
        return any((condition.file, line) not in self.ran for line in condition.guarded)

    def latest(self) -> list[Line]:
        return list(self.recent)[-MOST_RECENT:]

    def _call(self, frame: FrameType, event: str, argument: Any) -> Any:
        tracer = LineTracer._call(self, frame, event, argument)
        if tracer or self._library_calls or id(frame.f_code) in self.sites.outdated:
            return tracer
        return self._event if self.sites.files.get(frame.f_code.co_filename) and self._awaits(frame) else None

    def _is_grinding(self, frame: FrameType) -> bool:
        return super()._is_grinding(frame) and not self._awaits(frame)

    def _awaits(self, frame: FrameType) -> bool:
        """Whether its function has a changed line that has not run yet."""
        code, file = frame.f_code, self._line_of(frame)[0]
        if (file, code) not in self._awaited:
            lines = {(file, line or 0) for _, _, line in code.co_lines() if line != code.co_firstlineno}
            self._awaited[file, code] = self.changed & lines
        return not self._awaited[file, code] <= self.ran

    def _event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            line = self._line_of(frame)
            if line not in self.ran:
                self.ran.add(line)
                os.write(self._log, os.fsencode(f"{line[1]} {line[0]}\n"))
            if line in self.changed:
                self.recent[line] = self.recent.pop(line, None)
            if line in self.fetching:
                self.fetched[self.fetching[line]] += 1
            if line in self._conditions and self._owner == (os.getpid(), threading.get_ident()):
                self._read_conditions(self._conditions[line], frame)
            if self._is_grinding(frame):
                frame.f_trace_lines = False
        return self._event

    def _read_conditions(self, conditions: list[Condition], frame: FrameType) -> None:
        self._read.update(conditions)
        for condition in conditions:
            if sides := condition.read(frame):
                self.on_condition(condition, *sides)

    def executed(self) -> dict[str, list[int]]:
        files: defaultdict[str, set[int]] = defaultdict(set)
        with open(self.path, "rb") as log:
            for line, _, file in (os.fsdecode(row).rstrip("\n").partition(" ") for row in log):
                files[file].add(int(line))
        return {file: sorted(lines) for file, lines in files.items()}
