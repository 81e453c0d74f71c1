"""One run in one process: observe the script, and hand in the recording."""

import contextlib
import importlib
import json
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

from ...model.record import as_json
from ...model.scouting import Ending
from .. import faults
from ..frameworks import follow_frameworks
from ..hooks import machine
from ..hooks.imports import when_imported
from ..hooks.instrument import Compiler
from ..hooks.loops import Loops, Observer
from ..hooks.sites import Sites
from ..isolation import network, tiers
from ..isolation.services import switch_off_services
from ..memory.shrinking import Shrinking, limit_cards
from ..memory.split_evaluation import split_evaluation
from ..preview.device import PretendGpu
from ..preview.standins import missed_gpu
from ..spec import Spec
from . import ranks, script
from .channel import Channel, Message

HEARTBEAT_SECONDS = 0.5


class Session:
    def __init__(self, spec: Spec, rank: int | None) -> None:
        """Without a rank, this is the process of a script that starts its ranks itself."""
        self.spec = spec
        self._finishing = threading.RLock()
        self.entry = spec.target
        self.our_place: str | None = None
        self.rank, self.is_parent = rank or 0, rank is None
        self.inherited: dict[str, Any] = {}
        """What the process that started this rank had recorded by then."""
        self.sites = Sites(spec)
        self.shrinking = Shrinking(spec.batch_divisor) if spec.batch_divisor > 1 else None
        if spec.evaluation_divisor > 1:
            when_imported("torch", partial(split_evaluation, spec.evaluation_divisor))
        self.begin()
        self.preview = PretendGpu.of_this_process(self.sites) if spec.preview else None
        when_imported("torch", machine.keep_peak_across_resets)

    def begin(self, after_seconds: float = 0) -> None:
        """A late fork begins anew, with its own orders, after the seconds that its set-up took."""
        orders = self.spec.orders
        self.started = self._last_beat = perf_counter() - after_seconds
        self.pid = os.getpid()
        self.channel = Channel(self.spec, "parent" if self.is_parent else "script", self.rank)
        self.loops = Loops(orders.followed_loops)
        if awaited := orders.lead_in:
            self.loops.wait_for(awaited, self.beat)
        self.compiler = Compiler(self.sites, only=None if orders.traces_setup else orders.followed_loops)
        if self.shrinking:
            self.compiler.readers.append(self.shrinking.rewrite)
        if self.spec.card_limit_bytes:
            when_imported("torch", partial(limit_cards, self.spec.card_limit_bytes))

    def new_observer(self) -> Observer:
        mode = importlib.import_module(f"..modes.{self.spec.mode}", __package__)
        observer: Observer = mode.observe(self, self.spec.orders)
        return observer

    def execute(self, main: Callable[[], object]) -> NoReturn:
        try:
            main()
        except BaseException as error:
            sys.settrace(None)
            if not (isinstance(error, SystemExit) and not error.code):
                self.our_place = faults.our_place(error)
                self.finish("crashed", script.describe(error))
        self.finish("completed")

    def beat(self) -> None:
        """Tell the launcher that the script still works."""
        if perf_counter() - self._last_beat > HEARTBEAT_SECONDS:
            self._last_beat = perf_counter()
            self.channel.send(Message("alive"))

    def save(self, ended: Ending, error: str | None = None) -> None:
        """Write the recording as it stands."""
        recording = self.loops.observer.result()
        recording.ended, recording.error, recording.our_place = ended, error, self.our_place
        recording.cut, recording.rank, recording.faults = self.loops.cut, self.rank, faults.noted
        recording.seconds = perf_counter() - self.started
        recording.missed_gpu = self.spec.mode == "scout" and ended != "stopped" and missed_gpu(self.sites)
        result = as_json(recording)
        for key in self.inherited.keys() & result.keys():
            result[key] = _merged(result[key], self.inherited[key])
        path = os.path.join(self.spec.folder, f"result{self.rank}.json")
        with open(path + ".part", "w", encoding="utf-8") as file:
            json.dump(result, file)
        os.replace(path + ".part", path)

    def finish(self, ended: Ending = "stopped", error: str | None = None) -> NoReturn:
        """End here, without the script's `finally` and `atexit`."""
        sys.settrace(None)
        if os.getpid() == self.pid:
            self._finishing.acquire()  # an observer's own thread may end the run too
        try:
            for stream in (sys.stdout, sys.__stdout__, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()  # type: ignore[union-attr]
            if os.getpid() == self.pid:
                faults.safely(self.loops.observer.close, ended)
                self.save(ended, error)
                self.channel.send(Message("done", status=ended == "crashed"))
                self.channel.wait()  # other ranks may still need this one
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)


def protect(spec: Spec) -> None:
    """What every interpreter of a run needs, observed or not."""
    tiers.guard(spec)
    network.guard(spec)
    switch_off_services(spec)
    follow_frameworks(spec)
    ranks.meet_in_private(spec)


def _merged(own: Any, inherited: Any) -> Any:
    if isinstance(own, dict):
        return inherited | {key: _merged(value, inherited.get(key, value)) for key, value in own.items()}
    if isinstance(own, list):
        # An option that both declared was parsed by the parent, so the parent's record comes first.
        return [*inherited, *(each for each in own if each not in inherited)]
    return own or inherited
