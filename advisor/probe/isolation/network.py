"""Lets only reads leave the run. It works on Python's sockets, so it needs to know no client.

A request that is not plainly a read goes to the launcher's relay, and so do all requests of programs that the script
starts. The relay decides, and keeps the list for the report.
"""

import base64
import errno
import os
import re
import socket
import subprocess
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

from ..hooks.imports import when_imported, wrap
from ..spec import Spec

REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r\n")
HOST_HEADER = re.compile(rb"\r\nhost: *(\S+)\r\n", re.IGNORECASE)
UPGRADE_HEADER = re.compile(rb"\r\nupgrade:", re.IGNORECASE)
READING_METHODS = (b"GET", b"HEAD", b"OPTIONS", b"PROPFIND")
FTP_READ = re.compile(rb"(USER|PASS|CWD|PWD|TYPE|PASV|EPSV|RETR|REST|SIZE|MDTM|LIST|NLST|MLSD|QUIT)( [^\r\n]*)?\r\n\Z")
TLS_HANDSHAKE = b"\x16\x03"
LONGEST_HEAD = 1 << 16
PASSES = 200


class RelayClient:
    def __init__(self, spec: Spec) -> None:
        url = urlsplit(spec.relay)
        self.address = url.hostname or "", url.port or 0
        self.password = b"Proxy-Authorization: Basic " + base64.b64encode(f"{url.username}:{url.password}".encode())
        self._trusted: set[str] = set()

    def trusts(self, host: str) -> bool:
        """Whether the user has let `HOST[:PORT]` through, or it is a server that the script has started."""
        if host not in self._trusted and self._ask("TRUSTS", host):
            self._trusted.add(host)
        return host in self._trusted

    def lets_pass(self, host: str, data: bytes) -> bool:
        return self._ask("JUDGE", host, data)

    def stands_in(self, url: str, what: str) -> bool:
        """Whether to do without a service. If so, the report will list `what`."""
        parts = urlsplit(url)
        default_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "") * (parts.port is None)
        return not self._ask("SKIP", (parts.netloc.rpartition("@")[2] or url) + default_port, what.encode())

    def _ask(self, question: str, host: str, body: bytes = b"") -> bool:
        head = f"{question} {host} HTTP/1.1\r\nContent-Length: {len(body)}\r\n".encode() + self.password
        with socket.create_connection(self.address, timeout=None) as connection, connection.makefile("rb") as answer:
            connection.sendall(head + b"\r\n\r\n" + body)
            return answer.readline().split()[1:2] == [b"%d" % PASSES]


def guard(spec: Spec) -> None:
    _Sockets(spec).install()
    _send_programs_through_the_relay(spec.proxy_variables)


