"""Gathers the rules' evidence over two short epochs: first graphs and torch calls, then time by line."""

import sys
from collections import Counter
from time import perf_counter
from types import FrameType
from typing import Any

from .. import datasets, machine
from ..digests import state_of
from ..facts import Facts
from ..graphs import Graphs
from ..lines import Lines
from ..loops import Pass
from ..operations import Operations
from ..precision import PrecisionProbe
from ..session import Session
from ..stepping import Stepper
from ..work import Event, Work, tensors_in


class Survey(Stepper):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.work = Work(session.loops)
        self.facts = Facts(session, self.work)
        self.graphs = Graphs(self.facts, self.work)
        self.precision = PrecisionProbe(self.facts, self.work)
        self.operations = Operations(session.sites)
        self.lines = Lines(session.sites)
        self.timed = range(*self.settings["timed_steps"])
        self.timed_steps = self.profiled_steps = 0
        self.setup_seconds = self.audit_seconds = 0.0
        self.dataset_states: dict[int, dict[str, str]] = {}
        self.returned: dict[int, tuple[str, int]] = {}
        self.batch_lines: Counter[tuple[str, int]] = Counter()
        self.work.before += [self._before_fetch, self._note_inputs]
        self.work.after.append(self._after_fetch)
        self.lines.on_return = self._note_return
        self.lines.start()
        self.start()

    def proceed(self, current: Pass) -> bool:
        if self.idle_steps:
            return super().proceed(current)
        self._pause_timing()
        if current.done and current.key in self.settings["carrying"]:
            self.graphs.look_at_variables(current.key, self.session.compiler.loops.get(current.key))
        going_on = super().proceed(current)
        self._resume_timing()
        return going_on

    def leave(self, current: Pass) -> None:
        self._pause_timing()
        super().leave(current)
        self._resume_timing()

    def _is_timed(self) -> bool:
        return self.in_step and self.steps in self.timed

    def _runs_unwatched(self) -> bool:
        """The timed steps, and before them one in which a script that compiles does so."""
        return self.in_step and self.timed.start - self.settings["compiles"] <= self.steps < self.timed.stop

    def _pause_timing(self) -> None:
        self.lines.book_to(None)
        self.operations.stop()

    def _resume_timing(self) -> None:
        self.graphs.active = not self._runs_unwatched()
        if self.settings["compiles"]:
            _use_compiled_code(self._runs_unwatched())
        self.graphs.in_step = self.operations.in_step = self.in_step
        if self.session.preview:
            self.session.preview.in_step = self.in_step
        if self._is_timed():
            self.lines.book_to("step")
        elif self.steps and not self.in_step and self.session.loops.stack:
            self.lines.book_to("between")
        if not self._runs_unwatched() and (self.in_step or self.session.loops.stack):
            self.operations.start()

    def begin_step(self) -> None:
        self.setup_seconds = self.setup_seconds or perf_counter() - self.session.started - self.audit_seconds
        self.lines.waits_for = machine.used_gpus()
        self.graphs.begin_step()
        self.returned.clear()

    def end_step(self) -> None:
        self.timed_steps += self.steps in self.timed
        self.profiled_steps += self.steps in self.timed and self.work.torch.autograd._profiler_enabled()

    def _before_fetch(self, event: Event) -> None:
        if event.kind != "data" or not (fact := self.facts.loader(event.subject)):
            return
        if hasattr(event.subject, "__next__"):
            fact["in_step"] = fact.get("in_step") or self.in_step
            if not self._is_timed() and event.subject._num_yielded < 4:
                self._note_changes(event.subject._dataset, fact, "changed_within_pass")
        else:
            self._audit(event.subject, fact)
        event.notes["started"] = perf_counter()

    def _audit(self, loader: Any, fact: dict[str, Any]) -> None:
        started = perf_counter()
        self.lines.stop()
        self.operations.stop()
        fact["passes"] = fact.get("passes", 0) + 1
        if "dataset" not in fact:
            fact["dataset"] = datasets.audit(loader)
        self._note_changes(loader.dataset, fact, "changed_between_passes")
        self.audit_seconds += perf_counter() - started
        self.lines.start()

    def _note_changes(self, dataset: Any, fact: dict[str, Any], when: str) -> None:
        state = state_of(dataset)
        changed = datasets.changed_paths(self.dataset_states.get(id(dataset), state), state)
        if changed and "dataset" in fact:
            fact["dataset"][when] = changed
        self.dataset_states[id(dataset)] = state

    def _after_fetch(self, event: Event) -> None:
        if event.kind == "data" and (fact := self.facts.loader(event.subject)):
            if not hasattr(event.subject, "__next__"):
                fact["start_seconds"] = perf_counter() - event.notes["started"]
            elif event.result is not None:
                fact["batch_bytes"] = sum(t.numel() * t.element_size() for t in tensors_in(event.result))
                fact["loop"] = self.session.loops.stack[-1].key if self.session.loops.stack else None
                fact["fetched_at"] = next(iter(self.session.sites.stack()), None)

    def _note_return(self, frame: FrameType, value: Any) -> None:
        """Without a loader, a batch is what a function of the user's returns and a model then takes."""
        caller = frame.f_back
        if not self.work.open and caller and (file := self.session.sites.user_file(caller.f_code.co_filename)):
            for tensor in tensors_in(value):
                self.returned[id(tensor)] = file, caller.f_lineno

    def _note_inputs(self, event: Event) -> None:
        if event.kind == "forward":
            self.batch_lines.update(
                {self.returned[id(t)] for t in tensors_in(event.arguments) if id(t) in self.returned}
            )
            self.returned.clear()

    def result(self) -> dict[str, Any]:
        self._pause_timing()
        for loader, fact in self.facts.built:
            if "dataset" not in fact:  # never run, but a fix to a shared setting reaches it
                fact["dataset"] = datasets.audit(loader)
        return {
            **self.facts.result(),
            **self.graphs.result(),
            "entry": self.session.sites.user_file(self.session.entry) or self.session.entry,
            "setup_seconds": self.setup_seconds,
            "preview": self.session.preview and self.session.preview.result(self.steps),
            "low_precision": self.precision.result(),
            "steps": self.steps,
            "timed_steps": self.timed_steps,
            "own_profiler_steps": self.profiled_steps,
            "executed": self.lines.executed(),
            "lines": self.lines.timed("step"),
            "lines_between_steps": self.lines.timed("between"),
            "batch_lines": [{"file": file, "line": line} for file, line in self.batch_lines],
            "operations": list(self.operations.calls.values()),
        }


def _use_compiled_code(wanted: bool) -> None:
    """Watched code would be compiled anew in every step, until torch gave up on it for the timed steps too."""
    compiler = sys.modules.get("torch.compiler")
    if compiler and hasattr(compiler, "set_stance"):
        compiler.set_stance("default" if wanted else "force_eager")


observe = Survey
