"""A proxy on the loopback, for the runs of one check. It passes reads on, and answers other requests itself.

To see the HTTPS requests of programs such as curl and git, it signs its own certificates. Only those programs are told
to trust them, and the key never leaves this process.
"""

import base64
import contextlib
import http.client
import os
import secrets
import select
import shutil
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator
from functools import cached_property
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import urlsplit

import trustme

from advisor.launch.traffic import Traffic, is_a_read
from advisor.probe.isolation.network import PASSES, READING_METHODS, REQUEST_LINE

PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
OF_ONE_CONNECTION = {"connection", "proxy-authorization", "proxy-connection", "transfer-encoding", "expect", "upgrade"}
BLOCK_BYTES, LONGEST_READ_BYTES = 1 << 16, 1 << 24
HELD = 403


class Relay(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, traffic: Traffic, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.traffic, self.authority, login = traffic, trustme.CA(), f"advisor:{secrets.token_hex(16)}"
        self.password = f"Basic {base64.b64encode(login.encode()).decode()}"  # other users share the loopback
        self.url = f"http://{login}@127.0.0.1:{self.server_address[1]}"
        self.variables = self._variables(folder)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @cached_property
    def opener(self) -> urllib.request.OpenerDirector:
        return _opener()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """Runs are ended in the middle of their requests."""

    def _variables(self, folder: Path) -> dict[str, str]:
        bundle, wget_settings = folder / "certificates.pem", folder / "wgetrc"
        bundle.write_bytes(b"\n".join([self.authority.cert_pem.bytes(), *map(Path.read_bytes, _users_bundles())]))
        wget_settings.write_text(f"ca_certificate = {bundle}\n", encoding="utf-8")
        proxies = dict.fromkeys(PROXY_VARIABLES, self.url) | {"no_proxy": ""}
        trust = dict.fromkeys(TRUST_VARIABLES, str(bundle)) | {"SYSTEM_WGETRC": str(wget_settings)}
        return proxies | {name.upper(): value for name, value in proxies.items()} | trust


def _users_bundles() -> set[Path]:
    names = [ssl.get_default_verify_paths().cafile, *map(os.environ.get, TRUST_VARIABLES)]
    return {Path(name) for name in names if name and os.path.isfile(name)}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Relay
    tunnel = ""
    """The `HOST:PORT` for which this connection was opened, once it is encrypted."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._request

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if self.tunnel or secrets.compare_digest(self.headers.get("Proxy-Authorization", ""), self.server.password):
            return True
        self._answer(407, b"", **{"Proxy-Authenticate": 'Basic realm="advisor"'})
        return False

    def log_message(self, *_: Any) -> None:
        pass

    def do_TRUSTS(self) -> None:
        self._answer(PASSES if self.server.traffic.trusts(*self._place) else HELD)

    def do_SKIP(self) -> None:
        what, is_trusted = b"".join(self._body()).decode(), self.server.traffic.trusts(*self._place)
        if not is_trusted:
            self.server.traffic.hold(*self._place, what)
        self._answer(PASSES if is_trusted else HELD)

    def do_JUDGE(self) -> None:
        """The first bytes of a connection that could not be handed over."""
        data = b"".join(self._body())
        if not (request := REQUEST_LINE.match(data)):
            self.server.traffic.hold(*self._place, "a connection that does not speak HTTP/1")
            return self._answer(HELD)
        method, path = request[1].decode(), urlsplit(request[2].decode("latin-1")).path
        if request[1] not in READING_METHODS and is_a_read(method, path, data.partition(b"\r\n\r\n")[2]):
            return self._answer(PASSES)
        self.server.traffic.hold_request(*self._place, method, path)
        return self._answer(HELD)

    def do_CONNECT(self) -> None:
        host, port = self._place
        self.send_response(200)
        self.end_headers()
        is_direct = "https" not in urllib.request.getproxies() or urllib.request.proxy_bypass(host)
        if is_direct and self.server.traffic.trusts(host, port):
            self._join_to(host, port or 443)
            return
        if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":  # a TLS handshake
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.server.authority.issue_cert(host).configure_cert(context)
            self.request = context.wrap_socket(self.connection, server_side=True)
            self.setup()
        self.tunnel, self.close_connection = self.path, False

    def finish(self) -> None:
        super().finish()
        self.request.close()

    @property
    def _place(self) -> tuple[str, int | None]:
        parts = urlsplit(f"//{self.path}")
        return parts.hostname or "", parts.port

    def _request(self) -> None:
        scheme = "https" if isinstance(self.request, ssl.SSLSocket) else "http"
        url = urlsplit(f"{scheme}://{self.tunnel}{self.path}" if self.tunnel else self.path)
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        is_trusted, body = self.server.traffic.trusts(host, port), bytearray()
        for block in self._body():
            body += block if is_trusted or len(body) < LONGEST_READ_BYTES else b""
        can_be_judged = len(body) < LONGEST_READ_BYTES and "websocket" not in self.headers.get("Upgrade", "").lower()
        if is_trusted or (can_be_judged and is_a_read(self.command, url.path, bytes(body))):
            self._forward(url.geturl(), bytes(body))
        else:
            self.server.traffic.hold_request(host, port, self.command, url.path)
            # Most clients retry after an error, or give up. After this, one that needs no answer goes on.
            self._answer(200, b"{}", **{"Content-Type": "application/json"})

    def _body(self) -> Iterator[bytes]:
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        left = int(self.headers.get("Content-Length", 0))
        while left and (block := self.rfile.read(min(left, BLOCK_BYTES))):
            left -= len(block)
            yield block

    def _forward(self, url: str, body: bytes) -> None:
        headers = {name: value for name, value in self.headers.items() if name.lower() not in OF_ONE_CONNECTION}
        try:
            answer = self.server.opener.open(urllib.request.Request(url, body or None, headers, method=self.command))
        except (OSError, http.client.HTTPException) as error:
            return self._answer(502, f"train-advisor could not pass this request on: {error}".encode())
        with answer:
            self.send_response_only(answer.status, answer.reason)
            for name, value in answer.headers.items():
                if name.lower() not in OF_ONE_CONNECTION:
                    self.send_header(name, value)
            self.send_header("Connection", "close")
            self.end_headers()
            shutil.copyfileobj(answer, self.wfile)
        if isinstance(self.request, ssl.SSLSocket):
            self.request.unwrap()  # without a length, only this tells the client that nothing was cut off
        return None

    def _join_to(self, host: str, port: int) -> None:
        self.close_connection = True
        with socket.create_connection((host, port)) as server, contextlib.suppress(OSError):
            others = {server: self.connection, self.connection: server}
            while block := (sender := select.select(list(others), [], [])[0][0]).recv(BLOCK_BYTES):
                others[sender].sendall(block)

    def _answer(self, status: int, body: bytes = b"", **headers: str) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body)), "Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _opener() -> urllib.request.OpenerDirector:
    """Through the user's own proxy, if they have one. Redirects and errors are the client's to handle."""
    context, opener = ssl.create_default_context(), urllib.request.OpenerDirector()
    for bundle in _users_bundles():
        context.load_verify_locations(bundle)
    handlers = urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler(context=context)
    for handler in (*handlers, urllib.request.UnknownHandler()):
        opener.add_handler(handler)
    return opener