class _Sockets:
    def __init__(self, spec: Spec) -> None:
        self.relay = RelayClient(spec)
        self.spec = spec
        self.called_ports: set[int] = set()
        """A connection to any other port was accepted, and not made, by the script."""
        self.names: dict[str, str] = {}
        self.mid_request: WeakSet[Any] = WeakSet()

    def install(self) -> None:
        wrap(socket, "getaddrinfo")(self._look_up)
        for name in ("connect", "connect_ex"):
            wrap(socket.socket, name)(self._connect)
        for name in ("send", "sendall"):
            wrap(socket.socket, name)(self._send)
        if hasattr(socket.socket, "sendmsg"):
            wrap(socket.socket, "sendmsg")(self._send_parts)
        when_imported("ssl", self._watch_tls)

    def _watch_tls(self, ssl: Any) -> None:
        for name in ("send", "write"):
            wrap(ssl.SSLSocket, name)(self._send)
        wrap(ssl.SSLObject, "write")(self._write_to_memory)

    def _look_up(self, look_up: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
        found = look_up(host, *args, **kwargs)
        self.names |= {address[0]: host for *_, address in found if isinstance(host, str) and host != address[0]}
        return found

    def _connect(self, connect: Any, connection: socket.socket, address: Any) -> Any:
        if isinstance(address, tuple) and address[1] not in (self.spec.port, self.relay.address[1]):
            self.called_ports.add(address[1])
        return connect(connection, address)

    def _send(self, send: Any, connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if (peer := self._peer(connection)) and (host := self._objection(connection, peer, data)):
            if connection.getblocking() and os.name == "posix" and REQUEST_LINE.match(_head(data)):
                self._hand_to_the_relay(connection, host, bytes(data))
                return memoryview(data).nbytes
            self._let_the_relay_judge(connection, host, data)
        return send(connection, data, *args, **kwargs)

    def _send_parts(self, send: Any, connection: Any, parts: Any, *args: Any) -> Any:
        if peer := self._peer(connection):
            parts = [b"".join(parts)]
            if host := self._objection(connection, peer, parts[0]):
                self._let_the_relay_judge(connection, host, parts[0])
        return send(connection, parts, *args)

    def _write_to_memory(self, write: Any, stream: Any, data: Any) -> Any:
        """TLS as asyncio does it: the socket will see only the encrypted bytes."""
        if not stream.server_side and (host := self._objection(stream, f"{stream.server_hostname}:443", data)):
            self._let_the_relay_judge(stream, host, data)
        return write(stream, data)

    def _peer(self, connection: Any) -> str | None:
        if not self.called_ports or connection.family not in (socket.AF_INET, socket.AF_INET6):
            return None
        try:
            address, port = connection.getpeername()[:2]
        except OSError:
            return None
        if port not in self.called_ports or connection.type != socket.SOCK_STREAM:
            return None
        name = getattr(connection, "server_hostname", None) or self.names.get(address, address)
        return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"

    def _objection(self, connection: Any, peer: str, data: Any) -> str | None:
        """The host, if these bytes may change something there."""
        head = _head(data)
        if request := REQUEST_LINE.match(head):
            if request[1] == b"CONNECT":  # to the user's proxy: what goes through the tunnel is judged by itself
                return None
            reads = request[1] in READING_METHODS and not UPGRADE_HEADER.search(head)
            if named := HOST_HEADER.search(head):
                is_tls = hasattr(connection, "server_hostname")
                peer = named[1].decode() + ("" if re.search(rb":\d+$", named[1]) else ":443" if is_tls else ":80")
        elif not head or connection in self.mid_request or FTP_READ.match(head):
            return None
        else:
            reads = head.startswith(TLS_HANDSHAKE)
        if reads or self.relay.trusts(peer):
            self.mid_request.add(connection)
            return None
        self.mid_request.discard(connection)
        return peer

    def _hand_to_the_relay(self, connection: Any, host: str, data: bytes) -> None:
        """The client goes on with its socket, which now leads to the relay, and gets an ordinary answer."""
        line, _, rest = data.partition(b"\r\n")
        is_tls = getattr(connection, "_sslobj", None) is not None
        line = line.replace(b" /", f" {'https' if is_tls else 'http'}://{host}/".encode(), 1)
        with socket.create_connection(self.relay.address, connection.gettimeout()) as detour:
            detour.sendall(b"\r\n".join([line, self.relay.password, rest]))
            os.dup2(detour.fileno(), connection.fileno(), inheritable=False)
        if is_tls:
            connection._sslobj = None

    def _let_the_relay_judge(self, connection: Any, host: str, data: Any) -> None:
        if not self.relay.lets_pass(host, _head(data)):
            raise PermissionError(errno.EACCES, f"train-advisor held back what was to be sent to {host}")
        self.mid_request.add(connection)


def _head(data: Any) -> bytes:
    return bytes(memoryview(data).cast("B")[:LONGEST_HEAD])


def _send_programs_through_the_relay(variables: dict[str, str]) -> None:
    """The script's own variables stay as they are."""

    @wrap(subprocess.Popen, "__init__")
    def _(start: Any, *args: Any, env: Any = None, **kwargs: Any) -> None:
        given = os.environ if env is None else {os.fsdecode(name): value for name, value in env.items()}
        start(*args, env={**given, **variables}, **kwargs)

    @wrap(os, "system")
    def _(system: Any, command: Any) -> Any:
        for name, value in variables.items():
            os.putenv(name, value)
        try:
            return system(command)
        finally:
            for name in variables:
                os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)
