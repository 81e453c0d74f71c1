"""Where batches come from without a loader: what a function of the user's returns, and a model then takes."""

from types import FrameType
from typing import Any

from ..collector import Collector, Event, Site
from ..hooks.work import tensors_in
from .line_times import LineTimes


class BatchLines(Collector[list[Site]]):
    name = "batch_lines"

    def start(self) -> None:
        self._returned: dict[int, tuple[str, int]] = {}
        self._lines: dict[tuple[str, int], None] = {}
        self.run.use(LineTimes).tracer.on_return = self._note_return

    def begin_step(self) -> None:
        self._returned.clear()

    def before(self, event: Event) -> None:
        if event.kind == "forward":
            inputs = map(id, tensors_in(event.arguments))
            self._lines |= dict.fromkeys(self._returned[each] for each in inputs if each in self._returned)
            self._returned.clear()

    def result(self) -> list[Site]:
        return [Site(file=file, line=line) for file, line in self._lines]

    def _note_return(self, frame: FrameType, value: Any) -> None:
        caller = frame.f_back
        if not self.run.work.open and caller and (file := self.run.sites.user_file(caller.f_code.co_filename)):
            for tensor in tensors_in(value):
                self._returned[id(tensor)] = file, caller.f_lineno
