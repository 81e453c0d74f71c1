"""Runs the set-up unobserved, stops at the fork point, and forks there for each run that the launcher asks for."""

import ast
import contextlib
import os
import random
import signal
import sys
from collections.abc import Callable
from time import perf_counter
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from ...model.scouting import Snapshot
from ..hooks import machine
from ..hooks.imports import wrap
from ..hooks.loops import Observer
from ..isolation import tiers
from ..orders import SnapshotOrders
from ..process import keeper, seeds
from ..process.channel import Message
from ..process.session import Session
from ..proof.census import census_of_this_process
from ..snapshot import forking, point
from ..snapshot.calls import Calls
from ..snapshot.takeover import Loaded, Takeover

ASKS_WITHOUT_STARTING_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"


class SnapshotMode(Observer):
    def __init__(self, session: Session, orders: SnapshotOrders) -> None:
        self.session, self.point = session, orders.point
        self.calls, self.loaded = Calls(), dict[str, Loaded]()
        self.obstacle: str | None = "it did not reach the end of its set-up"
        self.own_variable = os.environ.get(ASKS_WITHOUT_STARTING_CUDA)
        os.environ[ASKS_WITHOUT_STARTING_CUDA] = "1"
        session.loops.muted = True
        census_of_this_process()  # for the gate, which has to know the models that are made before the fork
        wrap(session.compiler, "compile")(self._compile)
        setattr(sys, point.STOP_HOOK, self._stop)

    def _compile(self, _: Any, path: str) -> CodeType:
        compiler, name = self.session.compiler, self.session.sites.user_file(path) or path
        with open(path, "rb") as file:
            source = file.read()
        tree = ast.parse(source, path)
        place = point.find(tree, self.point) if name == self.point.file else None
        compiler.mark_loops(path, tree)  # those of frames that a fork returns to
        if place:
            point.stop_at(place)
        self.calls.mark(name, tree)
        self.loaded[path] = Loaded(name, source, compile(tree, path, "exec", dont_inherit=True))
        return self.loaded[path].code

    def _stop(self, variables: Callable[[], object] | None) -> Any:
        self.obstacle = forking.obstacle()
        if self.obstacle:
            self.session.finish()
        if self.own_variable is None:
            os.environ.pop(ASKS_WITHOUT_STARTING_CUDA, None)
        self._fork_on_request()
        return self._go_on(sys._getframe(1), variables)

    def _fork_on_request(self) -> None:
        """Returns in the script's process of each run."""
        session = self.session
        forking.release_threads()
        machine.note_before_forking()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        session.save("stopped")
        seconds, state = perf_counter() - session.started, random.getstate()  # a fork seeds `random` anew
        on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        session.channel.send(Message("paused"))
        with session.channel.socket.makefile("rb") as requests:
            while (folder := requests.readline().rstrip(b"\n")) and os.fork():
                pass
        if not folder:
            os._exit(0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        session.channel.socket.close()
        files = forking.open_files()
        tiers.branch(session.spec, os.fsdecode(folder))
        forking.reopen(files)
        keeper.keep(session.spec)
        signal.signal(signal.SIGCHLD, on_child_exit or signal.SIG_DFL)
        random.setstate(state)
        seeds.carry_on()
        session.begin(after_seconds=seconds)

    def _go_on(self, frame: FrameType, variables: Callable[[], object] | None) -> Any:
        session = self.session
        session.sites.replaced = frame
        takeover = Takeover(session, self.point, self.loaded)
        session.loops.observer = session.new_observer()
        session.compiler.install()
        takeover.replace_code()
        rest = takeover.rest(frame.f_code.co_filename)
        if not variables:
            return exec(rest, frame.f_globals)
        cells = dict(zip(variables.__code__.co_freevars, variables.__closure__ or (), strict=True))
        closure = tuple(cells[name] if name in cells else CellType() for name in rest.co_freevars)
        return FunctionType(rest, frame.f_globals, closure=closure)()

    def result(self) -> Snapshot:
        called = {file.name: self.calls.called(file.name) for file in self.loaded.values()}
        return Snapshot(obstacle=self.obstacle, called=called)


observe = SnapshotMode
