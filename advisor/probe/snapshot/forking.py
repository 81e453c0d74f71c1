"""What a process has to settle before it is forked in mid-run, and its fork afterwards."""

import contextlib
import ctypes
import gc
import os
import re
import socket
import stat
import sys
import threading

from ..process.keeper import children

OMP_PAUSE_HARD = 2
CUDA_NOT_INITIALIZED = 3


def obstacle() -> str | None:
    """Why a fork would not behave as this process would."""
    if _has_started_cuda():
        return "it has started CUDA"
    if _has_made_what_is_watched():
        return "it has made a loader or an optimizer"
    ours = threading.current_thread()
    if others := [each for each in threading.enumerate() if each is not ours and not _only_watches(each)]:
        return f"it has started a thread ({others[0].name})"
    if children():
        return "it has started another process"
    shared = (line.split(maxsplit=5)[5:] for line in _mappings() if line.split()[1] == "rw-s")
    if sum("/sem." not in "".join(name) for name in shared) > 1:  # one holds the flags of called functions
        return "it writes to shared memory or to a mapped file"
    return None


def release_threads() -> None:
    """OpenMP would wait for ever for the threads that a fork lacks. It makes new ones when it next needs them."""
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    for library in _libraries(r"lib[gi]?omp"):
        with contextlib.suppress(AttributeError):
            library.omp_pause_resource_all(OMP_PAUSE_HARD)
    if torch and torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def open_files() -> dict[int, str]:
    files = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            files[number] = os.readlink(f"/proc/self/fd/{number}")
    return {number: path for number, path in files.items() if number > 2}


def reopen(files: dict[int, str]) -> None:
    """Forks must share no place in a file, and no connection. A client finds it closed, and connects again."""
    import fcntl  # which Windows lacks

    for number, path in files.items():
        mode, flags = os.fstat(number).st_mode, fcntl.fcntl(number, fcntl.F_GETFL)
        if stat.S_ISSOCK(mode):
            ours, theirs = socket.socketpair()
            theirs.close()
            fresh = ours.detach()
        elif stat.S_ISREG(mode):
            source = path if os.path.isfile(path) else f"/proc/self/fd/{number}"
            fresh = os.open(source, flags & (os.O_ACCMODE | os.O_APPEND))
            os.lseek(fresh, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        else:
            continue
        os.dup2(fresh, number, inheritable=os.get_inheritable(number))
        os.close(fresh)


def _has_started_cuda() -> bool:
    context = ctypes.byref(ctypes.c_void_p())
    by_the_driver = any(each.cuCtxGetCurrent(context) != CUDA_NOT_INITIALIZED for each in _libraries(r"libcuda\.so"))
    return by_the_driver or getattr(sys.modules.get("torch.cuda"), "_initialized", False)


def _has_made_what_is_watched() -> bool:
    """The gate has to see these being made."""
    torch = sys.modules.get("torch")
    kinds = (torch.utils.data.DataLoader, torch.optim.Optimizer) if torch else ()
    return any(issubclass(kind, kinds) for kind in {type(each) for each in gc.get_objects()})


def _only_watches(thread: threading.Thread) -> bool:
    return type(thread).__module__.startswith("tqdm.")


def _libraries(name: str) -> list[ctypes.CDLL]:
    paths = {line.split(maxsplit=5)[-1] for line in _mappings()}
    return [ctypes.CDLL(path) for path in paths if re.match(name, os.path.basename(path))]


def _mappings() -> list[str]:
    with open("/proc/self/maps", errors="surrogateescape") as table:
        return table.read().splitlines()
