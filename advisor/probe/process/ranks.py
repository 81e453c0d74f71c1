"""Starts this machine's ranks as torchrun would, and keeps the ranks of one run apart from those of another."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from ..hooks.imports import when_imported, wrap
from ..spec import Spec
from .starting import FORKS, command


def launch(spec: Spec, run: Callable[[Spec], NoReturn]) -> NoReturn:
    """Ranks wait to be ended, so the first that exits has died, and its status becomes ours."""
    status = _fork_ranks(spec, run) if FORKS else _start_ranks(spec)
    if status < 0:
        os.kill(os.getpid(), -status)
    os._exit(status)


def meet_in_private(spec: Spec) -> None:
    """Two runs are alive at once, and the user's own job may be too, so a fixed port or file would be shared."""

    def redirect(rendezvous: Any) -> None:
        @wrap(rendezvous, "_create_c10d_store")
        def _(create: Any, host: str, port: int, *args: Any, **kwargs: Any) -> Any:
            return create(host, spec.master_port, *args, **kwargs)

        file_store = rendezvous.FileStore
        rendezvous.FileStore = lambda path, size: file_store(os.path.join(spec.folder, "rendezvous"), size)

    when_imported("torch.distributed.rendezvous", redirect)


def _fork_ranks(spec: Spec, run: Callable[[Spec], NoReturn]) -> int:
    for local_rank in range(spec.ranks):
        if os.fork() == 0:
            if "OMP_NUM_THREADS" not in os.environ and "torch" in sys.modules and spec.ranks > 1:
                sys.modules["torch"].set_num_threads(1)
            os.environ.update(_variables(spec, local_rank))
            run(spec)
    return os.waitstatus_to_exitcode(os.wait()[1])


def _start_ranks(spec: Spec) -> int:
    statuses: queue.SimpleQueue[int] = queue.SimpleQueue()
    for local_rank in range(spec.ranks):
        rank = subprocess.Popen(command("rank", spec.path), env=os.environ | _variables(spec, local_rank))
        threading.Thread(target=lambda rank: statuses.put(rank.wait()), args=(rank,), daemon=True).start()
    return statuses.get()


def _variables(spec: Spec, local_rank: int) -> dict[str, str]:
    values = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), spec.node_rank * spec.ranks + local_rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), spec.nodes * spec.ranks),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": spec.ranks,
        "GROUP_RANK": spec.node_rank,
        "GROUP_WORLD_SIZE": spec.nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": spec.master_address,
        "MASTER_PORT": spec.master_port,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    if spec.ranks > 1:
        values["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", 1)
    return {name: str(value) for name, value in values.items()}
