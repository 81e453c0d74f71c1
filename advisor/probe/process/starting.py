"""How the probe's own processes are started."""

import os
import sys

BOOTSTRAP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bootstrap.py")
FORKS = sys.platform == "linux" and hasattr(os, "fork")
"""Windows cannot fork, and the system libraries of macOS do not survive it."""
SLEEPING_THREADS = {"OMP_WAIT_POLICY": "PASSIVE"}


def command(role: str, path: str) -> list[str]:
    return [sys.executable, BOOTSTRAP, role, path]
