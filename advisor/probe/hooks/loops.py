"""Follows the script's loops as they run, and lets an observer end one early."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from time import perf_counter
from typing import Any

from ...model.scouting import LIBRARY_LOOP, Outcome
from ..faults import safely
from .instrument import HOOK

IDLE_ITERATIONS = 1000
"""After these, a loop of the set-up is left to run at its own speed."""


class Pass:
    """One execution of a loop."""

    __slots__ = ("done", "fetch_seconds", "is_dozing", "key", "notes", "sources", "was_cut")

    def __init__(self, key: str, *sources: Any) -> None:
        self.key, self.sources = key, sources
        self.done = 0
        self.fetch_seconds = 0.0
        self.was_cut = self.is_dozing = False
        self.notes: Any = None

    def length(self) -> int | None:
        """How many iterations it would make, where the iterable tells."""
        if not self.sources:
            return None
        iterable, iterator = self.sources
        return _size(iterable) or _length_behind(iterator, self.done, depth=4)


class Observer:
    """What a run's mode is told. Every method is optional."""

    lets_loops_doze = False
    """Whether it can do without most iterations of a long loop that comes before any work."""

    def enter(self, current: Pass) -> None:
        pass

    def proceed(self, current: Pass) -> bool:
        """Called before each fetch of an item, the one that finds the end included. False ends the loop."""
        return True

    def leave(self, current: Pass) -> None:
        pass

    def close(self, ended: str) -> None:
        """The run is over, and its result will be asked for."""

    def result(self) -> Outcome:
        return Outcome()


class _LeadIn(Observer):
    def __init__(self, until: str, beat: Callable[[], None]) -> None:
        self.until, self.beat = until, beat

    def proceed(self, current: Pass) -> bool:
        self.beat()
        return True


class Loops:
    def __init__(self, followed: Container[str] | None = None) -> None:
        """The observer hears of the `followed` loops only, or of all."""
        self.followed = followed
        self.is_setting_up = True
        self.on_doze: list[Callable[[bool], None]] = []
        """Each is told when a long loop of the set-up begins to run unobserved, and when that ends."""
        self._idle: dict[str, int] = {}
        self._dozing = 0
        self.observer = Observer()
        self.stack: list[Pass] = []
        self.muted = False
        self.cut: list[str] = []
        self._library = Pass(LIBRARY_LOOP)
        self._lead_in: _LeadIn | None = None
        setattr(sys, HOOK, self.watch)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._detach)

    def watch(self, iterable: Iterable[Any], key: str) -> Iterable[Any]:
        if self.muted or threading.current_thread() is not threading.main_thread():
            return iterable
        is_followed = self.followed is None or key in self.followed
        if not is_followed:
            return self._pass_by(Pass(key, iterable, iter(iterable))) if self._may_rest else iterable
        if self._lead_in and key == self._lead_in.until:
            self._end_lead_in()
        current = Pass(key)
        safely(self._listener.enter, current)
        started = perf_counter()
        iterator = iter(iterable)
        current.fetch_seconds = perf_counter() - started
        current.sources = (iterable, iterator)
        return self._follow(current)

    @property
    def _may_rest(self) -> bool:
        return self.is_setting_up and bool(self.on_doze)

    def end_setup(self) -> None:
        """The first work has come, so every iteration is observed from now on."""
        if self.is_setting_up:
            self.is_setting_up = False
            if self._dozing:
                self._tell_of_doze(False)
            for current in self.stack:
                if current.is_dozing:
                    safely(self._listener.proceed, current)

    def wait_for(self, key: str, beat: Callable[[], None]) -> None:
        """Let the script run in full and unobserved until it enters this loop, as while a replay buffer fills."""
        self._lead_in = _LeadIn(key, beat)

    def _end_lead_in(self) -> None:
        self._lead_in = None
        for current in self.stack:  # limits count from the iteration that is under way
            current.done = 1
            safely(self.observer.enter, current)

    @property
    def _listener(self) -> Observer:
        return self._lead_in or self.observer

    def library_step(self) -> None:
        safely(self.observer.proceed, self._library)
        self._library.done += 1

    def _follow(self, current: Pass) -> Iterator[Any]:
        self.stack.append(current)
        try:
            while safely(self._listener.proceed, current) is not False:
                if self.is_setting_up and self.observer.lets_loops_doze and self._is_drowsy(current):
                    if not (yield from self._doze(current)):
                        return
                else:
                    yield self._fetch(current)
            current.was_cut = True
            self.cut.append(current.key)
        except StopIteration:
            pass
        finally:
            self.stack.remove(current)
            safely(self._listener.leave, current)
            current.sources = ()  # lets a loader's workers go when they would have gone

    def _pass_by(self, current: Pass) -> Iterator[Any]:
        iterator = current.sources[1]
        for item in iterator:
            yield item
            if not self.is_setting_up or (self._is_drowsy(current) and (yield from self._doze(current))):
                yield from iterator

    def _is_drowsy(self, current: Pass) -> bool:
        self._idle[current.key] = self._idle.get(current.key, 0) + 1
        return self._idle[current.key] > IDLE_ITERATIONS

    def _doze(self, current: Pass) -> Generator[Any, None, bool]:
        """Only counts. True if work began before the loop ended."""
        current.is_dozing, self._dozing = True, self._dozing + 1
        if self._dozing == 1:
            self._tell_of_doze(True)
        try:
            for current.done, item in enumerate(current.sources[1], current.done + 1):  # noqa: B020
                yield item
                if not self.is_setting_up:
                    return True
            return False
        finally:
            current.is_dozing, self._dozing = False, self._dozing - 1
            if not self._dozing and self.is_setting_up:
                self._tell_of_doze(False)

    def _tell_of_doze(self, is_dozing: bool) -> None:
        for listener in self.on_doze:
            listener(is_dozing)

    @staticmethod
    def _fetch(current: Pass) -> Any:
        started = perf_counter()
        item = next(current.sources[1])
        current.fetch_seconds += perf_counter() - started
        current.done += 1
        return item

    def _detach(self) -> None:
        self._parents_observer = self.observer  # to free its CUDA events would abort a forked process
        self.muted, self.observer, self._lead_in = True, Observer(), None


def _size(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:
        return None


def _length_behind(iterator: Any, done: int, depth: int) -> int | None:
    """Look through `enumerate`, `zip` and progress bars for something that knows its length."""
    if size := _size(iterator):
        return size
    if hasattr(iterator, "__length_hint__"):
        try:
            return done + int(iterator.__length_hint__())
        except Exception:
            return None
    frame = getattr(iterator, "gi_frame", None)
    if frame:
        return _size(frame.f_locals.get("self"))
    if not depth or not isinstance(iterator, enumerate | zip | map):
        return None
    parts = gc.get_referents(iterator)
    if not isinstance(iterator, enumerate):
        parts = [part for group in parts if isinstance(group, tuple) for part in group]
    lengths = (_length_behind(part, done, depth - 1) for part in parts if hasattr(part, "__next__"))
    return min(filter(None, lengths), default=None)
