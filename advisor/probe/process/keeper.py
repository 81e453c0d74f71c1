"""Stands between the launcher and the script, is never paused, and ends every descendant."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from ..isolation import native_calls
from ..isolation.mirror import Mirror
from ..spec import Spec
from . import running, streams
from .channel import Channel, Message
from .starting import FORKS, command

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def keep(spec: Spec) -> NoReturn:
    try:
        channel = Channel(spec, "keeper")
        pipe = streams.attach(spec)
        _prctl(PR_SET_CHILD_SUBREAPER, 1)  # detached children come back to us
        child, wait = _fork(spec, channel, pipe) if FORKS else _start(spec)
        threading.Thread(target=_report_exit, args=(wait, channel), daemon=True).start()
        if pipe is not None:
            threading.Thread(target=streams.feed, args=(spec.stdin, pipe, channel), daemon=True).start()
        channel.wait()
        _end_descendants(child)
    finally:
        os._exit(0)


def _start(spec: Spec) -> tuple[int, Callable[[], int]]:
    child = subprocess.Popen(command("run", spec.path), stdin=0, stdout=1, stderr=2, start_new_session=True)
    return child.pid, child.wait


def _fork(spec: Spec, channel: Channel, pipe: int | None) -> tuple[int, Callable[[], int]]:
    ours, theirs = socket.socketpair() if spec.tier == "landlock" else (None, None)
    if child := os.fork():
        if ours and theirs:
            theirs.close()
            threading.Thread(target=native_calls.serve, args=(ours, Mirror(spec)), daemon=True).start()
        return child, lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        channel.socket.close()
        if pipe is not None:
            os.close(pipe)
        os.setsid()
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        running.run_isolated(spec, theirs)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _report_exit(wait: Callable[[], int], channel: Channel) -> None:
    with contextlib.suppress(OSError):
        channel.socket.sendall(Message("exit", status=wait()).encoded())


def _end_descendants(child: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(child)], capture_output=True)
        return
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    while children := _children():
        for pid in children:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for pid in children:
            with contextlib.suppress(OSError):
                os.waitpid(pid, 0)


def _children() -> list[int]:
    children = []
    for name in os.listdir("/proc") if sys.platform == "linux" else []:
        if name.isdigit():
            with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(name))
    return children
