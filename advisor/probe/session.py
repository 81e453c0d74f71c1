"""One run in one process: observe the script, and hand in the recording."""

import contextlib
import importlib
import json
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

from . import faults, isolation, network, ranks, script
from .channel import Channel
from .frameworks import follow_frameworks
from .instrument import Compiler
from .loops import Loops, Observer
from .preview import Preview
from .services import switch_off_services
from .sites import Sites
from .spec import Spec
from .standins import missed_gpu

HEARTBEAT_SECONDS = 0.5


class Session:
    def __init__(self, spec: Spec, rank: int | None) -> None:
        """Without a rank, this is the process of a script that starts its ranks itself."""
        self.spec, self.settings = spec, spec.settings
        self.started = self._last_beat = perf_counter()
        self.pid = os.getpid()
        self._finishing = threading.RLock()
        self.entry = spec.target
        self.our_place: str | None = None
        self.rank, self.is_parent = rank or 0, rank is None
        self.inherited: dict[str, Any] = {}
        """What the process that started this rank had recorded by then."""
        self.channel = Channel(spec, "parent" if rank is None else "script", self.rank)
        self.sites = Sites(spec)
        self.loops = Loops()
        if awaited := spec.settings.get("lead_in"):
            self.loops.wait_for(awaited, self.beat)
        self.preview = Preview.of_this_process(self.sites) if spec.preview else None
        if self.preview and spec.mode == "survey":
            self.preview.ledger.follow(self.loops, spec.settings["step"])
        self.compiler = Compiler(self.sites, only=spec.settings.get("loops"))

    def new_observer(self) -> Observer:
        observer: Observer = importlib.import_module(f".modes.{self.spec.mode}", __package__).observe(self)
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
            self.channel.send("alive")

    def save(self, ended: str, error: str | None = None) -> None:
        """Write the recording as it stands."""
        result = self.loops.observer.result()
        for key in self.inherited.keys() & result.keys():
            result[key] = _merged(result[key], self.inherited[key])
        result.update(ended=ended, error=error, cut=self.loops.cut, rank=self.rank, faults=faults.noted)
        result.update(our_place=self.our_place, seconds=perf_counter() - self.started)
        if self.spec.mode == "scout" and ended != "stopped":
            result["missed_gpu"] = missed_gpu(self.sites)
        path = os.path.join(self.spec.folder, f"result{self.rank}.json")
        with open(path + ".part", "w", encoding="utf-8") as file:
            json.dump(result, file)
        os.replace(path + ".part", path)

    def finish(self, ended: str = "stopped", error: str | None = None) -> NoReturn:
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
                self.channel.send("done", failed=ended == "crashed")
                self.channel.wait()  # other ranks may still need this one
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)


def protect(spec: Spec) -> None:
    """What every interpreter of a run needs, observed or not."""
    isolation.guard(spec)
    network.guard(spec)
    switch_off_services(spec)
    follow_frameworks(spec)
    ranks.meet_in_private(spec)


def _merged(own: Any, inherited: Any) -> Any:
    if isinstance(own, dict):
        return inherited | {key: _merged(value, inherited.get(key, value)) for key, value in own.items()}
    if isinstance(own, list):
        # An option that both declared was parsed by the parent, so the parent's record comes first.
        return [*inherited, *(each for each in json.loads(json.dumps(own)) if each not in inherited)]
    return own or inherited
