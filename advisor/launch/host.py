"""What this machine gives to our runs: cores and memory within a job's limits, isolation tiers, and GPU devices."""

import contextlib
import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from advisor.model.job import Tier

ROOT = Path("/")
MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""A limit, the use, and the part of it that is cached files, in the two versions of cgroups."""
LOAD_SECONDS = 0.15
SYSTEM_AUTOMOUNTS = ("/proc/", "/sys/", "/boot", "/efi")


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    """SLURM and Docker kill a job at its own limit, however much the machine has free."""
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())]))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def busy_cores() -> float:
    """How many of the usable cores other programs take just now. Ask while no run is going."""
    loads = psutil.cpu_percent(LOAD_SECONDS, percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    idle = sum(1 - load / 100 for core, load in enumerate(loads) if core in ours)
    return max(0.0, usable_cores() - idle) if idle or len(loads) > max(ours) else 0.0


def tiers() -> list[Tier]:
    """In the order in which to try them. What an automounter mounts during a run is writable under `overlay`."""
    if sys.platform != "linux":
        return ["mirror"]
    mounts = (line.split() for line in os.fsdecode((ROOT / "proc/self/mounts").read_bytes()).splitlines())
    has_automounts = any(kind == "autofs" and not point.startswith(SYSTEM_AUTOMOUNTS) for _, point, kind, *_ in mounts)
    return ["landlock", "overlay"] if has_automounts else ["overlay", "landlock"]


def prepare_nvidia_devices() -> None:
    """After a boot, CUDA has a setuid helper make its device files. In an isolated run, setuid has no effect."""
    if not (helper := shutil.which("nvidia-modprobe")):
        return
    cards = "".join(path.read_text() for path in ROOT.glob("proc/driver/nvidia/gpus/*/information"))
    options = {f"nvidia{minor}": [f"-c={minor}"] for minor in re.findall(r"Device Minor:\s*(\d+)", cards)}
    for device, words in ({"nvidiactl": ["-c=255"], "nvidia-uvm": ["-u", "-c=0"]} | options).items():
        if not (ROOT / "dev" / device).exists():
            subprocess.run([helper, *words], capture_output=True, stdin=subprocess.DEVNULL)


def _memory_limits() -> Iterator[tuple[int, int]]:
    for group in _control_groups("memory"):
        for limit, use, cached in MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version, or no limit
                counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                yield int((group / limit).read_text()), int((group / use).read_text()) - int(counts.get(cached, 0))


def _control_groups(controller: str) -> Iterator[Path]:
    """Ours and those around it: SLURM sets the limit on the job, and runs a process in a group further down."""
    with contextlib.suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, group = ROOT / "sys/fs/cgroup" / (controllers and controller), Path(name.lstrip("/"))
                yield from (top / each for each in (group, *group.parents))
