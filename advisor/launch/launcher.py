"""Starts runs, each isolated in fresh scratch."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from advisor.launch import host
from advisor.launch.link import SECRET_VARIABLE
from advisor.launch.piped import PipedInput
from advisor.launch.relay import Relay
from advisor.launch.run import Run, TierUnavailable
from advisor.launch.snapshot import HeldSetUp
from advisor.launch.traffic import Traffic, way_through
from advisor.model.base import AdvisorError
from advisor.model.job import Job, Tier
from advisor.probe.isolation import landlock
from advisor.probe.orders import GateOrders, Orders
from advisor.probe.process.server import ServerRequest
from advisor.probe.process.starting import FORKS, SLEEPING_THREADS, command
from advisor.probe.spec import Spec

PRELOADABLE = ["torch", "numpy.random", "torch._dynamo", "torchvision", "scipy", "pandas", "sklearn", "sympy"]
"""Packages that are slow to import, and do nothing on import that depends on the script."""

FRAMEWORKS = ["hydra", "accelerate", "lightning", "pytorch_lightning", "transformers.trainer"]
"""Slower still, but on import they read the rank and the variables of the Hugging Face hub."""

LONGEST_SCRATCH_PATH = 30
"""Loaders make sockets in the temporary folder, and a socket's path has about 100 characters at most."""


@dataclass(frozen=True)
class Among:
    """Where the ranks of a run meet, and this node's place among the others."""

    master_port: int
    master_address: str = "127.0.0.1"
    nodes: int = 1
    node_rank: int = 0


