"""Times evaluation, saving and other work that comes every so many steps, and learns how often it comes.

A chore that the scout would not reach is rehearsed: run once before it is due, apart from all else that is recorded.
"""

import contextlib
import numbers
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ...model.timeline import Chore, Period
from ..faults import hook_library
from ..frameworks.copies import replace_copies
from .branches import BRANCH_HOOK, DUE_HOOK, Branches
from .imports import wrap
from .loops import Loops, Pass
from .sites import Sites

REHEARSAL_SECONDS = 5.0
SAVERS = {
    "torch": ["save"],
    "safetensors.torch": ["save_file"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "transformers.trainer": ["Trainer.save_model"],
    "peft.peft_model": ["PeftModel.save_pretrained"],
    "accelerate.accelerator": ["Accelerator.save_state"],
}

_current: "Chores | None" = None


class Scout(Protocol):
    """What `Chores` needs of the run's mode."""

    def span(self, key: str, kind: Chore) -> AbstractContextManager[dict[str, Any]]: ...

    def set_aside(self) -> AbstractContextManager[None]: ...


class _TookTooLong(BaseException):
    """Not an `Exception`, so that the script does not catch it."""


@dataclass
class _Counter:
    """What the tests of one branch have shown."""

    loop: Pass
    outer: list[str]
    """The branches that it lies within."""
    every: int
    remainder: int
    value: int
    iteration: int
    slope: float = 1
    restarts: bool | None = None
    dues: int = 0
    runs: int = 0
    was_forced: bool = False


class Chores:
    def __init__(self, scout: Scout, sites: Sites, loops: Loops, may_rehearse: bool) -> None:
        global _current
        self.scout, self.sites, self.loops, self.may_rehearse = scout, sites, loops, may_rehearse
        self.branches = Branches()
        self.variables: dict[str, list[str]] = {}
        """Of each loop."""
        self.is_rehearsing = False
        self._counters: dict[str, _Counter] = {}
        self._expected: dict[str, Period] = {}
        self._ran: set[str] = set()
        self._armed: set[str] = set()
        self._forced: str | None = None
        self._open: list[str] = []
        self._is_saving = False
        self._owner = os.getpid(), threading.get_ident()
        _current = self
        setattr(sys, DUE_HOOK, self._is_due)
        setattr(sys, BRANCH_HOOK, self._branch)
        for module, names in SAVERS.items():
            hook_library(module, partial(self._watch_savers, names))

    def arm(self, current: Pass) -> bool:
        """Has the loop's next iteration run the branches that have not been seen. False if there are none."""
        waiting = [
            [key, *counter.outer]
            for key, counter in self._counters.items()
            if counter.loop.key == current.key and counter.slope and not (counter.runs or counter.was_forced)
        ]
        if not (waiting and self.may_rehearse) or self.is_rehearsing:
            return False
        self._armed |= {key for keys in waiting for key in keys}
        return True

    def periods(self) -> list[Period]:
        counted = (self._period(key, counter) for key, counter in self._counters.items())
        return [*self._expected.values(), *filter(None, counted)]

    def _period(self, key: str, counter: _Counter) -> Period | None:
        branch = self.branches.periodic[key]
        is_switched_off = not counter.runs and (counter.dues or counter.was_forced) and not branch.has_threshold
        if is_switched_off or counter.slope <= 0 or counter.every <= 0:
            return None
        targets = self.variables.get(counter.loop.key, [])
        is_the_loops_own = bool(branch.names) and branch.names <= set(targets)
        return Period(
            key=key,
            kind=branch.kind,
            loop=counter.loop.key,
            site=branch.site,
            every=counter.every,
            remainder=counter.remainder,
            unchecked=max(0, counter.iteration - 1),
            first=counter.value,
            slope=counter.slope,
            restarts=is_the_loops_own if counter.restarts is None else counter.restarts,
            passed_over=max(0, counter.dues + counter.was_forced - counter.runs) if counter.runs else counter.dues,
        )

    def _is_ours(self) -> bool:
        return not self.loops.muted and self._owner == (os.getpid(), threading.get_ident())

    def _is_due(self, key: str, is_due: Any, *schedule: Any) -> Any:
        if not (self.loops.stack and self._is_ours() and all(map(_is_whole, schedule))):
            return is_due
        counter = self._count(key, *map(int, schedule))
        counter.dues += bool(is_due)
        self._forced = None if self._forced == key else self._forced
        is_armed = key in self._armed
        self._armed.discard(key)
        if not is_due and (is_armed or (self.is_rehearsing and not (counter.runs or counter.was_forced))):
            self._forced, counter.was_forced = key, True
            return True
        return is_due

    def _count(self, key: str, value: int, every: int, remainder: int) -> _Counter:
        loop, counter = self.loops.stack[-1], self._counters.get(key)
        if counter is None:
            counter = self._counters[key] = _Counter(loop, self._open[:], every, remainder, value, loop.done)
        elif counter.loop is loop and loop.done > counter.iteration:
            counter.slope = (value - counter.value) / (loop.done - counter.iteration)
        elif counter.loop is not loop and counter.restarts is None:
            counter.restarts = value <= counter.value
        return counter

    def _branch(self, key: str) -> AbstractContextManager[Any]:
        return self._run_branch(key) if key in self._counters and self._is_ours() else contextlib.nullcontext()

    @contextlib.contextmanager
    def _run_branch(self, key: str) -> Iterator[None]:
        is_forced, self._forced = self._forced == key, None
        self._counters[key].runs += 1
        self._open.append(key)
        try:
            with self.rehearsal() if is_forced else contextlib.nullcontext(), self.timed(key, "periodic"):
                yield
        finally:
            self._open.pop()

    @contextlib.contextmanager
    def timed(self, key: str, kind: Chore, is_optional: bool = False) -> Iterator[None]:
        if not self._is_ours() or (kind == "saving" and self._is_saving):
            yield
            return
        self._ran.add(key)
        was_saving, self._is_saving = self._is_saving, self._is_saving or kind == "saving"
        with self.scout.span(key, kind) as span:
            span.update(was_forced=self.is_rehearsing, was_cut=True)
            if kind == "saving":
                stack = self.sites.stack()
                is_compared = any((site.file, site.line) in self.branches.compared_lines for site in stack)
                span.update(site=stack[0] if stack else None, is_optional=is_optional or is_compared)
            try:
                yield
                span["was_cut"] = False
            except Exception:
                span["has_failed"] = True
                raise
            finally:
                self._is_saving = was_saving

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Whatever goes wrong in it is our doing, so the script goes on as if it had not happened."""
        if self.is_rehearsing:
            yield
            return
        self.is_rehearsing = True
        try:
            with self.scout.set_aside(), _time_limit(REHEARSAL_SECONDS):
                yield
        except (Exception, SystemExit, _TookTooLong):
            pass
        finally:
            self.is_rehearsing = False

    def _watch_savers(self, names: list[str], module: Any) -> None:
        for name in names:
            owner, _, function = name.rpartition(".")
            holder = getattr(module, owner) if owner else module
            original = getattr(holder, function)
            wrap(holder, function)(self._save)
            if function == "save_file":
                replace_copies(original, holder.save_file, "safe_save_file")

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.timed("save", "saving"):
            return save(*args, **kwargs)


def expect(key: str, kind: Chore, loop: str, times: int) -> None:
    """For a trainer: the chore comes so many times in each pass of the loop."""
    if _current:
        _current._expected[key] = Period(key=key, kind=kind, loop=loop, times_in_pass=times)


def timed(key: str, kind: Chore, is_optional: bool = False) -> AbstractContextManager[None]:
    return _current.timed(key, kind, is_optional) if _current else contextlib.nullcontext()


def needs_rehearsal(key: str) -> bool:
    """Whether this is a scout which expects the chore, has not seen it, and may run it early."""
    if not (_current and _current.may_rehearse) or key in _current._ran or key not in _current._expected:
        return False
    return bool(_current._expected[key].times_in_pass)


def rehearsal() -> AbstractContextManager[None]:
    return _current.rehearsal() if _current else contextlib.nullcontext()


def _is_whole(value: Any) -> bool:
    return type(value) is int or isinstance(value, numbers.Integral)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    if not hasattr(signal, "setitimer") or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def stop(*_: Any) -> None:
        raise _TookTooLong

    before = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if before is None else before)
