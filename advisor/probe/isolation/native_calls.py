"""Sends the file calls of native code and of other programs into the mirror, as `redirect.py` does for Python's.

A seccomp filter has the kernel hand each such call to the keeper. Where the mirror holds something else under that
path, the keeper makes the call there and hands back the result. Otherwise the call goes on, and Landlock judges it.
"""

import contextlib
import ctypes
import errno
import os
import select
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .landlock import checked, system_call
from .mirror import ALREADY_ROUTED, Mirror

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000
SET_FILTER, NEW_LISTENER, WAIT_KILLABLE = 1, 1 << 3, 1 << 5
ALLOW, NOTIFY = 0x7FFF0000, 0x7FC00000
LOAD, JUMP_IF_EQUAL, JUMP_IF_ANY_SET, RETURN = 0x20, 0x15, 0x45, 0x06
RECEIVE, ANSWER, ADD_FILE, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
GO_ON = WAKE_AT_ONCE = 1
NOTICE = struct.Struct("QIIiIQ6q")
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
LONGEST_PATH = 4096


class SystemCall(NamedTuple):
    """A system call, by the positions of its arguments."""

    kind: str
    paths: tuple[int, ...]
    is_relative_to_handle: bool = True
    """Whether a folder's handle comes before each path."""
    passed_over: tuple[int, int] | None = None
    """Flags, with those bits that let the call pass without asking."""
    result: tuple[int, int] | None = None
    """A buffer that it fills, with its size."""


OPEN, RENAME = SystemCall("open", (1,), passed_over=(2, ALREADY_ROUTED)), SystemCall("move", (1, 3))
ACCESS, ENTRY = SystemCall("look", (1,)), SystemCall("entry", (1,))
STATX = SystemCall("look", (1,), passed_over=(2, AT_EMPTY_PATH), result=(4, 256))
STAT = SystemCall("look", (1,), passed_over=(3, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW), result=(2, 128))
"""`lstat` passes, since the mirror is built on it."""
STATFS = SystemCall("look", (0,), False, result=(1, 120))
ON_ARM = {
    56: OPEN,
    79: STAT,
    291: STATX,
    43: STATFS,
    48: ACCESS,
    439: ACCESS,
    34: ENTRY,
    35: ENTRY,
    38: RENAME,
    276: RENAME,
}
ON_X86 = {
    257: OPEN,
    262: STAT._replace(result=(2, 144)),
    332: STATX,
    137: STATFS,
    269: ACCESS,
    439: ACCESS,
    258: ENTRY,
    263: ENTRY,
    264: RENAME,
    316: RENAME,
    82: SystemCall("move", (0, 1), False),
    2: SystemCall("open", (0,), False),
    4: SystemCall("look", (0,), False, result=(1, 144)),
    21: SystemCall("look", (0,), False),
    **dict.fromkeys((83, 84, 87), SystemCall("entry", (0,), False)),
}
MACHINES = {"x86_64": (0xC000003E, 317, ON_X86), "aarch64": (0xC00000B7, 277, ON_ARM)}
"""The tag that a filter sees, the number of `seccomp`, and the calls by their numbers."""


def hand_over(to_keeper: socket.socket) -> None:
    """Call it while there is one thread. Where the kernel refuses, only Python's calls are redirected."""
    if not (machine := MACHINES.get(os.uname().machine)):
        return
    tag, seccomp, calls = machine
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in _filter(tag, calls)))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    for flags in (NEW_LISTENER | WAIT_KILLABLE, NEW_LISTENER):  # the first needs Linux 5.19
        with contextlib.suppress(OSError):
            listener = system_call("seccomp", seccomp, SET_FILTER, flags, program)
            # Not `send_fds`: it imports a module, and nobody answers a file call until the keeper has this.
            to_keeper.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
            os.close(listener)
            return


def _filter(tag: int, calls: dict[int, SystemCall]) -> Iterator[tuple[int, int, int, int]]:
    yield from [(LOAD, 0, 0, 4), (JUMP_IF_EQUAL, 1, 0, tag), (RETURN, 0, 0, ALLOW), (LOAD, 0, 0, 0)]
    for number, call in calls.items():
        body = [(RETURN, 0, 0, NOTIFY)]
        if call.passed_over:
            position, bits = call.passed_over
            body = [(LOAD, 0, 0, 16 + 8 * position), (JUMP_IF_ANY_SET, 0, 1, bits), (RETURN, 0, 0, ALLOW), *body]
        yield from [(JUMP_IF_EQUAL, 0, len(body), number), *body]
    yield RETURN, 0, 0, ALLOW


