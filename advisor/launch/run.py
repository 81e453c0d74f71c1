"""One live run, seen from outside: wait for it, pause it, read its recording, end it."""

import contextlib
import json
import math
import secrets
import select
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Self, TypeVar

import psutil

from advisor.launch.memory_guard import MemoryGuard
from advisor.model.base import AdvisorError
from advisor.model.scouting import Outcome
from advisor.probe.isolation.tiers import UNAVAILABLE
from advisor.probe.process.channel import Message
from advisor.probe.process.server import remove_tree
from advisor.probe.process.streams import LARGEST_INPUT_BYTES

Recording = TypeVar("Recording", bound=Outcome)
State = Literal["paused", "done"]

TAIL_SECONDS = 6
NOTICE_SECONDS = 15
NEXT_CHILD_SECONDS = 2
OUTPUT_LIMIT = 200_000


class RunFailed(AdvisorError):
    """The script hung, was killed, or ended without a word."""


class OutOfMemory(RunFailed):
    pass


class TierUnavailable(AdvisorError):
    pass


class TrainsInChildren(AdvisorError):
    """The work is done in processes that the script starts, so the run has to begin again with those as its ranks."""

    def __init__(self, function: str, count: int, world_size: int | None) -> None:
        super().__init__(f"The script trains in {count} child processes, which run `{function}`.")
        self.function, self.count, self.world_size = function, count, world_size


class NeedsRanks(AdvisorError):
    """The script was about to start itself again as other ranks, so the run has to begin again with all of them."""

    def __init__(self, count: int) -> None:
        super().__init__(f"The script trains on {count} devices. Give `--nproc-per-node {count}`.")
        self.count = count


class OutOfTime(Exception):
    """The budget ended while a run was under way."""


class GivenUp(Exception):
    """The run has taken longer than whoever waits for it has allowed."""


