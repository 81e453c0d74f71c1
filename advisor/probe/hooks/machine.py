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


def used_gpus() -> list[int]:
    """The fullest first. torch's own default is the current card, which `.to("cuda:1")` does not change."""
    if not (cuda := cuda_in_use()):
        return []
    held = {gpu: cuda.memory_reserved(gpu) for gpu in range(cuda.device_count())}
    return sorted(filter(held.get, held), key=lambda gpu: -held[gpu]) or [cuda.current_device()]


def device_bytes() -> int | None:
    return next((cuda_in_use().memory_allocated(gpu) for gpu in used_gpus()), None)


def peak_device_bytes() -> int | None:
    return max((cuda_in_use().max_memory_allocated(gpu) for gpu in used_gpus()), default=None)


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
