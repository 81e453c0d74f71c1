"""Follows the script into the processes that it starts with `multiprocessing`.

Every child is isolated and sees the patched source. In the first run, a child that begins to train says so. From then
on the children that run its function are the ranks: each has a session, and the script's own process only starts them.
"""

import contextlib
import functools
import json
import os
import runpy
import sys
import threading
import types
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

from ..hooks.imports import when_imported, wrap
from ..hooks.instrument import Compiler
from ..hooks.sites import Sites
from ..orders import GateOrders, ScoutOrders
from ..preview.device import PretendGpu
from ..proof.coverage import LineCoverage
from ..proof.draws import seed_fetches
from ..spec import Spec
from .channel import Channel, Message
from .seeds import seed_everything, seed_fork
from .session import Session, protect
from .starting import BOOTSTRAP

POOLS = ("multiprocessing.", "concurrent.", "torch.utils.data.")
"""Their workers serve tasks until they are told to stop, so they are never ranks."""
FROM_THE_PARENT = ("options", "configs", "sources", "executed", "downloads_read", "changed_environment", "entry")
"""What a recording takes over from the process that parsed the arguments and started the ranks."""

_entered: set[str] = set()


@dataclass(frozen=True)
class Role:
    function: str
    rank: int | None
    """None in the first run, where it is not yet known whether the child trains."""
    started: float


class Children:
    """One for each interpreter. Forks inherit it."""

    def __init__(self, spec: Spec, script_session: Session | None = None) -> None:
        self.spec, self.script_session = spec, script_session
        self.announced: list[Any] = []
        self.rank_session: Session | None = None
        self._starting = threading.local()
        self.describe_parent: Callable[[], dict[str, Any]] = dict
        when_imported("multiprocessing.process", self._watch_processes)
        when_imported("multiprocessing.spawn", self._reach_fresh_interpreters)
        when_imported("multiprocessing.forkserver", self._reach_the_fork_server)

    def join(self) -> None:
        """As Python does before it exits."""
        for process in (process for process in self.announced if not process.daemon):
            with contextlib.suppress(ValueError):  # the script has closed it
                process.join()

    def _watch_processes(self, module: Any) -> None:
        @wrap(module.BaseProcess, "start")
        def _(start: Any, process: Any) -> None:
            role = self._starting.role = process._advisor_role = self._announce(process)
            try:
                start(process)
            finally:
                self._starting.role = None
            if role and self.script_session:
                self.script_session.channel.send(Message("child started"))

        @wrap(module.BaseProcess, "_bootstrap")
        def _(bootstrap: Any, process: Any, *args: Any, **kwargs: Any) -> Any:
            if fields := getattr(process, "_advisor_role", None):
                process.run = functools.partial(self._play, Role(**fields), process, process.run)
            return bootstrap(process, *args, **kwargs)

    def _reach_fresh_interpreters(self, spawn: Any) -> None:
        @wrap(spawn, "get_preparation_data")
        def _(prepare: Any, name: str) -> Any:
            return prepare(name) | {"advisor": _Entry(self.spec.path, getattr(self._starting, "role", None))}

    def _reach_the_fork_server(self, forkserver: Any) -> None:
        """It imports the script, from Python 3.14 on, and any module that it is told to preload."""

        @wrap(forkserver.ForkServer, "ensure_running")
        def _(ensure: Any, server: Any) -> None:
            if self.spec.rank_function:  # a rank has to import the user's code itself, to have its loops followed
                server._preload_modules = []
            ensure(server)

        @wrap(forkserver.util, "spawnv_passfds")
        def _(start: Any, path: Any, words: list[Any], handles: Any) -> Any:
            code = words.index("-c") + 1 if "-c" in words else 0
            if "multiprocessing.forkserver import" in str(words[code]) and not self.spec.rank_function:
                arguments = BOOTSTRAP, {"arguments": (self.spec.path, None)}, "_advisor_child"
                words = [
                    *words[:code],
                    f"import runpy; runpy.run_path(*{arguments!a}); {words[code]}",
                    *words[code + 1 :],
                ]
            return start(path, words, handles)

    def _announce(self, process: Any) -> dict[str, Any] | None:
        """The child's role, in plain values: it is pickled with the process."""
        session, function = self.script_session, _function_of(process)
        if not session or session.pid != os.getpid() or str(getattr(function, "__module__", "")).startswith(POOLS):
            return None
        name = getattr(function, "__qualname__", type(function).__qualname__)
        if isinstance(self.spec.orders, ScoutOrders) and self.spec.orders.finds_ranks:
            self.announced.append(process)
            session.channel.send(Message("child", function=name))
            return asdict(Role(name, None, session.started))
        if name != self.spec.rank_function:
            return None
        if not self.announced:
            seen = self.describe_parent()
            with open(os.path.join(self.spec.folder, "parent.json"), "w", encoding="utf-8") as file:
                json.dump({key: seen[key] for key in FROM_THE_PARENT if key in seen}, file)
        self.announced.append(process)
        session.channel.send(Message("rank"))
        return asdict(Role(name, len(self.announced) - 1, session.started))

    def _play(self, role: Role, process: Any, run: Callable[[], None]) -> None:
        if role.rank is None:
            _report_training(self.spec, role, on_forward=_is_torch_spawn(process))
            run()
            return
        if not self.rank_session:
            seed_fork(role.rank)
            self.rank_session = _rank_session(self.spec, role)
        if _is_torch_spawn(process):  # its wrapper would turn a traceback into an exit status
            function, index, arguments = process._args[:3]
            run = functools.partial(function, index, *arguments)
        self.rank_session.execute(run)


