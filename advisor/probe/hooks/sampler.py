"""Looks at the user's stack a few times a second, which tells where time goes without slowing anything."""

import _thread
import sys
import threading
from collections.abc import Callable
from time import perf_counter, sleep
from types import FrameType

from .sites import Sites

INTERVAL_SECONDS = 0.02

Stack = tuple[tuple[str, int], ...]
"""The user's files and lines, outermost first."""


class Sampler:
    def __init__(self, sites: Sites, book: Callable[[Stack, float], None]) -> None:
        """`book` is given the main thread's stack, and the seconds since it was last called."""
        self.sites, self.book = sites, book
        self._since, self._thread = perf_counter(), threading.get_ident()
        self._is_running, self._lock = True, threading.Lock()
        _thread.start_new_thread(self._run, ())  # so that the script does not find it among its own threads

    def sample(self) -> None:
        with self._lock:
            now = perf_counter()
            if self._is_running:
                self.book(self._stack(sys._current_frames().get(self._thread)), now - self._since)
            self._since = now

    def stop(self) -> None:
        self._is_running = False

    def _run(self) -> None:
        while self._is_running:
            sleep(INTERVAL_SECONDS)
            self.sample()

    def _stack(self, frame: FrameType | None) -> Stack:
        lines = []
        while frame:
            if file := self.sites.user_file(frame.f_code.co_filename):
                lines.append((file, frame.f_lineno or 0))
            frame = frame.f_back
        return tuple(reversed(lines))
