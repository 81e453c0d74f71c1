"""Goes through the whole job in a few steps, and records who holds its memory."""

import contextlib
import os
import sys
import threading
import time
from functools import partial
from types import FrameType
from typing import Any

from ...model.base import Site
from ...model.memory import HOST
from ...model.weighing import WeighedLoss, Weighing
from ..collector import CollectingRun
from ..collectors.optimizers import Optimizers
from ..hooks import machine
from ..hooks.imports import when_imported
from ..hooks.loops import Observer, Pass
from ..hooks.sites import identity
from ..hooks.work import Event, Work
from ..memory import losses
from ..memory.largest_batch import LargestBatch
from ..memory.module_calls import ModuleCalls
from ..memory.moments import Moments
from ..orders import WeighOrders
from ..process.session import Session
from ..proof.census import census_of_this_process
from ..proof.coverage import LineCoverage
from ..proof.draws import random_state
from ..proof.fast_forward import FastForward
from ..proof.tape import Tape, Wishes


class WeighMode(Observer):
    lets_loops_doze = True

    def __init__(self, session: Session, orders: WeighOrders) -> None:
        self.session, self.orders, self.work = session, orders, Work(session.loops)
        self.optimizers = CollectingRun(session.sites, self.work).use(Optimizers).known
        self.coverage = LineCoverage(session.sites, {})
        tape = Tape(os.path.join(session.spec.folder, f"tape {session.rank}"), session.beat)
        wishes = Wishes(os.path.join(session.spec.folder, "wishes"))
        self.route = FastForward(session, orders, tape, wishes, census_of_this_process(), self.coverage)
        self.largest = LargestBatch(self.work, session.beat)
        if orders.is_thorough:
            when_imported("torch", self.largest.install)
        self.moments: Moments | None = None
        self.calls: ModuleCalls | None = None
        self.losses: dict[object, WeighedLoss] = {}
        self.forward_stacks: list[list[Site]] = []
        self.worker_bytes = self.state_at_forward = 0
        self.has_ended = False
        self.work.before.append(self._before)
        self.work.after.append(self._after)
        for listeners in (self.work.before, self.work.after):
            self.coverage.sit_out(listeners)
        threading.Thread(target=self._keep_time, daemon=True).start()
        self.coverage.rest_with(session.loops)
        self.coverage.start()

    def _keep_time(self) -> None:
        time.sleep(self.orders.limit_seconds)
        if not self.session.is_parent:
            self.session.finish()

    def _start(self, event: Event) -> None:
        compiler = self.work.torch.compiler
        if "torch._dynamo" in sys.modules and hasattr(compiler, "set_stance"):
            with contextlib.suppress(RuntimeError):  # within a compiled call
                compiler.set_stance("force_eager")
        self.moments = Moments(self.work.torch, self.session.sites)
        parts = self.session.spec.evaluation_divisor
        self.calls = ModuleCalls(self.work, self.session.sites, self.moments, self.orders.is_thorough, parts)
        self.moments.before(event)
        self.calls.enter(event.subject, event.arguments)  # its hooks come too late for this call

    def _before(self, event: Event) -> None:
        if self.moments:
            self.moments.before(event)
        elif self.orders.follows_tensors and event.kind != "data":
            self._start(event)
        if not self.orders.is_thorough:
            return
        if self.moments and event.kind == "forward" and self.work.torch.is_grad_enabled():
            self.state_at_forward = self.state_at_forward if self.forward_stacks else random_state()
            self.forward_stacks = [*self.forward_stacks[:20], self.session.sites.stack()]
        elif self.moments and event.kind == "backward":
            self._note_loss(self.moments, event)

    def _note_loss(self, moments: Moments, event: Event) -> None:
        frame, stacks, self.forward_stacks = next(self.session.sites.frames(), None), self.forward_stacks, []
        given = moments.last_input
        if not (frame and stacks and given and given[0] and self.calls and len(event.subject) == 1):
            return
        with self.work.torch._C._DisableTorchDispatch():
            seen = self._described(event.subject[0], frame, stacks, given[0][0], self.calls)
        known = self.losses.setdefault(identity([seen.site]), seen)
        known.is_a_mean, known.ignoring = known.is_a_mean and seen.is_a_mean, known.ignoring or seen.ignoring
        known.is_a_sum &= seen.is_a_sum
        known.uses_batch_statistics, known.draws = seen.uses_batch_statistics, known.draws or seen.draws

    def _described(
        self, loss: Any, frame: FrameType, stacks: list[list[Site]], rows: int, calls: ModuleCalls
    ) -> WeighedLoss:
        variables = losses.tensors_by_name(self.work.torch, frame)
        numbers = partial(losses.numbers_by_name, self.work.torch, frame)
        is_a_mean, ignoring = losses.read(loss, variables, rows)
        return WeighedLoss(
            site=self.session.sites.of(frame),
            forward_stacks=stacks,
            variables={name: len(tensor) for name, tensor in variables.items()},
            means=numbers(lambda each: losses.read(each, {}, rows) == (True, None)),
            sums=numbers(lambda each: losses.is_a_sum(each.grad_fn)),
            ratios=numbers(lambda each: losses.is_a_ratio(each.grad_fn)),
            rows=rows,
            is_a_mean=is_a_mean,
            is_a_sum=losses.is_a_sum(loss.grad_fn),
            is_made_of_ratios=losses.is_made_of_ratios(loss.grad_fn),
            ignoring=ignoring,
            uses_batch_statistics=calls.uses_batch_statistics,
            draws=random_state() != self.state_at_forward,
        )

    def _after(self, event: Event) -> None:
        if self.moments and "tick" in event.notes:
            self.moments.after(event)
        self.route.count(event, may_train=self.work.torch.is_grad_enabled() and bool(self.optimizers))
        totals = self.route.totals
        if event.kind == ("update" if self.optimizers else "backward"):
            self.route.totals = totals = totals._replace(updates=totals.updates + 1)
            self.worker_bytes = max(self.worker_bytes, machine.workers_private_bytes())
        has_seen_enough = totals.updates > 1 or (not self.optimizers and totals.evaluations > 1)
        if has_seen_enough and self.route.itinerary.spent > self.orders.working_seconds:
            self.session.finish()

    def enter(self, current: Pass) -> None:
        self.route.enter(current)

    def proceed(self, current: Pass) -> bool:
        if self.moments:
            self.moments.end_iteration()
        if self.orders.is_thorough and current.key == self.orders.step and current.sources:
            self.largest.look_into(current)
        return self.route.proceed(current)

    def leave(self, current: Pass) -> None:
        self.route.leave(current)

    def close(self, ended: str) -> None:
        self.has_ended = ended == "completed"
        if self.moments:
            self.moments.storages.is_paused = True
            self.moments.close()

    def result(self) -> Weighing:
        device = next((f"cuda:{card}" for card in machine.used_gpus()), HOST)
        on_card = device != HOST
        capacity = machine.device_capacity_bytes() if on_card else machine.resident_limit_bytes()
        details: dict[str, Any] = {}
        if self.moments and self.calls:
            details = {
                "uses": sorted(self.moments.uses(self.has_ended), key=lambda use: use.device != device),
                "loads": self.moments.loads_on(device),
                "models": self.calls.models,
                "blocks": list(self.calls.blocks.values()),
                "calls": list(self.calls.calls.values()),
                "losses": list(self.losses.values()),
            }
            for peak in (peak for use in details["uses"] if use.device == HOST for peak in use.peaks):
                peak.total_bytes += self.worker_bytes * (peak.moment != "set-up")
        return Weighing(
            **details,
            device=device,
            peak_bytes=machine.most_bytes_in_use(device) + self.worker_bytes * (not on_card),
            capacity_bytes=capacity and capacity + (machine.context_bytes(device) if on_card else 0),
            batches=self.largest.found,
            batch_sizes=self.session.shrinking.batch_sizes if self.session.shrinking else None,
        )


observe = WeighMode
