"""The table look-ups, file reads, tokenising and conversions by which the script makes its samples.

A loader's share is seen by fetching a few samples again once the survey is over, so workers hide nothing, and no timed
line is slowed. The script's own loops are listened to for two of the steps that are not timed.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from itertools import islice
from time import perf_counter
from typing import Any

from ...model.samples import LineSeconds, Replay, SampleWork
from ..collector import Collector, Event
from ..hooks.aside import aside
from ..hooks.imports import wrap
from ..hooks.lines import LineTracer
from ..hooks.sample_tape import SampleTape
from .line_times import LineTimes
from .loaders import Loaders

HEARD_STEPS = (1, 2)
STEP_EVENTS, REPLAY_EVENTS = 50_000, 300_000
MOST_LOADERS, MOST_SAMPLES, MOST_SECONDS = 4, 16, 0.1
OF_ARRAYS = "Creating a tensor from a list of numpy.ndarrays"
"""torch's own warning, which also covers `FloatTensor` and its like."""


class Samples(Collector[SampleWork]):
    name = "samples"

    def start(self) -> None:
        self.loaders = self.run.use(Loaders)
        self.watched_steps = 0
        """How many steps come before those that are timed or compiled."""
        self.in_steps, self.between = self._new_tape(0), self._new_tape(0)
        self.tape: SampleTape | None = None
        self.steps, self.pid = 0, os.getpid()
        self.replays: list[Replay] | None = None
        sys.addaudithook(self._audit)
        wrap(warnings, "_showwarnmsg")(self._warned)

    def begin_step(self) -> None:
        self.in_steps.turn, self.in_steps.events = self.steps, STEP_EVENTS
        self._switch_to(self.in_steps if self.steps in HEARD_STEPS and self.steps < self.watched_steps else None)

    def end_step(self) -> None:
        self.steps += 1
        self.between.turn = self.steps
        self._switch_to(self.between)

    def before(self, event: Event) -> None:
        if event.kind in ("backward", "update") or (event.kind == "data" and not self._is_own_stream(event)):
            event.notes["tape"] = self.tape
            self._switch_to(None)

    def after(self, event: Event) -> None:
        if event.notes.get("tape"):
            self._switch_to(event.notes["tape"])

    def result(self) -> SampleWork:
        self._switch_to(None)
        if self.replays is None:
            self.replays = list(self._replay_loaders())
        return SampleWork(
            replays=self.replays,
            in_steps=list(self.in_steps.calls.values()),
            between_steps=list(self.between.calls.values()),
        )

    def _new_tape(self, events: int) -> SampleTape:
        return SampleTape(self.run.sites, self.safely, events)

    def _switch_to(self, tape: SampleTape | None) -> None:
        if self.tape:
            self.tape.rest()
        if self.run.work.torch and bool(tape) != bool(self.tape):
            self.run.work.torch.set_warn_always(bool(tape))
        if tape and getattr(warnings.filters and warnings.filters[0][1], "pattern", None) != OF_ARRAYS:
            warnings.filterwarnings("always", OF_ARRAYS)
        self.tape = tape
        if tape:
            tape.listen()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self.tape or os.getpid() != self.pid:
            return
        path, _, flags = arguments
        if isinstance(path, str | os.PathLike) and not flags & (os.O_WRONLY | os.O_RDWR):
            self.safely(self.tape.note_file, os.fsdecode(path), "open")

    def _warned(self, show: Any, warning: Any) -> None:
        if not str(warning.message).startswith(OF_ARRAYS):
            show(warning)
        elif self.tape:
            self.safely(self.tape.note_arrays)

    def _is_own_stream(self, event: Event) -> bool:
        """A stream without workers may not bear a second reading, so it is heard as it runs."""
        record = self.loaders.record_of(event.subject)
        return bool(record and record.is_stream and not record.workers)

    def _replay_loaders(self) -> Iterator[Replay]:
        latest = {id(record): loader for loader, record in self.loaders.built}
        used = [
            (index, record)
            for index, record in enumerate(self.loaders.result())
            if record.batches and (record.workers or not record.is_stream)
        ]
        for index, record in sorted(used, key=lambda each: -each[1].batches)[:MOST_LOADERS]:
            found = None
            with aside(self.run.work):
                found = self._replay(index, latest[id(record)])
            if found:
                yield found
        self.run.use(LineTimes).tracer.start()

    def _replay(self, index: int, loader: Any) -> Replay:
        tape = self._new_tape(REPLAY_EVENTS)
        try:
            self._switch_to(tape)
            count = self._make_batch(loader, tape, MOST_SAMPLES, perf_counter() + MOST_SECONDS)
            if any(call.kind == "text" for call in tape.calls.values()):
                self._make_batch(loader, tape, count)  # to see whether the same texts give the same tokens
        finally:
            self._switch_to(None)
        runs = [self._time_lines(loader, count) for _ in range(2 if tape.calls else 1)]
        seconds, lines = min(runs, key=lambda each: each[0])
        return Replay(loader=index, samples=count, seconds=seconds, calls=list(tape.calls.values()), lines=lines)

    def _time_lines(self, loader: Any, count: int) -> tuple[float, list[LineSeconds]]:
        tracer, started = LineTracer(self.run.sites), perf_counter()
        tracer.book_to("replay")
        try:
            self._make_batch(loader, None, count)
        finally:
            tracer.stop()
        return perf_counter() - started, [LineSeconds(**vars(each)) for each in tracer.timed("replay") if each.hits]

    def _make_batch(self, loader: Any, tape: SampleTape | None, most: int, until: float | None = None) -> int:
        samples = []
        for sample in islice(_samples_of(loader.dataset, self.run.work.torch), most):
            samples.append(sample)
            if tape:
                tape.turn = len(samples)
            if until and perf_counter() > until and len(samples) % 2 == 0:
                break
        if loader.batch_sampler is not None:
            size = loader.batch_size or len(samples)
            for start in range(0, len(samples), size):
                loader.collate_fn(samples[start : start + size])
        if tape:
            tape.turn = None
        return len(samples)


def _samples_of(dataset: Any, torch: Any) -> Iterator[Any]:
    """Pairs of neighbours from all over the dataset, since neighbours are likeliest to share a file."""
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return (sample for sample in dataset)
    length = len(dataset)
    starts = (position * length // MOST_SAMPLES for position in range(0, MOST_SAMPLES, 2))
    return (dataset[index] for index in dict.fromkeys(i for start in starts for i in (start, start + 1) if i < length))
