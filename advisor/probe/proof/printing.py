"""The lines that a script prints, and the figures that it hands to a tracker."""

import numbers
import sys
import time
from collections.abc import Callable
from typing import Any

from ...model.gating import Printed
from ..hooks.imports import when_imported, wrap
from ..hooks.sites import Sites
from .sketches import is_tensor

MOST_LINES, LONGEST_LINE = 20_000, 2000
CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
CLOCK_SPEED, CLOCK_JUMP_SECONDS = 3.7, 1.3
KEEP_REAL_TIME = {*sys.stdlib_module_names, "torch", "filelock", __name__.partition(".")[0]}


class Printing:
    def __init__(self, moment: Callable[[], dict[str, Any]]) -> None:
        self.moment = moment
        self.lines: list[Printed] = []
        self._unfinished = {"stdout": "", "stderr": ""}
        for name in self._unfinished:
            self._listen(name)
        for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            when_imported(module, self._watch_tensorboard)
        when_imported("wandb", self._watch_wandb)
        when_imported("mlflow", self._watch_mlflow)

    def _listen(self, name: str) -> None:
        @wrap(getattr(sys, name), "write")
        def _(write: Any, text: str) -> Any:
            written = write(text)
            *lines, rest = (self._unfinished[name] + text).split("\n")
            self._unfinished[name] = rest[-LONGEST_LINE:] if "\r" not in rest else "\r"
            for line in (line.removesuffix("\r") for line in lines):
                if "\r" not in line:  # a progress bar draws as often as the clock says
                    self._note(name, line)
            return written

    def _note(self, stream: Any, text: str) -> None:
        if len(self.lines) < MOST_LINES and text.strip():
            printable = text[:LONGEST_LINE].encode(errors="replace").decode()
            self.lines.append(Printed(stream=stream, text=printable, **self.moment()))

    def _note_figures(self, figures: Any) -> None:
        for name, value in figures.items() if isinstance(figures, dict) else ():
            if isinstance(value, numbers.Real) or (is_tensor(value) and value.numel() == 1):
                self._note("tracker", f"{name} = {float(value)!r}")

    def _watch(self, owner: Any, name: str, figures: Callable[..., Any]) -> None:
        @wrap(owner, name)
        def _(log: Any, *args: Any, **kwargs: Any) -> Any:
            self._note_figures(figures(*args, *kwargs.values()))
            return log(*args, **kwargs)

    def _watch_tensorboard(self, module: Any) -> None:
        self._watch(module.SummaryWriter, "add_scalar", lambda _, tag, value, *rest: {tag: value})

    def _watch_mlflow(self, mlflow: Any) -> None:
        if hasattr(mlflow, "log_metrics"):
            self._watch(mlflow, "log_metric", lambda name, value, *rest: {name: value})
            self._watch(mlflow, "log_metrics", lambda figures, *rest: figures)

    def _watch_wandb(self, wandb: Any) -> None:
        @wrap(wandb, "init")
        def _(start: Any, *args: Any, **kwargs: Any) -> Any:
            run = start(*args, **kwargs)
            for owner in (each for each in (wandb, run) if hasattr(each, "log")):
                self._watch(owner, "log", lambda figures=None, *rest: figures)
            return run


def warp_clocks(sites: Sites) -> None:
    """In a control, the clocks of the script and its libraries run fast. Whatever figure then changes is about time.

    They also jump, but only when the script reads them: a library may be waiting for a deadline.
    """
    jumps = 0

    def warped(origin: float, unit: int) -> Callable[[Any], Any]:
        def read(clock: Any) -> Any:
            nonlocal jumps
            now, reader = clock(), sys._getframe(2)
            if sites.user_file(reader.f_code.co_filename):
                jumps += 1
            elif reader.f_globals.get("__name__", "").partition(".")[0] in KEEP_REAL_TIME:
                return now
            return type(now)(origin + CLOCK_SPEED * (now - origin) + CLOCK_JUMP_SECONDS * unit * jumps)

        return read

    for name, unit in ((name + suffix, unit) for name in CLOCKS for suffix, unit in (("", 1), ("_ns", 10**9))):
        wrap(time, name)(warped(getattr(time, name)(), unit))
