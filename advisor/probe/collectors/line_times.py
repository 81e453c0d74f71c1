"""Which of the user's lines ran, and how long each took in steps and between them."""

from ...model.recording import LinesRun
from ..collector import Collector
from ..hooks import machine
from ..hooks.lines import LineTracer


class LineTimes(Collector[LinesRun]):
    name = "line-times"
    fills = ("executed", "lines", "lines_between_steps")

    def start(self) -> None:
        self.tracer = LineTracer(self.run.sites)

    def begin_step(self) -> None:
        self.tracer.waits_for = machine.used_gpus()

    def result(self) -> LinesRun:
        tracer = self.tracer
        return LinesRun(
            executed=tracer.executed(), lines=tracer.timed("step"), lines_between_steps=tracer.timed("between")
        )
