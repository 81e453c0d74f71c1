"""Has the kernel refuse every write outside a few folders."""

import ctypes
import errno
import os
import struct
import sys

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
PR_SET_NO_NEW_PRIVS = 38
WRITE_RIGHTS = 0b1_1111_1111_0010  # write, remove, and make each kind of file
REFER, TRUNCATE = 1 << 13, 1 << 14


def is_available() -> bool:
    try:
        return system_call("Landlock", CREATE_RULESET, None, 0, 1) > 0
    except OSError:
        return False


def allow_writes_only_in(folders: list[str]) -> None:
    version = system_call("Landlock", CREATE_RULESET, None, 0, 1)
    rights = WRITE_RIGHTS | REFER * (version >= 2) | TRUNCATE * (version >= 3)
    ruleset = system_call("Landlock", CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in folders:
        handle = os.open(folder, os.O_PATH)
        system_call("Landlock", ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    ctypes.CDLL(None).prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    system_call("Landlock", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def system_call(what: str, *arguments: int | bytes | None) -> int:
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, f"{what} needs Linux")
    words = (ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    return checked(what, ctypes.CDLL(None, use_errno=True).syscall(*words))


def checked(what: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
    return result
