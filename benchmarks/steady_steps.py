"""Times the steady steps of several copies of one project, without any of the advisor's code. Needs Linux or macOS.

    python benchmarks/steady_steps.py --folder original --folder patched -- train.py --its-arguments

The copies take turns, and the one that waits is stopped with its loader's workers. Steps are counted by backward
passes, so choose `--passes` and `--turns` to stay within the first epoch. The copies write their own output files.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
from statistics import geometric_mean, median

TIMED_SCRIPT = """
import os, runpy, socket, sys, time, torch

channel, passes = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
backward, count, since = torch.autograd.backward, 0, time.perf_counter()

def counted(*arguments, **options):
    global count, since
    backward(*arguments, **options)
    count += 1
    if count % passes == 0:
        channel.sendall(b"%f\\n" % (time.perf_counter() - since))
        channel.recv(1)
        since = time.perf_counter()

torch.autograd.backward, sys.argv = counted, sys.argv[3:]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
WARM_UP_TURNS = 2


class Copy:
    def __init__(self, folder, command, passes):
        self.folder, self.seconds = folder, []
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", TIMED_SCRIPT, str(theirs.fileno()), str(passes), *command],
                cwd=folder,
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def take_turn(self):
        if self.seconds:
            os.killpg(self.process.pid, signal.SIGCONT)
            self.channel.sendall(b".")
        if not (said := self.channel.recv(64)):
            sys.exit(f"The script in {self.folder} ended early.")
        os.killpg(self.process.pid, signal.SIGSTOP)
        self.seconds.append(float(said))

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def speedups(args):
    """Of each copy over the first, from one new process each."""
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(contextlib.closing(Copy(f, args.command, args.passes))) for f in args.folder]
        for turn in range(WARM_UP_TURNS + args.turns):
            for copy in copies[:: -1 if turn % 2 else 1]:
                copy.take_turn()
    steady = [copy.seconds[WARM_UP_TURNS:] for copy in copies]
    return [median(before / after for before, after in zip(steady[0], own, strict=True)) for own in steady]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", action="append", required=True, help="a copy; the first is the baseline")
    parser.add_argument("--passes", type=int, default=10, help="backward passes in one turn")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    rounds = [speedups(args) for _ in range(args.rounds)]
    for folder, ratios in zip(args.folder, zip(*rounds, strict=True), strict=True):
        print(f"{geometric_mean(ratios):5.2f}x ({min(ratios):.2f}-{max(ratios):.2f})  {folder}")


if __name__ == "__main__":
    main()
