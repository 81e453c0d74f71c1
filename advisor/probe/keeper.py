"""Stands between the launcher and the script, is never paused, and ends every descendant."""

import contextlib
import ctypes
import os
import signal
import struct
import subprocess
import sys
import threading
import traceback
from typing import NoReturn

from . import isolation, ranks, session
from .channel import Channel
from .spec import Spec

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
END_OF_INPUT = b"\x04"


def command(role: str, path: str) -> list[str]:
    return [sys.executable, os.path.join(os.path.dirname(__file__), "bootstrap.py"), role, path]


def keep(spec: Spec) -> NoReturn:
    try:
        channel = Channel(spec, "keeper")
        _attach_streams(spec)
        child = _start(spec, channel)
        threading.Thread(target=_report_exit, args=(child, channel), daemon=True).start()
        channel.wait()
        _end_descendants(child)
    finally:
        os._exit(0)


def _start(spec: Spec, channel: Channel) -> int:
    if not hasattr(os, "fork"):
        return os.spawnv(os.P_NOWAIT, sys.executable, [subprocess.list2cmdline(command("run", spec.path))])
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # detached children come back to us
    if child := os.fork():
        return child
    try:
        channel.socket.close()
        os.setsid()
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        isolation.enter(spec)
        if spec.ranks > 1:
            ranks.launch(spec, command("run", spec.path))
        session.run(spec)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _attach_streams(spec: Spec) -> None:
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(os.path.join(spec.folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    if spec.stdin or sys.platform == "win32":
        os.dup2(os.open(spec.stdin or os.devnull, os.O_RDONLY), 0)
        return
    import fcntl
    import termios

    # Progress bars run `stty size`. A prompt gets end-of-file instead of waiting for ever.
    controller, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
    os.write(controller, END_OF_INPUT * 8)
    os.dup2(terminal, 0)


def _report_exit(child: int, channel: Channel) -> None:
    with contextlib.suppress(OSError):
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        channel.socket.sendall(b'{"kind": "exit", "code": %d}\n' % code)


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
