"""Starts the ranks of a distributed script."""

import os
import sys
from typing import NoReturn

from . import session
from .spec import Spec


def launch(spec: Spec, rank_command: list[str]) -> NoReturn:
    """With torchrun, or, where torch is imported already, as forks that get the variables torchrun would set."""
    if "torch" not in sys.modules:
        options = [f"--nproc-per-node={spec.ranks}", "--master-addr=127.0.0.1", f"--master-port={spec.master_port}"]
        os.execv(
            sys.executable, [sys.executable, "-m", "torch.distributed.run", *options, "--no-python", *rank_command]
        )
    for rank in range(spec.ranks):
        if os.fork() == 0:
            _become(spec, rank)
    status = os.waitstatus_to_exitcode(os.wait()[1])  # ranks wait to be ended, so this one has died
    if status < 0:
        os.kill(os.getpid(), -status)
    os._exit(status)


def _become(spec: Spec, rank: int) -> NoReturn:
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(spec.ranks)))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(spec.master_port), GROUP_RANK="0", GROUP_WORLD_SIZE="1")
    os.environ.update(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_RESTART_COUNT="0", TORCHELASTIC_MAX_RESTARTS="0")
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        sys.modules["torch"].set_num_threads(1)
    session.run(spec)
