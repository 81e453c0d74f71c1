"""Runs the advisor as a user other than root."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import advisor

ORDINARY_USER = 54321


def as_ordinary_user(trees):
    """The interpreter and options with which to run as a user other than root."""
    if os.geteuid() != 0:
        pytest.skip("the tests already run as an ordinary user")
    for path in (path for tree in trees for path in (tree, *tree.rglob("*"))):
        os.chown(path, ORDINARY_USER, ORDINARY_USER, follow_symlinks=False)
    options = {"user": ORDINARY_USER, "group": ORDINARY_USER, "extra_groups": []}
    for python in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
        try:
            subprocess.run([python, "-c", "import advisor, psutil"], env=environment(trees[0]), check=True, **options)
        except (OSError, subprocess.CalledProcessError):
            continue
        return python, options
    pytest.skip("an ordinary user cannot read this interpreter or this checkout")


def environment(near):
    checkout = Path(advisor.__file__).parents[1]
    search = os.pathsep.join(
        [*(str(checkout / part) for part in ("", "rules", "reports")), sysconfig.get_path("purelib")]
    )
    return os.environ | {"HOME": str(near / "home"), "TMPDIR": str(near / "scratch"), "PYTHONPATH": search}
