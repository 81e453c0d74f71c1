"""Candidates tried per minute, beside `train-doctor fix`, each on a fresh copy of a folder with a train.py.

    python benchmarks/throughput.py FOLDER --peer path/to/train-doctor

Exits 1 unless the trials get through ten times as many candidates as the peer does.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def on_a_copy(folder, command):
    """The lines that the command prints, each with its time, and the report if it wrote one."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "project"))
        started = time.monotonic()
        with subprocess.Popen(command, cwd=copy, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
            lines = [(time.monotonic() - started, line) for line in run.stdout]
        report = Path(scratch, "out/report.json")
        return lines, json.loads(report.read_text()) if report.exists() else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", required=True, help="the train-doctor command")
    args = parser.parse_args()

    lines, report = on_a_copy(args.folder, [sys.executable, "-m", "advisor", "check", "--out", "../out", "train.py"])
    tried = [trial["seconds"] for trial in report["trials"] if trial["measurement"]]
    print(f"advisor: {len(tried)} candidates in {sum(tried):.1f} s of trials, {lines[-1][0]:.0f} s in all")

    lines, _ = on_a_copy(args.folder, [args.peer, "fix", "--", sys.executable, "train.py"])
    starts = [seconds for seconds, line in lines if line.startswith("Trying ")]
    if not starts:
        sys.exit("train-doctor tried no candidate:\n" + "".join(line for _, line in lines))
    trials = lines[-1][0] - starts[0]
    print(f"train-doctor: {len(starts)} candidates in {trials:.1f} s of trials, {lines[-1][0]:.0f} s in all")

    ratio = (len(tried) / sum(tried)) / (len(starts) / trials)
    print(f"{ratio:.1f} times the candidates a minute")
    return ratio < 10


if __name__ == "__main__":
    sys.exit(main())