def serve(from_script: socket.socket, mirror: Mirror) -> None:
    """In the keeper, until the run is over."""
    import fcntl

    machine, listeners = MACHINES.get(os.uname().machine), socket.recv_fds(from_script, 1, 1)[1]
    if not (machine and listeners):
        return
    listener, waiting = listeners[0], select.poll()
    waiting.register(listener, select.POLLIN)
    with contextlib.suppress(OSError):  # from Linux 6.6
        fcntl.ioctl(listener, SET_FLAGS, WAKE_AT_ONCE)
    while waiting.poll()[0][1] & select.POLLIN:
        with contextlib.suppress(OSError):  # the caller has ended
            notice = bytearray(NOTICE.size)
            fcntl.ioctl(listener, RECEIVE, notice)
            identity, pid, _, number, _, _, *arguments = NOTICE.unpack(notice)
            answer = 0, 0, GO_ON
            with contextlib.suppress(Exception):  # every call has to get an answer
                memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
                try:
                    request = _Request(listener, identity, pid, memory, mirror)
                    answer = request.answer(number, machine[2][number], arguments)
                finally:
                    os.close(memory)
            fcntl.ioctl(listener, ANSWER, bytearray(struct.pack("QqiI", identity, *answer)))


class _Request(NamedTuple):
    listener: int
    identity: int
    pid: int
    memory: int
    """A handle of the caller's memory."""
    mirror: Mirror

    def answer(self, number: int, call: SystemCall, arguments: list[int]) -> tuple[int, int, int]:
        """The result, the negative of the error's number, and whether the call is to go on by itself."""
        given = [self._path(call, arguments, position) for position in call.paths]
        flags = arguments[call.paths[0] + 1]
        routed = [self._routed(call, path, flags, is_first=not index) for index, path in enumerate(given)]
        if routed == given:
            return 0, 0, GO_ON
        words: list[int | bytes] = list(arguments)
        for position, path in zip(call.paths, routed, strict=True):
            words[position] = os.fsencode(path)
        filled = ctypes.create_string_buffer(call.result[1] if call.result else 0)
        if call.result:
            words[call.result[0]] = ctypes.addressof(filled)
        try:
            result = system_call(call.kind, number, *words)
        except OSError as error:
            return 0, -(error.errno or errno.EIO), 0
        if call.result:
            os.pwrite(self.memory, filled.raw, arguments[call.result[0]])
        return self._pass_on(result, flags) if call.kind == "open" else result, 0, 0

    def _path(self, call: SystemCall, arguments: list[int], position: int) -> str:
        path = os.fsdecode(os.pread(self.memory, LONGEST_PATH, arguments[position]).partition(b"\0")[0])
        if os.path.isabs(path):
            return path
        handle = ctypes.c_int(arguments[position - 1]).value if call.is_relative_to_handle else AT_FDCWD
        return os.path.join(os.readlink(f"/proc/{self.pid}/{'cwd' if handle == AT_FDCWD else f'fd/{handle}'}"), path)

    def _routed(self, call: SystemCall, path: str, flags: int, is_first: bool) -> str:
        """Landlock does not hold the keeper, so it writes nowhere but in the mirror."""
        mirror = self.mirror
        if call.kind == "look" or (call.kind == "open" and not flags & (WRITING | os.O_TRUNC)):
            return mirror.for_reading(path)
        if "__pycache__" in path or mirror.is_exempt(path):
            raise PermissionError
        if call.kind == "open":
            image = mirror.for_writing(path, keep=not flags & os.O_TRUNC)
        else:
            image = (
                mirror.for_moving(path) if call.kind == "move" and is_first else mirror.for_writing(path, follow=False)
            )
        if not os.path.realpath(image if call.kind == "open" else os.path.dirname(image)).startswith(mirror.base):
            raise PermissionError
        return image

    def _pass_on(self, file: int, flags: int) -> int:
        """Returns the file's number in the caller."""
        try:
            request = struct.pack("QIIII", self.identity, 0, file, 0, flags & os.O_CLOEXEC)
            return checked(
                "seccomp", ctypes.CDLL(None, use_errno=True).ioctl(self.listener, ctypes.c_ulong(ADD_FILE), request)
            )
        finally:
            os.close(file)