class Run:
    def __init__(self, folder: Path, ranks: int, timeout: float, deadline: float | None) -> None:
        """With no `ranks`, the script starts its own, and announces each."""
        self.folder, self.token, self.ranks = folder, secrets.token_hex(16), ranks
        self.progress: Callable[[str], None] = lambda _: None
        self.failed, self.given_up_at = False, math.inf
        self.guard = MemoryGuard(self._descendants)
        self._own_ranks = not ranks
        self._children: Counter[str] = Counter()
        self._training_child: Message | None = None
        self._last_child = math.inf
        self._others: set[socket.socket] = set()
        self.timeout, self.deadline = timeout, deadline
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self.listener.getsockname()[1]
        self._buffers: dict[socket.socket, bytes] = {}
        self._keeper: socket.socket | None = None
        self._keeper_process: psutil.Process | None = None
        self._scripts: dict[socket.socket, int] = {}
        self._states: dict[socket.socket, str] = {}
        self._stopped: list[psutil.Process] = []
        self._heard = self._started = self._noticed = time.monotonic()
        self._in_tail = self._has_worked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        remove_tree(str(self.folder))

    @property
    def is_alive(self) -> bool:
        return bool(self._descendants())

    def fork_into(self, folder: Path) -> None:
        """Asks a snapshot to start the run whose scratch this is."""
        for connection in self._scripts:
            connection.sendall(bytes(folder) + b"\n")

    def wait(self) -> State:
        """Until every rank has paused or the run is over."""
        self.begin_waiting()
        while not (state := self.poll()):
            pass
        return state

    def begin_waiting(self) -> None:
        self._heard = self._noticed = time.monotonic()

    def poll(self, also: Sequence[socket.socket] = ()) -> State | None:
        """A moment of waiting, which ends early when one of `also` can be read."""
        if self._training_child:
            self._hand_over(self._training_child.function, self._training_child.ranks)
        if self.failed or 0 < self.ranks <= len(self._states):
            return "paused" if set(self._states.values()) == {"paused"} and not self.failed else "done"
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise OutOfTime
        if time.monotonic() > self.given_up_at:
            raise GivenUp
        if excess := self.guard.excess():
            self.end()
            raise OutOfMemory(excess)
        quiet = time.monotonic() - self._heard
        if self._in_tail and quiet > min(TAIL_SECONDS, self.timeout):
            return "done"
        if quiet > self.timeout:
            raise RunFailed(
                f"The script hangs: no step was seen for {self.timeout:g} s. If its set-up or one step really "
                f"takes that long, raise --timeout.{self._last_words()}"
            )
        if time.monotonic() - self._noticed > NOTICE_SECONDS:
            self._say_it_is_running()
        self._receive(also)
        return None

    def pause(self) -> None:
        """Stop every descendant: idle threads spin, and loader workers would prefetch for free."""
        self._stopped = self._descendants()
        for process in self._stopped:
            with contextlib.suppress(psutil.Error):
                process.suspend()

    def resume(self) -> None:
        for process in self._stopped:
            with contextlib.suppress(psutil.Error):
                process.resume()
        self._stopped = []
        self._states.clear()
        for connection in self._scripts:
            with contextlib.suppress(OSError):
                connection.sendall(b".")

    def recordings(self, kind: type[Recording]) -> list[Recording]:
        """One for each rank that left one, a crashed rank first."""
        paths = sorted(self.folder.glob("result*.json"))
        found = [kind.model_validate_json(path.read_bytes()) for path in paths]
        if not found:
            raise RunFailed(f"The run left no recording.{self._last_words()}")
        return sorted(found, key=lambda recording: (recording.ended != "crashed", recording.rank))

    def output(self, stream: Literal["stdout", "stderr"]) -> str:
        with contextlib.suppress(FileNotFoundError), (self.folder / stream).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - OUTPUT_LIMIT))
            return file.read().decode(errors="replace")
        return ""

    def end(self) -> None:
        """Have the keeper end every descendant, and wait until it has."""
        self.listener.close()
        for process in self._descendants():  # where there is no subreaper, only we can find them
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self._keeper:
            with contextlib.suppress(OSError):
                self._keeper.shutdown(socket.SHUT_WR)
                self._keeper.settimeout(10)
                while self._keeper.recv(4096):
                    pass
        for connection in self._buffers:
            connection.close()
        self._keeper = self._keeper_process = None

    def _descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return self._keeper_process.children(recursive=True) if self._keeper_process else []
        return []

    def _receive(self, also: Sequence[socket.socket]) -> None:
        ready = select.select([self.listener, *self._buffers, *also], [], [], self.guard.pause_seconds)[0]
        for connection in sorted(set(ready) - set(also), key=lambda connection: connection is self._keeper):
            if connection is self.listener:
                accepted = self.listener.accept()[0]
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._buffers[accepted] = b""
                continue
            try:
                data = connection.recv(65536)
            except OSError:
                data = b""
            *lines, self._buffers[connection] = (self._buffers[connection] + data).split(b"\n")
            known = connection is self._keeper or connection in self._scripts or connection in self._others
            if not data or (lines and not known and self.token.encode() not in lines[0]):
                del self._buffers[connection]
                connection.close()
                if connection is self._keeper:
                    raise RunFailed("The process that watches the script was killed.")
                if self._own_ranks and connection in self._scripts and not self.failed:
                    raise RunFailed(f"Rank {self._scripts[connection]} died.{self._last_words()}")
                continue
            for line in lines:
                self._handle(connection, Message(**json.loads(line)))

    def _handle(self, connection: socket.socket, message: Message) -> None:
        self._heard, self._in_tail = time.monotonic(), message.kind == "idle"
        self._has_worked |= message.kind in ("alive", "paused", "idle")
        if message.kind == "hello" and message.role == "keeper":
            self._keeper, self._keeper_process = connection, psutil.Process(message.pid)
        elif message.kind == "hello" and message.role == "script":
            self._scripts[connection] = message.rank
        elif message.kind == "hello":
            self._others.add(connection)
        elif message.kind == "rank":
            self.ranks += 1
        elif message.kind == "child":
            self._children[message.function] += 1
            self._last_child = math.inf
        elif message.kind == "child started":
            self._last_child = time.monotonic()
        elif message.kind == "trains":
            self._training_child = message
        elif message.kind == "needs ranks":
            raise NeedsRanks(message.ranks or 0)
        elif message.kind == "too much input":
            raise AdvisorError(
                f"The script reads more than {LARGEST_INPUT_BYTES // 10**6} MB from standard input, which is too much "
                "to replay to every run. Have it read a file."
            )
        elif message.kind in ("paused", "done"):
            self._states[connection] = message.kind
            self.failed |= bool(message.status)
        elif message.kind == "exit" and not self.failed:
            raise self._unexpected_exit(message.status)

    def _hand_over(self, function: str, world_size: int | None) -> None:
        """One rank may be training before the last has been started, and they have to be counted."""
        count = self._children[function]
        if count == world_size or self._states or time.monotonic() - self._last_child > NEXT_CHILD_SECONDS:
            raise TrainsInChildren(function, count, world_size)

    def _unexpected_exit(self, code: int) -> AdvisorError:
        if code == UNAVAILABLE and not (self._scripts or self._others):
            return TierUnavailable(self.output("stderr").strip())
        if code >= 0:
            return RunFailed(f"The script's process ended abruptly with status {code}.{self._last_words()}")
        name = signal.Signals(-code).name
        if name == "SIGKILL":
            return OutOfMemory(
                f"The script was killed by SIGKILL. That usually means it ran out of memory.{self._last_words()}"
            )
        hint = "Run it with `python -X faulthandler` to see where."
        return RunFailed(f"The script was killed by {name}. {hint}{self._last_words()}")

    def _say_it_is_running(self) -> None:
        self._noticed = time.monotonic()
        said = (self.output("stdout") or self.output("stderr")).strip().splitlines()[-1:]
        last = "".join(f": {''.join(filter(str.isprintable, line))[:100]}" for line in said)
        doing = "running" if self._has_worked else "setting up"
        self.progress(f"The script is still {doing} after {self._noticed - self._started:.0f} s{last}")

    def _last_words(self) -> str:
        lines = (self.output("stderr") or self.output("stdout")).strip().splitlines()[-12:]
        return "\nIts last output:\n" + "\n".join(f"  {line[:300]}" for line in lines) if lines else ""
