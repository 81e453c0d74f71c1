"""Says when a run has to be ended for its memory: at its own limit, or before the machine runs out."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from advisor.launch import host

POLL_SECONDS, QUICK_POLL_SECONDS = 0.25, 0.04
FASTEST_GROWTH_BYTES = 4 * 10**9
"""In a second. The closer a run could get to the end of the machine's memory, the more often we look."""
LARGEST_RESERVE_BYTES, RESERVED_SHARE = 500 * 10**6, 0.03


@dataclass
class MemoryGuard:
    processes: Callable[[], list[psutil.Process]]
    limit_bytes: int | None = None
    peak_bytes: int = 0
    """The most that was seen, where there is a limit."""
    pause_seconds: float = POLL_SECONDS

    def excess(self) -> str | None:
        available = host.available_memory()
        is_near = self.limit_bytes or available < FASTEST_GROWTH_BYTES * POLL_SECONDS
        self.pause_seconds = QUICK_POLL_SECONDS if is_near else POLL_SECONDS
        is_short = available < LARGEST_RESERVE_BYTES and available < RESERVED_SHARE * host.total_memory()
        if not (self.limit_bytes or is_short):
            return None
        used = _tree_bytes(self.processes())
        self.peak_bytes = max(self.peak_bytes, used)
        if self.limit_bytes and used > self.limit_bytes:
            return f"The script was stopped at its limit of {self.limit_bytes / 1e6:,.0f} MB."
        if is_short and used > available:
            return f"The script was stopped at {used / 1e6:,.0f} MB, since the machine was running out of memory."
        return None


def _tree_bytes(processes: list[psutil.Process]) -> int:
    """The largest process, and what each other one does not share with it."""
    sizes = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            sizes[process] = process.memory_info().rss
    total = max(sizes.values(), default=0)
    for process in sorted(sizes, key=sizes.__getitem__)[:-1]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total
