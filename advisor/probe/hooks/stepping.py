"""Steps through a script whose loops are known, with short epochs."""

from typing import Any

from ...model.scouting import LIBRARY_LOOP
from ..orders import StepOrders
from ..process.channel import Message
from ..process.session import Session
from .imports import when_imported, wrap
from .loops import Loops, Observer, Pass


def count_library_steps(loops: Loops, event: str) -> None:
    """Where the loop is in installed code, a step ends with each `update` or `backward`."""
    depth = 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            loops.library_step()

    def install(torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        if event == "update":
            register_optimizer_step_pre_hook(enter)
            register_optimizer_step_post_hook(leave)
            return

        @wrap(torch.autograd, "backward")
        def _(original: Any, *args: Any, **kwargs: Any) -> None:
            enter()
            original(*args, **kwargs)
            leave()

    when_imported("torch", install)


class Stepper(Observer):
    """Calls `begin_step` and `end_step`, and ends each loop at its limit so that the rest of the script is reached."""

    def __init__(self, session: Session, orders: StepOrders) -> None:
        self.session, self.orders = session, orders
        self.limits: dict[str, int | None] = orders.limits
        self.has_other_ranks = session.spec.ranks * session.spec.nodes > 1
        self.steps = 0
        self.in_step = False
        self.idle_steps: int = self.orders.idle_steps
        self._idle_in_pass = 0

    def start(self) -> None:
        """Call last, so that every other hook has seen an update before it ends the step."""
        if self.orders.step == LIBRARY_LOOP:
            count_library_steps(self.session.loops, self.orders.library_event)

    def begin_step(self) -> None:
        pass

    def end_step(self) -> None:
        pass

    def abandon_step(self) -> None:
        """The step that was begun found its loop at an end."""

    def proceed(self, current: Pass) -> bool:
        self.session.beat()
        limit = self.limits[current.key]
        if current.key != self.orders.step:
            return limit is None or current.done < limit or current.done == current.length()
        self._close_step()
        if not current.done:
            self._idle_in_pass = 0
        if self.idle_steps:
            self.idle_steps -= 1
            self._idle_in_pass += 1
            return True
        if self.steps >= self.orders.most_steps:
            self.session.finish()
        if current.done and current.done == current.length():
            return True
        if limit is not None and self.steps > current.done:
            limit = self.orders.later_steps or limit
        if limit is not None and current.done - self._idle_in_pass >= limit:
            return False
        self.in_step, current.notes = True, current.done
        self.begin_step()
        return True

    def leave(self, current: Pass) -> None:
        if current.key == self.orders.step:
            if self.in_step and current.notes == current.done:
                self.in_step = False
                self.abandon_step()
            self._close_step()
        if self.steps and not self.session.loops.stack:
            self.save_before_tail()

    def save_before_tail(self) -> None:
        """What follows training may take long, and the launcher need not wait for it."""
        self.session.save("stopped")
        self.session.channel.send(Message("idle"))

    def _close_step(self) -> None:
        if self.in_step:
            self.in_step = False
            self.end_step()
            self.steps += 1
