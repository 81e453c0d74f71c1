"""Runs the collectors over two short epochs: first with graphs and torch calls watched, then with lines timed."""

import sys
from dataclasses import replace
from time import perf_counter

from ...model.recording import Survey
from ..collectors.batch_lines import BatchLines
from ..collectors.datasets import Datasets
from ..collectors.frozen import Frozen
from ..collectors.graphs import Graphs
from ..collectors.line_times import LineTimes
from ..collectors.operations import Operations
from ..collectors.precision import Precision
from ..collectors.samples import Samples
from ..collectors.tape import Taping
from ..hooks.loops import Pass
from ..hooks.stepping import Stepper
from ..hooks.work import Event
from ..orders import SurveyOrders
from ..process.session import Session
from .collecting import Collecting

CROWDED_CALLS, CROWDED_SECONDS = 2000, 0.2
"""A watched step with more torch calls, and which also takes longer, is surveyed as briefly as a slow one."""
MOST_CALLS_IN_STEPS = 20_000
"""After that many in crowded steps, and a whole cycle of steps, steps list no more calls, and trace no models."""


class SurveyMode(Stepper):
    orders: SurveyOrders

    def __init__(self, session: Session, orders: SurveyOrders) -> None:
        super().__init__(session, orders)
        run = self.run = Collecting(session)
        self.graphs, self.operations, self.lines = run.use(Graphs), run.use(Operations), run.use(LineTimes).tracer
        self.tape = run.use(Taping)
        self.lines.on_untimed_return = self.tape.note_return
        for kind in (Precision, Datasets, BatchLines):
            run.use(kind)
        run.use(Samples).watched_steps = watched = orders.timed_steps.start - orders.compiles
        run.use(Frozen).watched_step = min(1, watched - 1)
        for name, (file, class_name) in orders.plug_ins.items():
            run.load(name, file, class_name)
        if session.preview:
            session.preview.ledger.follow(session.loops, orders.step)
        self.timed_steps = self.profiled_steps = 0
        self.setup_seconds = self._step_began = 0.0
        self._is_crowded = False
        self._calls_in_steps = self._calls_before_step = 0
        run.work.before.append(self._sit_out_model)
        run.work.after.append(self._trace_again)
        self.lines.rest_with(session.loops)
        self.lines.start()
        self.start()

    def proceed(self, current: Pass) -> bool:
        if self.idle_steps:
            return super().proceed(current)
        self._pause_timing()
        if current.done and current.key in self.orders.carrying:
            site = self.session.compiler.loops.get(current.key)
            self.graphs.safely(self.graphs.look_at_variables, current.key, site)
        going_on = super().proceed(current)
        self._resume_timing()
        return going_on

    def leave(self, current: Pass) -> None:
        self._pause_timing()
        super().leave(current)
        self._resume_timing()

    def begin_step(self) -> None:
        audited = self.run.use(Datasets).audit_seconds
        self.setup_seconds = self.setup_seconds or perf_counter() - self.session.started - audited
        self.run.begin_step()
        self._step_began, self._calls_before_step = perf_counter(), self.operations.intercepted

    def end_step(self) -> None:
        is_timed = self.steps in self.orders.timed_steps
        self.timed_steps += is_timed
        self.profiled_steps += is_timed and self.run.work.torch.autograd._profiler_enabled()
        self.run.end_step()
        calls = self.operations.intercepted - self._calls_before_step
        self._calls_in_steps += calls
        # The first step pays for much that happens once.
        is_slow = self.steps == 1 and perf_counter() - self._step_began > CROWDED_SECONDS
        self._is_crowded |= (is_slow and calls > CROWDED_CALLS) or calls > MOST_CALLS_IN_STEPS
        if self._is_crowded and not self.has_other_ranks:  # which would have to agree on every step
            self._be_brief()

    def _be_brief(self) -> None:
        brief = replace(self.orders, **self.orders.if_crowded)
        if self.steps < min(brief.first_timed_step, self.orders.first_timed_step) - brief.compiles:
            self.orders, self.limits = brief, brief.limits

    def result(self) -> Survey:
        self._pause_timing()
        return Survey(
            **self.run.fields(),
            entry=self.session.sites.user_file(self.session.entry) or self.session.entry,
            setup_seconds=self.setup_seconds,
            preview=self.session.preview.result(self.steps) if self.session.preview else None,
            steps=self.steps,
            timed_steps=self.timed_steps,
            own_profiler_steps=self.profiled_steps,
        )

    def _runs_unwatched(self) -> bool:
        """The timed steps, and before them one in which a script that compiles does so."""
        timed = self.orders.timed_steps
        return self.in_step and timed.start - self.orders.compiles <= self.steps < timed.stop

    def _has_seen_enough(self) -> bool:
        return self._is_crowded and self._calls_in_steps > MOST_CALLS_IN_STEPS and self.steps >= self.orders.cycle

    def _sit_out_model(self, event: Event) -> None:
        if event.kind == "forward" and self.in_step and not self.run.is_timed and self._has_seen_enough():
            event.notes["tracer"] = sys.gettrace()
            sys.settrace(None)

    def _trace_again(self, event: Event) -> None:
        if "tracer" in event.notes:
            sys.settrace(event.notes["tracer"])

    def _pause_timing(self) -> None:
        self.lines.book_to(None)
        self.operations.pause()

    def _resume_timing(self) -> None:
        self.graphs.active = not self._runs_unwatched()
        if self.orders.compiles:
            _use_compiled_code(self._runs_unwatched())
        self.run.in_step, self.run.is_timed = self.in_step, self.in_step and self.steps in self.orders.timed_steps
        if self.session.preview:
            self.session.preview.in_step = self.in_step
        if self.run.is_timed:
            self.lines.book_to("step")
        elif self.steps and not self.in_step and self.session.loops.stack:
            self.lines.book_to("between")
        lists_this_step = self.in_step and not (self._runs_unwatched() or self._has_seen_enough())
        if lists_this_step or (not self.in_step and self.session.loops.stack):
            self.operations.resume()
        else:
            self.tape.lose_sight()


def _use_compiled_code(wanted: bool) -> None:
    """Watched code would be compiled anew in every step, until torch gave up on it for the timed steps too."""
    compiler = sys.modules.get("torch.compiler")
    if compiler and hasattr(compiler, "set_stance"):
        compiler.set_stance("default" if wanted else "force_eager")


observe = SurveyMode
