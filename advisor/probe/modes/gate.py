"""Records what a whole job computes and leaves behind, in lock step with another run of it."""

import contextlib
import math
import os
import sys
import threading
import time
from collections import defaultdict
from typing import Any

from ...model.gating import Call, GateRun, GateUpdate, Moved, SavedFile, Sketch
from ..collectors.graphs import Graphs
from ..collectors.optimizers import Optimizers
from ..hooks.digests import digest
from ..hooks.imports import when_imported, wrap
from ..hooks.loops import Observer, Pass
from ..hooks.work import Event, tensors_in
from ..orders import GateOrders
from ..process.session import Session
from ..proof.census import census_of_this_process
from ..proof.coverage import LineCoverage
from ..proof.draws import FixedDraws
from ..proof.fast_forward import FastForward
from ..proof.leftovers import files_written
from ..proof.lockstep import LockStep
from ..proof.long_sums import ExactLongSums
from ..proof.printing import Printing, warp_clocks
from ..proof.sketches import form_of, sketch
from ..proof.tape import Tape, Wishes
from .collecting import Collecting

MOST_CALLS = 2000
"""Between two updates."""
MOST_BATCHES = 8
GRACE_SECONDS = 3
"""After the time limit, for the step under way."""


class GateMode(Observer):
    lets_loops_doze = True

    def __init__(self, session: Session, orders: GateOrders) -> None:
        self.session, self.orders = session, orders
        self.began = time.time() - 0.02  # a file's time may lag behind the clock
        self.census, self.coverage = census_of_this_process(), LineCoverage(session.sites, orders.changed_lines)
        self.run = Collecting(session)
        self.work, self.graphs, self.optimizers = self.run.work, self.run.use(Graphs), self.run.use(Optimizers).known
        self.graphs.active = bool(self.orders.carrying)
        self.draws: FixedDraws | None = None
        when_imported("torch", self._fix_draws)
        self.tape = Tape(os.path.join(session.spec.tapes, f"{self.orders.tape} {session.rank}"), session.beat)
        wishes = Wishes(os.path.join(session.spec.tapes, self.orders.wishes))
        self.route = FastForward(session, orders, self.tape, wishes, self.census, self.coverage)
        self.route.on_training_end = self._note_state
        self.lock_step = LockStep(self.work, self.census, self.tape, self.orders.jitter)
        self.lock_step.leaders_next = None if self.route.is_leader else self.route.next_update
        self.lock_step.on_update, self.lock_step.has_optimizer = self._note_update, lambda: bool(self.optimizers)
        self.printing = Printing(self._moment)
        self.updates: list[GateUpdate] = []
        self.calls: list[Call] = []
        self.losses: list[float] = []
        self.batches: list[str] = []
        self.clipping: list[float] = []
        when_imported("torch", self._watch_clipping)
        self.state: dict[str, list[Sketch]] = {}
        self.files: list[SavedFile] = []
        self.opened: set[str] = set()
        self._changed_names = {os.path.basename(file) for file in self.orders.changed_files}
        self.leaves_autocast_on = self.is_overdue = False
        self.work.before.append(self._note_loss)
        self.work.after.insert(0, self._after)
        if self.orders.has_exact_sums:
            ExactLongSums(self.work)
        for listeners in (self.work.before, self.work.after):
            self.coverage.sit_out(listeners)
        if self.orders.role == "control":
            warp_clocks(session.sites)
        when_imported("torch._dynamo", lambda _: self._choose_eager())
        threading.Thread(target=self._keep_time, daemon=True).start()
        if self._changed_names:
            sys.addaudithook(self._audit)
        self.coverage.rest_with(session.loops)
        self.coverage.start()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        path = arguments[0] if event == "open" else None
        if isinstance(path, str | os.PathLike) and os.path.basename(path) in self._changed_names:
            self.opened.add(self.session.sites.user_file(os.path.abspath(path)) or "")

    def _fix_draws(self, torch: Any) -> None:
        self.draws = FixedDraws(torch) if self.orders.fixes_draws and not self.session.is_parent else None

    def _watch_clipping(self, torch: Any) -> None:
        @wrap(torch.nn.utils, "clip_grad_norm_")
        def _(clip: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
            norm = clip(parameters, max_norm, *args, **kwargs)
            if not torch.compiler.is_compiling():
                self.clipping += [value if math.isfinite(value) else -1 for value in (float(max_norm), float(norm))]
            return norm

    def _choose_eager(self) -> None:
        """Compiled lines cannot be seen to run, so the first step runs them as they are written."""
        compiler = sys.modules["torch"].compiler
        if hasattr(compiler, "set_stance") and not compiler.is_compiling():
            with contextlib.suppress(RuntimeError):  # within a compiled call
                is_first = not (self.route.totals.updates or self.route.totals.evaluations > 1)
                compiler.set_stance("force_eager" if is_first else "default")

    def _keep_time(self) -> None:
        time.sleep(self.orders.limit_seconds)
        self.is_overdue = True
        time.sleep(GRACE_SECONDS)
        if not self.session.is_parent:
            self.session.finish()

    def _moment(self) -> dict[str, Any]:
        totals = self.route.totals
        has_begun = bool(totals.evaluations or totals.training_calls or totals.backwards)
        return {"update": len(self.updates), "has_begun": has_begun, "changed_lines": self.coverage.latest()}

    def enter(self, current: Pass) -> None:
        self.route.enter(current)

    def proceed(self, current: Pass) -> bool:
        if current.key in self.orders.carrying:
            self._watch_graphs(current)
        totals = current.notes and current.notes.at_step
        going_on = self.route.proceed(current)
        if current.notes and current.notes.at_step is not totals:
            if self.is_overdue:
                self.session.finish()
            if current.notes.kind == "training":
                self.leaves_autocast_on |= any(map(self.work.torch.is_autocast_enabled, ("cpu", "cuda")))
            if "torch._dynamo" in sys.modules and current.notes.ran <= 2:
                self._choose_eager()
        return going_on

    def _watch_graphs(self, current: Pass) -> None:
        if current.done:
            self.graphs.look_at_variables(current.key, self.session.compiler.loops.get(current.key))
        if current.key == self.orders.step:
            self.run.in_step = True
            self.run.begin_step()

    def leave(self, current: Pass) -> None:
        self.run.in_step &= current.key != self.orders.step
        self.route.leave(current)

    def _after(self, event: Event) -> None:
        self.route.count(event, may_train=self.work.torch.is_grad_enabled() and bool(self.optimizers))
        if event.kind == "data" and hasattr(event.subject, "__next__") and len(self.batches) < MOST_BATCHES:
            self.batches += [] if event.result is None else [digest(event.result)]
        elif event.kind == "forward" and len(self.calls) < MOST_CALLS:
            self._note_call(event)

    def _note_call(self, event: Event) -> None:
        given, made = (_plain_tensors(value) for value in (event.arguments, event.result))
        if outputs := [tensor for tensor in made if tensor.is_floating_point()][:2]:
            shapes = " to ".join(str(list(tensor.shape)) for tensor in (*given[:1], *outputs))
            self.calls.append(
                Call(
                    model=type(event.subject).__name__,
                    shapes=shapes,
                    training=event.subject.training,
                    inputs=[sketch(tensor) for tensor in given[:1]],
                    outputs=[sketch(tensor) for tensor in outputs],
                )
            )

    def _note_loss(self, event: Event) -> None:
        if event.kind == "backward" and not event.arguments.get("returns_gradients"):
            self.losses += [float(each.detach().float().mean()) / self.lock_step.loss_scale for each in event.subject]

    def _note_update(self, parameters: dict[int, Moved]) -> None:
        loss = sum(self.losses) if self.losses else None
        self.updates.append(
            GateUpdate(
                place=self.route.place(),
                time=time.time(),
                loss=loss if loss is None or math.isfinite(loss) else None,
                is_finite=math.isfinite(loss or 0),
                calls=self.calls,
                parameters=parameters,
                clipping=self.clipping,
                drew=bool(self.draws and self.draws.after_update()),
                changed_lines=self.coverage.latest(),
            )
        )
        self.calls, self.losses, self.clipping = [], [], []
        if self.route.is_leader and not self.route.courses and self.route.itinerary.spent > self.orders.seconds:
            self.session.finish()  # a loop in installed code, in which nothing can be skipped
        self.route.totals = self.route.totals._replace(updates=len(self.updates))

    def _note_state(self) -> None:
        """Of every model, also an averaged copy that no optimizer knows. They may be gone when the script ends."""
        found: defaultdict[str, list[Sketch]] = defaultdict(list)
        for model in self.census.models():
            for module in model.modules():
                buffers = {n: b for n, b in module._buffers.items() if n not in module._non_persistent_buffers_set}
                for name, tensor in (*module._parameters.items(), *buffers.items()):
                    if tensor is not None and not tensor.is_meta and not self.work.torch.nn.parameter.is_lazy(tensor):
                        found[f"{type(module).__name__}.{name} {form_of(tensor)}"].append(sketch(tensor))
        for optimizer in (optimizer for optimizer, record in self.optimizers if record.steps):
            rates = sorted({float(group.get("lr") or 0) for group in optimizer.param_groups})
            found[f"{type(optimizer).__name__}.lr {len(rates)}"].append(Sketch(math.hypot(*rates), rates))
        for scheduler in self.census.plateaus():
            numbers = [scheduler.factor, scheduler.patience, scheduler.cooldown, float(scheduler.last_epoch > 0)]
            found["ReduceLROnPlateau.setting"].append(Sketch(math.hypot(*numbers), numbers))
        self.state = dict(found)

    def close(self, ended: str) -> None:
        self.route.close(ended)
        if ended == "completed" and self.session.rank == 0:
            self.files = files_written(self.session.spec, self.began)

    def result(self) -> GateRun:
        return GateRun(
            **self.run.fields(),
            steps=len(self.updates),
            executed=self.coverage.executed(),
            parameters=self.lock_step.described,
            updates=self.updates,
            last_calls=self.calls,
            last_changed_lines=self.coverage.latest(),
            batches=self.batches,
            state=self.state,
            printed=self.printing.lines,
            files=self.files,
            skips=self.route.skips,
            unreached=self.route.unreached,
            opened=sorted(self.opened),
            loops=self.route.finished,
            undecided=self.route.forecast.undecided(),
            passes=self.draws.passes if self.draws else [],
            leaves_autocast_on=self.leaves_autocast_on,
            outlasted=self.route.outlasted,
        )


def _plain_tensors(value: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(value) if not (tensor.is_nested or tensor.is_sparse or tensor.is_meta)]


observe = GateMode
