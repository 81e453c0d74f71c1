"""Reads memory and page faults, and waits for the accelerator."""

import contextlib
import functools
import mmap
import os
import sys
from typing import Any

from .imports import wrap

LARGEST_CONTEXT_BYTES = 10**9

_library_bytes = 0
_peak_before_reset = _peak_before_fork = 0


def resident_bytes() -> int:
    """Resident memory without shared files, which come and go with the page cache."""
    resident, shared = _resident_and_shared()
    return resident - shared or peak_resident_bytes()


def note_before_forking() -> None:
    """A fork knows nothing of its parent's peak, and its size leaves out the library pages that the parent touched."""
    global _library_bytes, _peak_before_fork
    _peak_before_fork = peak_resident_bytes()
    _library_bytes = max(_library_bytes, _resident_and_shared()[1])


def peak_resident_bytes() -> int:
    return max(_peak_before_fork, _own_peak_bytes() + max(0, _library_bytes - _resident_and_shared()[1]))


def _own_peak_bytes() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    # On Linux, `ru_maxrss` starts at the size of whatever launched us, such as a notebook's kernel.
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb") as status:
        return 1024 * int(status.read().partition(b"VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def bytes_in_use(device: str) -> int:
    """By this process. On a card it leaves out what torch has cached, which it gives back when it has to."""
    if device.startswith("cuda"):
        return int(cuda_in_use().memory_allocated(device)) + context_bytes(device)
    resident, shared = _resident_and_shared()
    return resident + max(0, _library_bytes - shared) or peak_resident_bytes()


def most_bytes_in_use(device: str) -> int:
    return (peak_device_bytes() or 0) + context_bytes(device) if device.startswith("cuda") else peak_resident_bytes()


@functools.cache
def context_bytes(card: str | int) -> int:
    """What is taken on a card outside torch's allocator. Beyond a context's size, that is other programs'."""
    cuda = sys.modules["torch"].cuda
    free, total = cuda.mem_get_info(card)
    return int(min(LARGEST_CONTEXT_BYTES, max(0, total - free - cuda.memory_reserved(card))))


def resident_limit_bytes() -> int | None:
    """What `ulimit -v` leaves, beside the address space that is taken and never used."""
    if sys.platform != "linux":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    with open("/proc/self/statm", "rb") as statm:
        unused = int(statm.read().split()[0]) * mmap.PAGESIZE - bytes_in_use("host")
    return None if limit == resource.RLIM_INFINITY else limit - unused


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


def used_gpus() -> list[int]:
    """Those that have held a tensor, the fullest first. An optimizer may start CUDA for a script on the CPU."""
    if not (cuda := cuda_in_use()):
        return []
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":  # torch then counts nothing
        return [cuda.current_device()]
    figures = {
        gpu: cuda.memory_stats_as_nested_dict(gpu)["reserved_bytes"]["all"] for gpu in range(cuda.device_count())
    }
    held = {gpu: each["current"] for gpu, each in figures.items() if each["current"] or each["peak"] or each["freed"]}
    return sorted(held, key=lambda gpu: -held[gpu])


def device_bytes() -> int | None:
    return next((cuda_in_use().memory_allocated(gpu) for gpu in used_gpus()), None)


def peak_device_bytes() -> int | None:
    peaks = [cuda_in_use().max_memory_allocated(gpu) for gpu in used_gpus()]
    return max(_peak_before_reset, *peaks) if peaks else None


def keep_peak_across_resets(torch: Any) -> None:
    """A script that logs its peak for each epoch resets the one counter that torch has."""

    def remember(reset: Any, *args: Any) -> Any:
        global _peak_before_reset
        _peak_before_reset = peak_device_bytes() or 0
        return reset(*args)

    for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
        if hasattr(torch._C, name):
            wrap(torch._C, name)(remember)


def device_capacity_bytes() -> int | None:
    """What is free, and what this process holds. Other users of the card count against it."""
    cuda = cuda_in_use()
    return next((cuda.mem_get_info(gpu)[0] + cuda.memory_reserved(gpu) for gpu in used_gpus()), None)


def wait_for(gpus: list[int]) -> None:
    cuda = cuda_in_use()
    with contextlib.suppress(RuntimeError):  # a failed kernel, which the script's own next call reports
        if cuda and not cuda.is_current_stream_capturing():
            for gpu in gpus:
                cuda.synchronize(gpu)


def synchronize() -> None:
    if gpus := used_gpus():
        for gpu in gpus:
            cuda_in_use().synchronize(gpu)
    elif sys.platform == "darwin" and "torch" in sys.modules and sys.modules["torch"].backends.mps.is_available():
        sys.modules["torch"].mps.synchronize()