class _Entry:
    """The first thing that a fresh child unpickles, before it imports the script. That loads the probe."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return runpy.run_path, (BOOTSTRAP, {"arguments": self.arguments}, "_advisor_child")


def enter_fresh_child(path: str, fields: dict[str, Any] | None) -> None:
    """Under the spawn and forkserver start methods, nothing of the parent's probe is left."""
    spec, role = Spec.load(path), Role(**fields) if fields else None
    if path in _entered:  # by the fork server, whose child this is
        return
    _entered.add(path)
    protect(spec)
    children = Children(spec)
    if role and role.rank is not None:
        seed_everything(spec, role.rank)
        children.rank_session = _rank_session(spec, role)
        _import_main_with(children.rank_session.compiler)
    else:
        sites = Sites(spec)
        if spec.preview:
            PretendGpu.of_this_process(sites)
        Compiler(sites, only=()).install()  # unlike Python's own loader, it reads through the mirror
        if isinstance(spec.orders, GateOrders):
            LineCoverage(sites, spec.orders.changed_lines).start()
            when_imported("torch", seed_fetches)


def _rank_session(spec: Spec, role: Role) -> Session:
    session = Session(spec, role.rank)
    session.started = role.started
    with open(os.path.join(spec.folder, "parent.json"), encoding="utf-8") as file:
        session.inherited = json.load(file)
    session.entry = session.inherited.pop("entry")
    session.loops.observer = session.new_observer()
    session.compiler.install()
    return session


def _import_main_with(compiler: Compiler) -> None:
    def import_main(path: str) -> None:
        main = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
        main.__file__ = path
        exec(compiler.compile(path), vars(main))
        sys.modules["__main__"] = main

    sys.modules["multiprocessing.spawn"]._fixup_main_from_path = import_main  # type: ignore[attr-defined]


def _is_torch_spawn(process: Any) -> bool:
    return getattr(process._target, "__module__", None) == "torch.multiprocessing.spawn"


def _function_of(process: Any) -> Any:
    function = process._args[0] if _is_torch_spawn(process) else process._target or type(process)
    return function.func if isinstance(function, functools.partial) else function


def _report_training(spec: Spec, role: Role, on_forward: bool) -> None:
    """The launcher then starts the run again, with these children as its ranks."""

    def report(world_size: int | None = None) -> NoReturn:
        channel = Channel(spec, "child")
        channel.send(Message("trains", function=role.function, ranks=world_size))
        channel.wait()
        os._exit(0)

    def watch_torch(torch: Any) -> None:
        wrap(torch.autograd, "backward")(lambda *_, **__: report())
        if on_forward:
            torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: report())

    def watch_groups(c10d: Any) -> None:
        @wrap(c10d, "_update_default_pg")  # reached however the script imported `init_process_group`
        def _(update: Any, group: Any) -> None:
            update(group)
            if group is not None:
                report(group.size())

    when_imported("torch", watch_torch)
    when_imported("torch.distributed.distributed_c10d", watch_groups)
