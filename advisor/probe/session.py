"""One run in one process: set the probe up, execute the script, hand in the recording."""

import contextlib
import importlib
import json
import os
import sys
import tempfile
from time import perf_counter
from typing import Any, NoReturn

from . import isolation, script
from .channel import Channel
from .instrument import Compiler
from .loops import Loops
from .preview import Preview
from .seeds import seed_everything
from .services import switch_off_services
from .sites import Sites
from .spec import Spec

HEARTBEAT_SECONDS = 0.5


class Session:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.settings = spec, spec.settings
        self.started = self._last_beat = perf_counter()
        self.pid = os.getpid()
        self.entry = spec.target
        self.rank = int(os.environ["RANK"]) if spec.ranks > 1 else 0
        self.channel = Channel(spec, "script", self.rank)
        self.sites = Sites(spec)
        self.loops = Loops()
        self.preview = Preview(self.sites) if spec.preview else None
        self.compiler = Compiler(self.sites, only=spec.settings.get("loops"))

    def beat(self) -> None:
        """Tell the launcher that the script still works."""
        if perf_counter() - self._last_beat > HEARTBEAT_SECONDS:
            self._last_beat = perf_counter()
            self.channel.send("alive")

    def save(self, ended: str, error: str | None = None) -> None:
        """Write the recording as it stands."""
        result = self.loops.observer.result()
        result.update(ended=ended, error=error, cut=self.loops.cut, rank=self.rank, faults=self.loops.faults)
        path = os.path.join(self.spec.folder, f"result{self.rank}.json")
        with open(path + ".part", "w", encoding="utf-8") as file:
            json.dump(result, file)
        os.replace(path + ".part", path)

    def finish(self, ended: str = "stopped", error: str | None = None) -> NoReturn:
        """End here, without the script's `finally` and `atexit`."""
        sys.settrace(None)
        try:
            for stream in (sys.stdout, sys.__stdout__, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()  # type: ignore[union-attr]
            if os.getpid() == self.pid:
                self.save(ended, error)
                self.channel.send("done", failed=ended == "crashed")
                self.channel.wait()  # other ranks may still need this one
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)


def run(spec: Spec) -> NoReturn:
    if not hasattr(os, "fork"):
        isolation.enter(spec)
    for name in spec.hidden_variables:
        os.environ.pop(name, None)
    tempfile.tempdir = None
    session = Session(spec)
    mode: Any = importlib.import_module(f".modes.{spec.mode}", __package__)
    isolation.guard(spec)
    switch_off_services(spec)
    seed_everything(spec, session.rank)
    session.loops.observer = mode.observe(session)
    session.compiler.install()
    try:
        session.entry = script.prepare(spec)
        exec(session.compiler.compile(session.entry), vars(sys.modules["__main__"]))
    except BaseException as error:
        sys.settrace(None)
        if not (isinstance(error, SystemExit) and not error.code):
            session.finish("crashed", script.describe(error))
    session.finish("completed")
