import subprocess
import sys

CHILD = "from advisor.probe.hooks import machine; print(machine.peak_resident_bytes())"
LARGE_PARENT = f"""
import subprocess, sys
ballast = b"x" * 400_000_000
subprocess.run([sys.executable, "-c", {CHILD!r}], check=True)
"""


def test_the_peak_leaves_out_the_size_of_whatever_launched_the_run():
    assert 10**6 < int(subprocess.check_output([sys.executable, "-c", LARGE_PARENT])) < 200 * 10**6
