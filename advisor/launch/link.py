"""Lines of JSON between two nodes. Each side sends a pulse, so that a node which freezes or vanishes is noticed.

Each line is signed with the nodes' shared secret, a challenge of its receiver's and its number. So it cannot be forged,
changed or played again by anyone who lacks the secret.
"""

import contextlib
import hmac
import itertools
import json
import secrets
import select
import socket
import threading
import time
from typing import Any

from advisor.model.base import AdvisorError

PULSE_SECONDS = 2
SILENCE_SECONDS = 30
SECRET_VARIABLE = "ADVISOR_SECRET"
CHALLENGE_BYTES = 32

Message = dict[str, Any]


class NodeLost(AdvisorError):
    """The check cannot go on, as opposed to one run having failed."""


class Link:
    def __init__(self, connection: socket.socket, name: str, secret: str, role: str) -> None:
        """`role` is `leader` or `follower`. It is signed too, or a line could be sent back to its writer."""
        self.socket, self.name = connection, name
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(SILENCE_SECONDS)
        self.secret, self.roles = secret.encode(), sorted(("leader", "follower"), key=role.__ne__)
        self._own_challenge, self._other_challenge = secrets.token_hex(CHALLENGE_BYTES).encode(), b""
        self._sent, self._received = itertools.count(), itertools.count()
        with contextlib.suppress(OSError):
            connection.sendall(self._own_challenge + b"\n")
        self._buffer = bytearray()
        self._messages: list[Message] = []
        self._heard = time.monotonic()
        self._lost: str | None = None
        self._sending, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._pulse, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        """A failure shows at the next `receive`, after whatever the other node had still said."""
        text = json.dumps({"kind": kind, **fields}).encode()
        with contextlib.suppress(OSError), self._sending:
            while not self._other_challenge and not self._lost:
                self._read()
            if not self._lost:
                signature = self._signature(self.roles[0], self._other_challenge, next(self._sent), text)
                self.socket.sendall(signature + b" " + text + b"\n")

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
                for line in filter(None, lines):
                    self._take(bytes(line))
            except (ValueError, TypeError):
                self._lost = f"has another {SECRET_VARIABLE}, or is no advisor of this version"

    def _take(self, line: bytes) -> None:
        if not self._other_challenge:
            self._other_challenge = line
            return
        signature, _, text = line.partition(b" ")
        if not hmac.compare_digest(
            signature, self._signature(self.roles[1], self._own_challenge, next(self._received), text)
        ):
            raise ValueError
        self._messages.append({"kind": None, **json.loads(text)})

    def _signature(self, role: str, challenge: bytes, number: int, text: bytes) -> bytes:
        return (
            hmac.digest(self.secret, b"\n".join([f"{role} {number}".encode(), challenge, text]), "sha256")
            .hex()
            .encode()
        )

    def _pulse(self) -> None:
        with contextlib.suppress(OSError):
            while not self._closed.wait(PULSE_SECONDS):
                with self._sending:
                    self.socket.sendall(b"\n")
