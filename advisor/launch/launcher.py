"""Starts runs, each isolated in fresh scratch."""

import contextlib
import itertools
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

from advisor.launch.run import Run
from advisor.model.job import Job, Tier
from advisor.probe.keeper import command

PRELOADABLE = ["torch", "numpy.random", "torch._dynamo", "torchvision", "scipy", "pandas", "sklearn", "sympy"]
"""Packages that are slow to import, and do nothing on import that depends on the script."""

LONGEST_SCRATCH_PATH = 30
"""Loaders make sockets in the temporary folder, and a socket's path has about 100 characters at most."""


class Launcher:
    def __init__(self, tier: Tier | None, timeout: float) -> None:
        self.tiers: list[Tier] = [tier] if tier else ["overlay", "landlock"] if sys.platform == "linux" else ["mirror"]
        """The one in use, then those to fall back on."""
        self.timeout = timeout
        self.deadline: float | None = None
        self.writable: list[str] = []
        self.stdin: Path | None = None
        too_long = os.name == "posix" and len(tempfile.gettempdir()) > LONGEST_SCRATCH_PATH
        self.scratch = Path(tempfile.mkdtemp(prefix="adv", dir="/tmp" if too_long else None)).resolve()
        self.downloads = self.scratch / "downloads"
        self._numbers = itertools.count()
        self._added = {} if "PYTHONHASHSEED" in os.environ else {"PYTHONHASHSEED": "1"}
        self._cold = self._serve(self.scratch)
        self._warm: subprocess.Popen[bytes] | None = None
        self._forking = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for server in filter(None, (self._warm, self._cold)):
            assert server.stdin
            with contextlib.suppress(OSError):
                server.stdin.close()
            try:
                server.wait(timeout=20)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()

    def preload(self, packages: list[str]) -> None:
        """Import packages, in the background, into the parent that `start_forking` switches to."""
        if sys.platform == "linux":
            (self.scratch / "warm").mkdir(exist_ok=True)
            self._warm = self._warm or self._serve(self.scratch / "warm")
            self._send(self._warm, {"preload": packages})

    @property
    def forks(self) -> bool:
        return self._forking

    def start_forking(self, forking: bool = True) -> None:
        self._forking = forking and self._warm is not None

    def start(self, job: Job, mode: str, settings: dict[str, Any], **options: Any) -> Run:
        folder = self.scratch / str(next(self._numbers))
        (folder / "tmp").mkdir(parents=True)
        files = {}
        for number, (name, content) in enumerate(job.files.items()):
            (folder / f"patched{number}").write_bytes(content)
            files[str((job.root / name).resolve())] = str(folder / f"patched{number}")
        run = Run(folder, secrets.token_hex(16), job.ranks, self.timeout, self.deadline)
        spec = {
            "mode": mode,
            "target": job.target,
            "is_module": job.is_module,
            "arguments": job.arguments,
            "cwd": str(job.cwd),
            "root": str(job.root),
            "folder": str(folder),
            "port": run.port,
            "token": run.token,
            "tier": self.tiers[0],
            "downloads": str(self.downloads),
            "writable": self.writable,
            "files": files,
            "hidden_variables": list(self._added),
            "stdin": self.stdin and str(self.stdin),
            "ranks": job.ranks,
            "master_port": _free_port() if job.ranks > 1 else 0,
            "preview": job.preview,
            "settings": settings,
        }
        (folder / "spec.json").write_text(json.dumps(spec | options), encoding="utf-8")
        self._send(self._warm if self._warm and self._forking else self._cold, {"run": str(folder / "spec.json")})
        return run

    def _serve(self, scratch: Path) -> "subprocess.Popen[bytes]":
        # In a session of its own, it outlives Ctrl-C and a kill of our group for long enough to clean up.
        return subprocess.Popen(
            command("serve", str(scratch)),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | self._added,
            start_new_session=True,
        )

    @staticmethod
    def _send(server: "subprocess.Popen[bytes]", request: dict[str, Any]) -> None:
        assert server.stdin
        server.stdin.write(json.dumps(request).encode() + b"\n")
        server.stdin.flush()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
