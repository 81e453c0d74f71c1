"""Lines of JSON to the launcher, and its word to go on."""

import json
import os
import socket
from typing import Any

from .spec import Spec


class Channel:
    def __init__(self, spec: Spec, role: str, rank: int = 0) -> None:
        self.socket = socket.create_connection(("127.0.0.1", spec.port), timeout=None)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send("hello", token=spec.token, role=role, rank=rank, pid=os.getpid())

    def send(self, kind: str, **fields: Any) -> None:
        try:
            self.socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        except OSError:
            os._exit(1)  # an exception would run the script's `finally`

    def wait(self) -> bool:
        """Block until the launcher says to go on (True) or is gone (False)."""
        try:
            return bool(self.socket.recv(1))
        except OSError:
            return False
