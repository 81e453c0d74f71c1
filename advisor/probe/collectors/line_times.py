"""Which of the user's lines ran, and how long each took in steps and between them."""

from typing import Any

from ...model.recording import LinesRun, TimedLine
from ..collector import Collector, Event
from ..hooks import machine
from ..hooks.lines import LineTracer
from ..hooks.model_methods import ModelMethods

PHASES = ("data", "forward", "backward", "update")


class LineTimes(Collector[LinesRun]):
    name = "line-times"
    fills = ("executed", "lines", "lines_between_steps")

    def start(self) -> None:
        self.tracer = LineTracer(self.run.sites)
        self._between_events = "step"
        ModelMethods(self.run.work).on_change = self._method_changed  # the scout's phases count these as forward

    def begin_step(self) -> None:
        self.tracer.waits_for = machine.used_gpus()

    def _method_changed(self, model: Any) -> None:
        self._between_events = "step" if model is None else "forward"
        self._book_to(*self.run.work.open[-1:])

    def before(self, event: Event) -> None:
        self._book_to(event)

    def after(self, event: Event) -> None:
        self._book_to(*self.run.work.open[-2:-1])

    def _book_to(self, event: Event | None = None) -> None:
        """Tracing slows some phases more than others, so each is timed apart."""
        if self.run.is_timed and self.tracer.bucket:
            self.tracer.book_to(event.kind.replace("loss", "forward") if event else self._between_events)

    def result(self) -> LinesRun:
        tracer = self.tracer
        return LinesRun(executed=tracer.executed(), lines=self._in_steps(), lines_between_steps=tracer.timed("between"))

    def _in_steps(self) -> list[TimedLine]:
        parts: dict[tuple[str, int], dict[str, TimedLine]] = {}
        for bucket in ("step", *PHASES):
            for part in self.tracer.timed(bucket):
                parts.setdefault((part.file, part.line), {})[bucket] = part
        return [
            TimedLine(
                file=file,
                line=line,
                hits=sum(part.hits for part in own.values()),
                own_seconds=sum(part.own_seconds for part in own.values()),
                seconds=sum(part.seconds for part in own.values()),
                own_by_phase={phase: own[phase].own_seconds for phase in PHASES if phase in own},
                by_phase={phase: own[phase].seconds for phase in PHASES if phase in own},
            )
            for (file, line), own in parts.items()
        ]
