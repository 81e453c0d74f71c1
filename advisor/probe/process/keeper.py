"""Stands between the launcher and the script, is never paused, and ends every descendant."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from ..isolation import native_calls
from ..isolation.mirror import Mirror
from ..spec import Spec
from . import streams
from .channel import Channel, Message
from .starting import FORKS, command

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def keep(spec: Spec) -> socket.socket | None:
    """Returns only in the script's process, with its line to the keeper if the tier needs one."""
    channel, pipe = Channel(spec, "keeper"), streams.attach(spec)
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # detached children come back to us
    if not FORKS:
        started = subprocess.Popen(command("run", spec.path), stdin=0, stdout=1, stderr=2, start_new_session=True)
        _watch(spec, channel, pipe, started.pid, started.wait)
    ours, theirs = socket.socketpair() if spec.tier == "landlock" else (None, None)
    if child := os.fork():
        if ours and theirs:
            theirs.close()
            threading.Thread(target=native_calls.serve, args=(ours, Mirror(spec)), daemon=True).start()
        _watch(spec, channel, pipe, child, lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    channel.socket.close()
    if pipe is not None:
        os.close(pipe)
    os.setsid()
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # where memory runs out, the kernel ends our run before any other program
    return theirs


def _watch(spec: Spec, channel: Channel, pipe: int | None, child: int, wait: Callable[[], int]) -> NoReturn:
    try:
        threading.Thread(target=_report_exit, args=(wait, channel), daemon=True).start()
        if pipe is not None:
            threading.Thread(target=streams.feed, args=(spec.stdin, pipe, channel), daemon=True).start()
        channel.wait()
        _end_descendants(child)
    finally:
        os._exit(0)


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
    while left := children():
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for pid in left:
            with contextlib.suppress(OSError):
                os.waitpid(pid, 0)


def children() -> list[int]:
    found = []
    for name in os.listdir("/proc") if sys.platform == "linux" else []:
        if name.isdigit():
            with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
    return found
