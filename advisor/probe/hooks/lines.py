"""Follows the user's lines: which ones ran, and for how long."""

import inspect
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

from ...model.recording import TimedLine
from . import machine
from .imports import when_imported
from .loops import Loops
from .sites import Sites

MOST_UNTIMED_CALLS = 300
MOST_UNTIMED_LINES = 20_000
OUTER_FRAMES = 2
"""The module and its `main`, whose every line is noted."""
MOST_LIBRARY_CALLS = 5000
DATA_LIBRARIES = ("numpy", "pandas", "scipy", "sklearn", "networkx", "nltk", "PIL", "json", "yaml", "xml")
"""They can make millions of Python calls to read one file. Unlike a trainer, they do not run the user's set-up."""

Line = tuple[str, int]


class LineTracer:
    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.ran: set[Line] = set()
        self.bucket: str | None = None
        """Where time is booked. None only notes which lines run."""
        self.on_line: Callable[[Line | None], None] | None = None
        self.on_return: Callable[[FrameType, Any], None] | None = None
        self.on_untimed_return: Callable[[FrameType, Any], None] | None = None
        self.waits_for: list[int] = []
        """GPUs to wait for after each timed line, or their work would be booked to whichever line waits next."""
        self.times: defaultdict[tuple[str, Line], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
        self._calls: Counter[int] = Counter()
        self._open: list[tuple[FrameType, Line]] = []
        self._outer: list[FrameType] = []
        self._lines: Counter[int] = Counter()
        self._since = 0.0
        self._library_calls = 0
        self._resumption: Any = None
        when_imported("torch._dynamo.callback", _sit_out_compiling)

    def start(self) -> None:
        self._cancel_resumption()
        sys.settrace(self._call)
        frames = list(self.sites.frames())[::-1]
        self._open = [(frame, self._line_of(frame)) for frame in frames]
        for frame in frames:
            if id(frame.f_code) not in self.sites.outdated:
                frame.f_trace, frame.f_trace_lines = self._event, True
        self._outer = frames[:OUTER_FRAMES]
        self._since = perf_counter()

    def rest_with(self, loops: Loops) -> None:
        """Any tracing at all would make a long loop of the set-up several times slower."""

        def switch(is_dozing: bool) -> None:
            if loops.is_setting_up:
                sys.settrace(None if is_dozing else self._call)
            else:
                self.start()

        loops.on_doze.append(switch)

    def stop(self) -> None:
        self._book()
        self._cancel_resumption()
        sys.settrace(None)
        self._open = []

    def book_to(self, bucket: str | None) -> None:
        self._book()
        self.bucket = bucket
        self.start()

    def _line_of(self, frame: FrameType) -> Line:
        return self.sites.user_file(frame.f_code.co_filename) or "", frame.f_lineno or 0

    def _call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if not (self.sites.files.get(code.co_filename, True) and self.sites.user_file(code.co_filename)):
            self._library_calls += 1
            if self._library_calls > MOST_LIBRARY_CALLS:
                self._sit_out_library(frame)
            return None
        self._library_calls = 0
        if id(code) in self.sites.outdated:
            return None
        if not self.bucket:
            self._calls[id(code)] += 1
            return self._event if self._calls[id(code)] < MOST_UNTIMED_CALLS else None
        self._book()
        self._open.append((frame, self._line_of(frame)))
        return self._event

    def _sit_out_library(self, frame: FrameType) -> None:
        """Stop tracing until the call into a data library returns, since it would run several times slower."""
        self._library_calls, outermost = 0, None
        caller: FrameType | None = frame
        while caller and str(caller.f_globals.get("__name__")).partition(".")[0] in DATA_LIBRARIES:
            if caller.f_code.co_name == "<module>":  # a stored ImportError may keep an import's frames for good
                return
            outermost, caller = caller, caller.f_back
        if outermost and not outermost.f_code.co_flags & inspect.CO_GENERATOR and not self._resumption:
            outermost.f_trace = marker = lambda *_: None  # freed with the frame, which tells us of the return
            self._resumption = weakref.finalize(marker, self._resume)
            sys.settrace(None)

    def _resume(self) -> None:
        self._resumption = None
        sys.settrace(self._call)

    def _cancel_resumption(self) -> None:
        if self._resumption:
            self._resumption.detach()
            self._resumption = None

    def _event(self, frame: FrameType, event: str, argument: Any) -> Any:
        line = self._line_of(frame)
        if event == "line":
            self.ran.add(line)
            if not self.bucket and self._is_grinding(frame):
                frame.f_trace_lines = False
        elif event == "return" and not self.bucket and self.on_untimed_return:
            self.on_untimed_return(frame, argument)
        if self.bucket and self._open and self._open[-1][0] is frame:
            self._book()
            if event == "line":
                self._open[-1] = frame, line
                self.times[self.bucket, line][0] += 1
            elif event == "return":
                self._open.pop()
                if self.on_return:
                    self.on_return(frame, argument)
            if self.on_line:
                self.on_line(self._open[-1][1] if self._open else None)
            self._since = perf_counter()
        return self._event

    def _is_grinding(self, frame: FrameType) -> bool:
        """A helper deep in a long loop, such as a tokenizer, which tracing would slow several times over."""
        self._lines[id(frame.f_code)] += 1
        if self._lines[id(frame.f_code)] < MOST_UNTIMED_LINES or frame in self._outer:
            return False
        self._outer = list(self.sites.frames())[::-1][:OUTER_FRAMES]
        return frame not in self._outer

    def _book(self) -> None:
        if self.waits_for:
            machine.wait_for(self.waits_for)
        seconds = perf_counter() - self._since
        if self.bucket and self._open:
            self.times[self.bucket, self._open[-1][1]][1] += seconds
            for line in {line for _, line in self._open}:
                self.times[self.bucket, line][2] += seconds
        self._since = perf_counter()

    def timed(self, bucket: str) -> list[TimedLine]:
        return [
            TimedLine(file=file, line=line, hits=int(hits), own_seconds=own, seconds=total)
            for (name, (file, line)), (hits, own, total) in self.times.items()
            if name == bucket
        ]

    def executed(self) -> dict[str, list[int]]:
        files: defaultdict[str, list[int]] = defaultdict(list)
        for file, line in sorted(self.ran):
            files[file].append(line)
        return files


def _sit_out_compiling(callbacks: Any) -> None:
    """torch's compiler is written in Python, and tracing would double its time."""
    tracers: list[Any] = []

    def pause(*_: Any) -> None:
        tracers.append(sys.gettrace())
        sys.settrace(None)

    callbacks.on_compile_start(pause)
    callbacks.on_compile_end(lambda *_: sys.settrace(tracers.pop()) if tracers else None)