class Launcher:
    def __init__(
        self,
        tier: Tier | None,
        timeout: float,
        *,
        allowed_hosts: Sequence[str] = (),
        stdin: int | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`stdin` is a file descriptor, whose content every run gets to read."""
        self.progress = progress
        self.tiers: list[Tier] = [tier] if tier else host.tiers()
        """The one in use, then those to fall back on."""
        self.traffic = Traffic(allowed_hosts, self._run_processes)
        self.timeout = timeout
        self.deadline: float | None = None
        self.fits_two_runs = True
        """Until a run fails beside another and works alone, as on a GPU that serves one process at a time."""
        self.writable: list[str] = []
        self.stdin: Path | None = None
        self.snapshot: HeldSetUp | None = None
        too_long = os.name == "posix" and len(tempfile.gettempdir()) > LONGEST_SCRATCH_PATH
        self.scratch = Path(tempfile.mkdtemp(prefix="adv", dir="/tmp" if too_long else None)).resolve()
        self.downloads = self.scratch / "downloads"
        self.caches = self.scratch / "caches"
        """Where it exists, runs get it in place of `downloads`. Not the gate's: a cache may hide what a patch does."""
        self.compiled, self.tapes = self.scratch / "compiled", self.scratch / "tapes"
        self.compiled.mkdir()
        self.tapes.mkdir()
        self._relay = Relay(self.traffic, self.scratch)
        host.prepare_nvidia_devices()
        self._piped = None if stdin is None else PipedInput(stdin, self.scratch / "stdin")
        self._numbers = itertools.count()
        self._added = {} if "PYTHONHASHSEED" in os.environ else {"PYTHONHASHSEED": "1"}
        self._shares_cores = False
        self._cold = self._serve(self.scratch)
        self._warm: subprocess.Popen[bytes] | None = None
        self._forking = self._has_forked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        if isinstance(error, AdvisorError) and self.traffic.held_back:
            error.args = (f"{str(error).rstrip()}\n\n{way_through(self.traffic.held_back)}",)

    def close(self) -> None:
        self.drop_snapshot()
        for server in filter(None, (self._warm, self._cold)):
            self._stop(server)
        self._relay.close()

    def drop_snapshot(self) -> bool:
        """True if there was one."""
        snapshot, self.snapshot = self.snapshot, None
        if snapshot:
            snapshot.run.end()
        return bool(snapshot)

    def drop_caches(self) -> bool:
        """True if there were any."""
        had_some = self.caches.exists()
        shutil.rmtree(self.caches, ignore_errors=True)
        return had_some

    def _run_processes(self) -> list[psutil.Process]:
        servers = (psutil.Process(server.pid) for server in (self._warm, self._cold) if server)
        return [process for server in servers for process in server.children(recursive=True)]

    def preloaded_bytes(self) -> int:
        """The imports that runs share. Each run counts them as its own, though they are in use before it starts."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._warm.pid).memory_info().rss if self._warm else 0
        return 0

    def _stop(self, server: "subprocess.Popen[bytes]") -> None:
        if server is self._warm and not self._has_forked:
            server.kill()  # it has no run to wait for, and may still be importing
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
        if FORKS:
            (self.scratch / "warm").mkdir(exist_ok=True)
            self._warm = self._warm or self._serve(self.scratch / "warm")
            self._send(self._warm, ServerRequest(preload=packages))

    def share_cores(self, sharing: bool) -> None:
        """While runs share cores, their idle threads sleep and do not spin. Such runs cannot be timed."""
        if self._warm:  # its torch has read the old setting
            self._stop(self._warm)
        self._shares_cores, self._warm, self._forking, self._has_forked = sharing, None, False, False

    @property
    def forks(self) -> bool:
        return self._forking

    def start_forking(self, forking: bool = True) -> None:
        self._forking = forking and self._warm is not None
        self._has_forked |= self._forking

    def take_input(self) -> bool:
        """Give piped input to the runs from now on. True if that is new: a pipe may stay silent for ever."""
        if self.stdin or not self._piped or not self._piped.has_begun():
            return False
        self.stdin = self._piped.path
        return True

    def try_next_tier(self) -> bool:
        """After a failure that the tier in use may have caused. False if no other one works here."""
        if self.tiers[1:2] != ["landlock"] or not landlock.is_available():
            return False
        self.tiers.pop(0)
        self.progress("The script failed under the `overlay` isolation, so trying `landlock`")
        return True

    def fall_back(self, error: TierUnavailable) -> None:
        tier = self.tiers.pop(0)
        if not self.tiers:
            way_on = (
                "It needs symbolic links, which Windows allows in Developer Mode."
                if tier == "mirror"
                else "`--isolation landlock` may work."
                if tier == "overlay" and landlock.is_available()
                else "`--isolation mirror` works without the kernel's help, and protects your files less well."
            )
            raise AdvisorError(
                f"The `{tier}` isolation is not available here ({error}), so the script was not run. {way_on}"
            ) from error

    def require_same_files(self, digests: dict[str, str]) -> None:
        """Refuse to go on if another node has other content in one of these files. Here there is no other."""

    def start(self, job: Job, orders: Orders, override_seeds: bool = False, among: Among | None = None) -> Run:
        snapshot, name = self.snapshot if job.forks_late else None, str(next(self._numbers))
        folder = snapshot.folder_for(name) if snapshot else self.scratch / name
        seen_as = snapshot.run.folder if snapshot else folder
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        files: dict[str, str | None] = {}
        for number, (name, content) in enumerate(job.files.items()):
            if content is not None:
                (folder / f"patched{number}").write_bytes(content)
            files[str((job.root / name).resolve())] = None if content is None else str(seen_as / f"patched{number}")
        run = self._new_run(folder, 0 if job.rank_function else job.ranks)
        run.progress, run.guard.limit_bytes = self.progress, job.host_limit_bytes
        has_caches = self.caches.exists() and not isinstance(orders, GateOrders)
        spec = Spec(
            orders=orders,
            target=job.target,
            is_module=job.is_module,
            arguments=list(job.arguments),
            cwd=str(job.cwd),
            root=str(job.root),
            folder=str(seen_as),
            port=run.port,
            token=run.token,
            relay=self._relay.url,
            proxy_variables=self._relay.variables,
            tier=self.tiers[0],
            downloads=str(self.caches if has_caches else self.downloads),
            compiled=str(self.compiled),
            tapes=str(self.tapes),
            writable=self.writable,
            files=files,
            hidden_variables=list(self._added),
            stdin=str(self.stdin) if self.stdin else None,
            ranks=1 if job.rank_function else job.ranks,
            rank_function=job.rank_function,
            as_torchrun=job.as_torchrun,
            **vars(among or Among(free_port())),
            preview=job.preview,
            override_seeds=override_seeds,
            shares_cores=self._shares_cores,
            batch_divisor=job.batch_divisor,
            evaluation_divisor=job.evaluation_divisor,
            card_limit_bytes=job.card_limit_bytes,
        )
        spec.save(str(folder))
        if snapshot:
            snapshot.run.fork_into(folder)
        else:
            self._send(self._warm if self._warm and self._forking else self._cold, ServerRequest(spec.path))
        return run

    def _new_run(self, folder: Path, ranks: int) -> Run:
        return Run(folder, ranks, self.timeout, self.deadline)

    def _serve(self, scratch: Path) -> "subprocess.Popen[bytes]":
        variables = {name: value for name, value in os.environ.items() if name != SECRET_VARIABLE}
        # In a session of its own, it outlives Ctrl-C and a kill of our group for long enough to clean up.
        return subprocess.Popen(
            command("serve", str(scratch)),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=(SLEEPING_THREADS if self._shares_cores else {}) | variables | self._added,
            start_new_session=True,
        )

    @staticmethod
    def _send(server: "subprocess.Popen[bytes]", request: ServerRequest) -> None:
        assert server.stdin
        server.stdin.write(json.dumps(request).encode() + b"\n")
        server.stdin.flush()


def free_port(address: str = "127.0.0.1") -> int:
    with socket.create_server((address, 0)) as listener:
        return int(listener.getsockname()[1])
