"""What may leave a run: reads, and anything for a host that the user let through or that the script runs itself."""

import contextlib
import json
import re
import socket
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

import psutil

from advisor.model.base import AdvisorError
from advisor.model.report import HeldBack
from advisor.probe.isolation.network import READING_METHODS

READING_PATHS = re.compile(r"/git-upload-pack$|/paths-info(/|$)|/mlflow/[\w-]+/(search|get-latest-versions)$")
"""Reads that travel as POST: a git fetch, and look-ups on the Hugging Face Hub and in MLflow."""
GRAPHQL_WRITE = re.compile(r"\b(mutation|subscription)\b")
MAY_BE_A_SECRET = re.compile(r"(?=[^/]*\d)[^/]{16,}|[A-Za-z]{20,}")
"""A webhook's address is its password."""
MOST_LISTED = 50


def is_a_read(method: str, path: str, body: bytes) -> bool:
    if method != "POST":
        return method.encode() in READING_METHODS
    if READING_PATHS.search(path):
        return True
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if path.endswith("/lfs/objects/batch"):
            return bool(json.loads(body)["operation"] == "download")
        if path.rstrip("/").endswith("graphql"):
            return not GRAPHQL_WRITE.search(json.loads(body)["query"])
    return False


def checked_host(text: str) -> tuple[str, int | None]:
    """From a name, a name with a port, or a URL."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"//{text}")
        if parts.hostname and re.fullmatch(r"[\w.:-]+", parts.hostname):
            return parts.hostname, parts.port
    raise AdvisorError(f"--allow-host takes HOST or HOST:PORT, and got `{text}`.")


class Traffic:
    def __init__(self, allowed_hosts: Sequence[str], own_processes: Callable[[], list[psutil.Process]]) -> None:
        self.allowed, self.own_processes = [checked_host(host) for host in allowed_hosts], own_processes
        self._held: Counter[tuple[str, str]] = Counter()
        self.on_other_nodes: list[HeldBack] = []
        self._counting = threading.Lock()

    def trusts(self, host: str, port: int | None) -> bool:
        is_allowed = any(name == host and number in (None, port) for name, number in self.allowed)
        return is_allowed or (_is_this_machine(host) and port in self._own_ports())

    def hold(self, host: str, port: int | None, request: str) -> None:
        name = f"[{host}]" if ":" in host else host
        key = name if port in (None, 80, 443) else f"{name}:{port}", request
        with self._counting:
            self._held[key if key in self._held or len(self._held) < MOST_LISTED else (key[0], "others")] += 1

    def hold_request(self, host: str, port: int | None, method: str, path: str) -> None:
        self.hold(host, port, f"{method} {MAY_BE_A_SECRET.sub('***', path)[:120]}")

    @property
    def held_back(self) -> list[HeldBack]:
        with self._counting:
            held = self._held.copy()
        for each in self.on_other_nodes:
            held[each.host, each.request] += each.times
        return [HeldBack(host=host, request=request, times=times) for (host, request), times in held.items()]

    def _own_ports(self) -> set[int]:
        ports = set()
        for process in self.own_processes():
            with contextlib.suppress(psutil.Error):
                ports |= {each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
        return ports


def way_through(held_back: Sequence[HeldBack]) -> str:
    hosts = list(dict.fromkeys(each.host for each in held_back))
    listed = "".join(f"\n  {each.host}: {each.request}" for each in held_back[:8])
    options = " ".join(f"--allow-host {host}" for host in hosts)
    return (
        f"To keep your accounts safe, the advisor did not send these:{listed}\n"
        f"If the script cannot go on without them, add `{options}`. Each of the check's many runs then sends them."
    )


def _is_this_machine(host: str) -> bool:
    addresses = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    return host in {"localhost", "0.0.0.0", socket.gethostname(), *addresses} or host.startswith("127.0.")
