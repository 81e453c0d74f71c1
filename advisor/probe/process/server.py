"""Forks a keeper for each run, from a process that may have imported torch already."""

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ..hooks import machine
from ..spec import Spec
from . import keeper, running
from .starting import FORKS, command


class ServerRequest(NamedTuple):
    """To start a run, or else to import packages."""

    spec_path: str | None = None
    preload: Sequence[str] = ()


def main(role: str, path: str) -> None:
    if role == "serve":
        serve(scratch=path)
    elif role == "keep":
        _keep_and_run(Spec.load(path))
    elif role == "run":
        running.run_isolated(Spec.load(path))
    else:
        running.run(Spec.load(path))


def serve(scratch: str) -> None:
    """Answer requests until the launcher closes our input or dies, then clear the scratch."""
    keepers = []
    for line in sys.stdin.buffer:
        request = ServerRequest(*json.loads(line))
        if not request.spec_path:
            preload(request.preload)
        elif not FORKS:
            keepers.append(subprocess.Popen(command("keep", request.spec_path), stdin=subprocess.DEVNULL))
        elif os.fork() == 0:
            _keep_and_run(Spec.load(request.spec_path))
    for started in keepers:
        started.wait()
    with contextlib.suppress(ChildProcessError):
        while FORKS:
            os.wait()
    remove_tree(scratch)
    os._exit(0)


def _keep_and_run(spec: Spec) -> NoReturn:
    try:
        running.run_isolated(spec, keeper.keep(spec))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def preload(names: Sequence[str]) -> None:
    before = dict(os.environ)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check starts CUDA, which no fork survives
    for name in names:
        with contextlib.suppress(Exception):  # the script then imports it itself, and sees the error
            importlib.import_module(name)
    machine.note_before_forking()
    for name in os.environ.keys() - before.keys():
        if name in ("PYTORCH_NVML_BASED_CUDA_CHECK", "TORCHINDUCTOR_CACHE_DIR"):
            del os.environ[name]


def remove_tree(path: str) -> None:
    """Remove scratch, where overlayfs leaves folders that their owner may not enter."""
    for folder, children, _ in os.walk(path):
        for child in (os.path.join(folder, name) for name in children):
            if not os.path.islink(child):
                with contextlib.suppress(OSError):
                    os.chmod(child, 0o700)
    shutil.rmtree(path, ignore_errors=True)
