"""Lines of JSON between two nodes. Each side sends a pulse, so that a node which freezes or vanishes is noticed."""

import contextlib
import json
import select
import socket
import threading
import time
from typing import Any

from advisor.model.base import AdvisorError

PULSE_SECONDS = 2
SILENCE_SECONDS = 30

Message = dict[str, Any]


class NodeLost(AdvisorError):
    """The check cannot go on, as opposed to one run having failed."""


class Link:
    def __init__(self, connection: socket.socket, name: str) -> None:
        self.socket, self.name = connection, name
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(SILENCE_SECONDS)
        self._buffer = bytearray()
        self._messages: list[Message] = []
        self._heard = time.monotonic()
        self._lost: str | None = None
        self._sending, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._pulse, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        """A failure shows at the next `receive`, after whatever the other node had still said."""
        with contextlib.suppress(OSError), self._sending:
            if not self._lost:
                self.socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def poll(self, seconds: float = 0) -> Message | None:
        while not self._messages and not self._lost and select.select([self.socket], [], [], seconds)[0]:
            self._read()
            seconds = 0
        if self._messages:
            return self._messages.pop(0)
        if not self._lost and time.monotonic() - self._heard > SILENCE_SECONDS:
            self._lost = f"has been silent for {SILENCE_SECONDS} s"
        if self._lost:
            raise NodeLost(f"{self.name} {self._lost}, so the check cannot go on.")
        return None

    def receive(self) -> Message:
        while not (message := self.poll(PULSE_SECONDS)):
            pass
        return message

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self.socket.setblocking(False)
            self.socket.recv(1 << 20)  # unread pulses would reset the connection, and lose our last message
        self.socket.close()

    def _read(self) -> None:
        try:
            data = self.socket.recv(1 << 20)
        except OSError:
            data = b""
        self._heard = time.monotonic()
        self._buffer += data
        if not data:
            self._lost = "is gone"
        elif b"\n" in data:
            *lines, self._buffer = self._buffer.split(b"\n")
            try:
                self._messages += [{"kind": None, **json.loads(line)} for line in lines if line]
            except (ValueError, TypeError):
                self._lost = "is not an advisor"

    def _pulse(self) -> None:
        with contextlib.suppress(OSError):
            while not self._closed.wait(PULSE_SECONDS):
                with self._sending:
                    self.socket.sendall(b"\n")
