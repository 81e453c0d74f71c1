"""Runs torch.profiler over a few steps, with ranges for the user's lines and modules, then stops."""

import os
from typing import Any

from ...model.recording import Profiling
from ..collector import CollectingRun
from ..collectors.models import Models
from ..hooks import machine
from ..hooks.imports import when_imported
from ..hooks.lines import Line, LineTracer
from ..hooks.modules import ModuleTimer
from ..hooks.stepping import Stepper
from ..hooks.work import Work
from ..orders import ProfileOrders
from ..process.session import Session

MOST_RANGES = 3000


class ProfileMode(Stepper):
    def __init__(self, session: Session, orders: ProfileOrders) -> None:
        super().__init__(session, orders)
        self.work = Work(session.loops)
        self.models = CollectingRun(session.sites, self.work).use(Models)
        self.lines = LineTracer(session.sites)
        self.lines.on_line = self._mark_line
        self.active = orders.timed_steps
        self.profiler: Any = None
        self.step_range: Any = None
        self.line_range: Any = None
        self.ranges = self.recorded_steps = 0
        self.modules: Any = None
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
        names: dict[int, str] = {}
        for index, called in enumerate(self.models.called):
            root = called.names[-1].name if called.names else f"{type(called.module).__name__}[{index}]"
            names = {id(module): name for name, module in called.module.named_modules(prefix=root)} | names
        self.modules = ModuleTimer(torch, names)
        machine.synchronize()
        self.profiler = self.ours(activities=activities)
        self.profiler.start()
        for gpu in machine.used_gpus():  # CUPTI's first launch is slow, and must not fall into a step
            torch.zeros(1, device=f"cuda:{gpu}").item()

    def abandon_step(self) -> None:
        self._close_ranges()

    def end_step(self) -> None:
        self.recorded_steps += self._close_ranges()
        if self.steps + 1 >= self.active.stop:
            self.session.finish()

    def _close_ranges(self) -> bool:
        if not self.step_range:
            return False
        self.lines.stop()
        self._mark_line(None)
        self.step_range.__exit__(None, None, None)
        self.step_range, self.modules.active = None, False
        return True

    def _mark_line(self, line: Line | None) -> None:
        if self.line_range:
            self.line_range.__exit__(None, None, None)
        self.ranges += 1
        self.line_range = (
            self._range(f"advisor.line {line[0]}:{line[1]}") if line and self.ranges < MOST_RANGES else None
        )

    def result(self) -> Profiling:
        if not self.recorded_steps or not self.profiler:
            return Profiling(modules=[])
        self._close_ranges()
        profiler, self.profiler = self.profiler, None
        self.work.torch.autograd.profiler.profile.__exit__ = self.finish_legacy  # which `stop` relies on
        profiler.stop()
        profiler.export_chrome_trace(os.path.join(self.session.spec.folder, f"trace{self.session.rank}.json"))
        return Profiling(modules=self.modules.per_step(self.recorded_steps))

    def save_before_tail(self) -> None:
        if self.recorded_steps:
            self.session.finish()


observe = ProfileMode
