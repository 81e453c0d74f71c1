"""Runs torch.profiler over a few steps, with ranges for the user's lines and modules, then stops."""

import os
from typing import Any

from ...model.recording import Profiling
from ..faults import safely
from ..hooks import machine, matrix_rates
from ..hooks.imports import when_imported
from ..hooks.lines import Line, LineTracer
from ..hooks.model_methods import ModelMethods
from ..hooks.module_names import ModuleNames
from ..hooks.modules import ModuleMarks
from ..hooks.stepping import Stepper
from ..hooks.work import Event, Work
from ..orders import ProfileOrders
from ..process.session import Session

MOST_RANGES = 3000
"""In a step. Beyond that, only new lines and those that add to an autograd graph are marked."""
ENOUGH_WORK = 5000
"""Lines run, modules called and nodes made. A trace costs by its size, so it ends with the cycle that gets there."""


class ProfileMode(Stepper):
    orders: ProfileOrders

    def __init__(self, session: Session, orders: ProfileOrders) -> None:
        super().__init__(session, orders)
        self.work = Work(session.loops)
        self.work.before.append(self._begin)
        self.work.after.append(self._end)
        self.names = ModuleNames(session.sites)
        ModelMethods(self.work).on_change = self._mark_method
        self.method_range: Any = None
        self.lines = LineTracer(session.sites)
        self.lines.on_line = self._mark_line
        self.active = orders.timed_steps
        self.profiler: Any = None
        self.step_range: Any = None
        self.line_range: Any = None
        self.ranges = self.recorded_steps = self.lines_run = self.first_node = 0
        self.modules: Any = None
        self.line: Line | None = None
        self.nodes_made = 0
        self.differentiable: set[Line | None] = set()
        self.seen: set[Line | None] = set()
        when_imported("torch", self._take_over_profiler)
        self.start()

    def _take_over_profiler(self, torch: Any) -> None:
        """A second profiler empties the first and may crash it, so the script's own does nothing in this run."""
        profile = torch.profiler.profile
        self.ours = type("Profiler", (profile,), {"start": profile.start, "stop": profile.stop})
        profile.start = profile.stop = profile.step = lambda self: None
        self.finish_legacy = torch.autograd.profiler.profile.__exit__
        for legacy in (torch.autograd.profiler.profile, torch.autograd.profiler.emit_nvtx):
            legacy.__enter__ = lambda self: self
            legacy.__exit__ = lambda self, *_: None

    def _range(self, name: str) -> Any:
        return self.work.torch.autograd.profiler.record_function(name).__enter__()

    def _begin(self, event: Event) -> None:
        if event.kind in ("forward", "loss"):
            self.names.meet(event.subject)
            if self.step_range:
                self.modules.enter_outermost(event.subject, event.arguments)
        elif event.kind == "backward" and self.step_range:
            event.notes["range"] = self._range("advisor.backward")
        elif event.kind == "data" and self.step_range:  # a model that a dataset calls is part of the wait for data
            self.modules.active = False

    def _end(self, event: Event) -> None:
        if "range" in event.notes:
            event.notes["range"].__exit__(None, None, None)
        elif event.kind in ("forward", "loss") and self.step_range:
            self.modules.leave_outermost(event.result)
        elif event.kind == "data" and self.step_range:
            self.modules.active = True

    def _mark_method(self, model: Any) -> None:
        if self.method_range:
            self.method_range.__exit__(None, None, None)
        name = self.step_range and model is not None and self.names.by_id.get(id(model))
        self.method_range = self._range(f"advisor.module {name}") if name else None

    def begin_step(self) -> None:
        if self.steps not in self.active:
            return
        if not self.profiler:
            self._start_profiler()
        self.step_range = self._range(f"ProfilerStep#{self.steps}")
        self.ranges, self.modules.active = 0, True
        self.lines.book_to("step")

    def _start_profiler(self) -> None:
        torch = self.work.torch
        activities = [torch.profiler.ProfilerActivity.CPU]
        if machine.used_gpus():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self.modules = ModuleMarks(torch, self.names.by_id)
        self.first_node = torch.autograd._get_sequence_nr()
        machine.synchronize()
        self.profiler = self.ours(activities=activities, record_shapes=True)
        self.profiler.start()
        for gpu in machine.used_gpus():  # CUPTI's first launch is slow, and must not fall into a step
            torch.zeros(1, device=f"cuda:{gpu}").item()

    def abandon_step(self) -> None:
        self._close_ranges()

    def end_step(self) -> None:
        self.recorded_steps += self._close_ranges()
        self.lines_run += self.ranges
        if self.steps + 1 >= self.active.stop or self._has_enough():
            self.session.finish()

    def _has_enough(self) -> bool:
        # Each rank would decide for itself, and leave the others waiting.
        if not self.recorded_steps or self.recorded_steps % self.orders.cycle or self.has_other_ranks:
            return False
        return bool(self.lines_run + self.modules.calls + self.nodes_made - self.first_node > ENOUGH_WORK)

    def _close_ranges(self) -> bool:
        if not self.step_range:
            return False
        self.lines.stop()
        self._mark_line(None)
        self._mark_method(None)
        self.step_range.__exit__(None, None, None)
        self.step_range, self.modules.active = None, False
        return True

    def _mark_line(self, line: Line | None) -> None:
        if self.line_range:
            self.line_range.__exit__(None, None, None)
        nodes_made = self.work.torch.autograd._get_sequence_nr()
        if nodes_made != self.nodes_made:
            self.differentiable.add(self.line)
        self.line, self.nodes_made = line, nodes_made
        self.ranges += 1
        is_marked = self.ranges < MOST_RANGES or line in self.differentiable or line not in self.seen
        self.seen.add(line)
        self.line_range = self._range(f"advisor.line {line[0]}:{line[1]}") if line and is_marked else None

    def result(self) -> Profiling:
        if not self.recorded_steps or not self.profiler:
            return Profiling()
        self._close_ranges()
        profiler, self.profiler = self.profiler, None
        self.work.torch.autograd.profiler.profile.__exit__ = self.finish_legacy  # which `stop` relies on
        profiler.stop()
        profiler.export_chrome_trace(os.path.join(self.session.spec.folder, f"trace{self.session.rank}.json"))
        called = self.modules.per_step(self.recorded_steps)
        return Profiling(
            modules=called + self.names.owners_of(called),
            threads=None if machine.used_gpus() else self.work.torch.get_num_threads(),
            **safely(self._rates, profiler) or {"no_rates": "the test products failed"},
        )

    def _rates(self, profiler: Any) -> dict[str, Any]:
        if self.session.preview:
            return {"no_rates": "the script is meant for a GPU, and ran on the CPU"}
        if len(machine.used_gpus()) > 1 or self.names.devices() - {"cpu", "cuda"}:
            return {"no_rates": "the step runs neither on the CPU nor on a single GPU"}
        return {"rates": matrix_rates.measure(self.work.torch, matrix_rates.types_used(profiler))}

    def save_before_tail(self) -> None:
        if self.recorded_steps:
            self.session.finish()


observe = ProfileMode
