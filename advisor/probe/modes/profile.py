"""Runs torch.profiler over a few steps, with ranges for the user's lines and modules, then stops."""

import os
from time import perf_counter
from typing import Any

from .. import machine
from ..facts import Facts
from ..imports import when_imported
from ..lines import Line, Lines
from ..session import Session
from ..stepping import Stepper
from ..work import Work, tensors_in

MOST_RANGES = 3000
MOST_MODULES = 2000


class Profile(Stepper):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.work = Work(session.loops)
        self.facts = Facts(session, self.work)
        self.lines = Lines(session.sites)
        self.lines.on_line = self._mark_line
        self.active = range(*self.settings["timed_steps"])
        self.profiler: Any = None
        self.step_range: Any = None
        self.line_range: Any = None
        self.ranges = self.recorded_steps = 0
        self.names: dict[int, str] = {}
        self.modules: dict[str, dict[str, Any]] = {}
        self.open_modules: list[tuple[Any, float, Any]] = []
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
        self.ranges = 0
        self.lines.book_to("step")

    def _start_profiler(self) -> None:
        torch = self.work.torch
        activities = [torch.profiler.ProfilerActivity.CPU]
        if machine.cuda_in_use():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        for index, (model, fact) in enumerate(self.facts.models):
            root = fact["names"][-1]["name"] if fact["names"] else f"{type(model).__name__}[{index}]"
            self.names = {id(module): name for name, module in model.named_modules(prefix=root)} | self.names
        torch.nn.modules.module.register_module_forward_pre_hook(self._enter_module)
        torch.nn.modules.module.register_module_forward_hook(self._leave_module, always_call=True)
        machine.synchronize()
        self.profiler = self.ours(activities=activities)
        self.profiler.start()
        if machine.cuda_in_use():  # CUPTI's first launch is slow, and must not fall into a step
            torch.zeros(1, device="cuda").item()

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
        self.step_range = None
        return True

    def _mark_line(self, line: Line | None) -> None:
        if self.line_range:
            self.line_range.__exit__(None, None, None)
        self.ranges += 1
        self.line_range = (
            self._range(f"advisor.line {line[0]}:{line[1]}") if line and self.ranges < MOST_RANGES else None
        )

    def _is_watched(self, module: Any) -> bool:
        return not self.work.torch.compiler.is_compiling() and bool(self.step_range) and id(module) in self.names

    def _enter_module(self, module: Any, inputs: Any) -> None:
        if self._is_watched(module):
            self.open_modules.append((self._range(f"advisor.module {self.names[id(module)]}"), perf_counter(), inputs))

    def _leave_module(self, module: Any, inputs: Any, output: Any) -> None:
        if not self._is_watched(module) or not self.open_modules:
            return
        opened, started, inputs = self.open_modules.pop()
        seconds = perf_counter() - started
        opened.__exit__(None, None, None)
        name = self.names[id(module)]
        if name not in self.modules:
            self.modules[name] = {
                "name": name,
                "type": type(module).__name__,
                "parameters": sum(parameter.numel() for parameter in module.parameters()),
                "input_shape": _shape(inputs),
                "output_shape": _shape(output),
                "calls": 0,
                "forward_ms": 0.0,
            }
        self.modules[name]["calls"] += 1
        self.modules[name]["forward_ms"] += 1000 * seconds

    def result(self) -> dict[str, Any]:
        if not self.recorded_steps or not self.profiler:
            return {"modules": []}
        self._close_ranges()
        profiler, self.profiler = self.profiler, None
        self.work.torch.autograd.profiler.profile.__exit__ = self.finish_legacy  # which `stop` relies on
        profiler.stop()
        profiler.export_chrome_trace(os.path.join(self.session.spec.folder, f"trace{self.session.rank}.json"))
        per_step = [
            module | {key: module[key] / self.recorded_steps for key in ("calls", "forward_ms")}
            for module in self.modules.values()
        ]
        return {"modules": sorted(per_step, key=lambda module: -module["forward_ms"])[:MOST_MODULES]}

    def save_before_tail(self) -> None:
        if self.recorded_steps:
            self.session.finish()


def _shape(value: Any) -> list[int] | None:
    return next((list(tensor.shape) for tensor in tensors_in(value) if not tensor.is_nested), None)


observe = Profile
