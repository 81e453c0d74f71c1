"""Lines of JSON to the launcher, and its word to go on."""

import json
import os
import socket
from typing import Literal, NamedTuple

from ..spec import Spec


class Message(NamedTuple):
    kind: Literal[
        "hello", "alive", "idle", "paused", "done", "exit", "too much input",
        "child", "child started", "trains", "rank", "needs ranks",
    ]  # fmt: skip
    role: Literal["keeper", "script", "parent", "child"] | None = None
    token: str = ""
    pid: int = 0
    rank: int = 0
    """These four come with `hello`."""
    function: str = ""
    """That a child runs."""
    ranks: int | None = None
    status: int = 0
    """Of the script's process, or 1 for a run that is `done` because the script crashed."""

    def encoded(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


class Channel:
    def __init__(self, spec: Spec, role: Literal["keeper", "script", "parent", "child"], rank: int = 0) -> None:
        self.socket = socket.create_connection(("127.0.0.1", spec.port), timeout=None)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send(Message("hello", role, spec.token, os.getpid(), rank))

    def send(self, message: Message) -> None:
        try:
            self.socket.sendall(message.encoded())
        except OSError:
            os._exit(1)  # an exception would run the script's `finally`

    def wait(self) -> bool:
        """Block until the launcher says to go on (True) or is gone (False)."""
        try:
            return bool(self.socket.recv(1))
        except OSError:
            return False
