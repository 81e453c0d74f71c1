"""Reads memory and page faults, and waits for the accelerator."""

import contextlib
import mmap
import sys
from typing import Any

_library_bytes = 0


def resident_bytes() -> int:
    """Resident memory without shared files, which come and go with the page cache."""
    resident, shared = _resident_and_shared()
    return resident - shared or peak_resident_bytes()


def note_libraries() -> None:
    """A fork's resident size leaves out the library pages that its parent's imports touched."""
    global _library_bytes
    _library_bytes = _resident_and_shared()[1]


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak + max(0, _library_bytes - _resident_and_shared()[1])


def _resident_and_shared() -> tuple[int, int]:
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as statm:
        _, resident, shared = map(int, statm.read().split()[:3])
        return resident * mmap.PAGESIZE, shared * mmap.PAGESIZE
    return 0, 0


def workers_private_bytes() -> int:
    """What loader workers hold beyond the pages that they share with the script. Slow, so not for timed code."""
    total = 0
    for pid in worker_pids():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup") as rollup:
            total += sum(1024 * int(line.split()[1]) for line in rollup if line.startswith("Private_Dirty"))
    return total


def worker_pids() -> list[int]:
    multiprocessing = sys.modules.get("multiprocessing")
    return [child.pid for child in multiprocessing.active_children()] if multiprocessing else []


def faults_and_system_seconds() -> tuple[int, float]:
    if sys.platform == "win32":
        return 0, 0.0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt, usage.ru_stime


def cuda_in_use() -> Any:
    """`torch.cuda` if the script has started it, else None."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and hasattr(cuda, "is_initialized") and cuda.is_initialized() else None


def peak_device_bytes() -> int | None:
    cuda = cuda_in_use()
    return cuda.max_memory_allocated() if cuda else None


def device_capacity_bytes() -> int | None:
    """What is free, and what this process holds. Other users of the card count against it."""
    cuda = cuda_in_use()
    return cuda.mem_get_info()[0] + cuda.memory_reserved() if cuda else None


def synchronize() -> None:
    if cuda := cuda_in_use():
        cuda.synchronize()
    elif sys.platform == "darwin" and "torch" in sys.modules and sys.modules["torch"].backends.mps.is_available():
        sys.modules["torch"].mps.synchronize()
