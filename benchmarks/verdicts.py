"""How far the verdicts can be trusted, and what the step clock costs.

    python benchmarks/verdicts.py quiet|bursty|gain|clock [--runs N] [--seconds S]

Exits 1 if the target is missed. Run one at a time, on an otherwise idle machine.
"""

import argparse
import contextlib
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from advisor.launch.launcher import Launcher
from advisor.model.job import Job
from advisor.model.scouting import Timing
from advisor.probe.orders import ClockOrders, LoopTiming
from advisor.trials.pairing import timed_pair

# All of a step's work is in its passes, so eleven take 1.10 times as long as ten.
CNN = """
import sys, torch
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
images = torch.randn(8, 3, 32, 32)
for step in range(100_000):
    optimizer.zero_grad()
    for _ in range(int(sys.argv[1])):
        model(images).square().mean().backward()
    optimizer.step()
"""

# Times the gap between the end of one step and the start of the next, which is where the clock runs.
GAPS = """
import time
gaps, ended = [], None
for step in range(300):
    now = time.perf_counter()
    if ended:
        gaps.append(now - ended)
    while time.perf_counter() - now < 0.01:
        pass
    ended = time.perf_counter()
print(sum(gaps) / len(gaps))
"""


def burst_for_ever(seed):
    """Busy for up to a second, then idle for up to two."""
    chance = random.Random(seed)
    while multiprocessing.parent_process().is_alive():
        until = time.monotonic() + chance.uniform(0.1, 1.0)
        while time.monotonic() < until:
            pass
        time.sleep(chance.uniform(0.2, 2.0))


@contextlib.contextmanager
def neighbour():
    process = multiprocessing.Process(target=burst_for_ever, args=(0,))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def verdicts(folder, passes, runs, seconds, beside=contextlib.nullcontext):
    (folder / "train.py").write_text(CNN)
    counts = Counter()
    with Launcher(None, 120) as launcher:
        started = time.monotonic()
        template = timed_pair(launcher, [Job("train.py", (str(n),), folder, folder) for n in passes], lambda _: None)
        print(f"Finding the steps took {time.monotonic() - started:.0f} s, once for all comparisons.")
        with beside():
            for _ in range(runs):
                comparison, started = replace(template, pairs=[], seconds=[]), time.monotonic()
                comparison.run_until_settled(started + seconds)
                measured = comparison.measurement()
                counts[measured.verdict] += 1
                print(
                    f"{measured.verdict} {measured.speedup} {measured.pairs} pairs {time.monotonic() - started:.0f} s"
                )
    print(dict(counts))
    return counts


def clock_cost(folder):
    (folder / "train.py").write_text(GAPS)
    key = "train.py||step|1"
    orders = ClockOrders(unit=key, loops={key: LoopTiming(warm=2, stride=6, limit=600)})
    gaps = []
    with Launcher(None, 120) as launcher:
        for _ in range(3):
            with launcher.start(Job("train.py", (), folder, folder), orders) as run:
                run.wait()
                assert run.recordings(Timing)[0].units
                gaps.append(float(run.output("stdout")))
    share = statistics.median(gaps) / 0.01
    print(f"The clock takes {1e6 * statistics.median(gaps):.1f} µs a step, which is {share:.2%} of 10 ms.")
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["quiet", "bursty", "gain", "clock"])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=30, help="for each comparison")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        if args.what == "clock":
            return clock_cost(folder) >= 0.01
        if args.what == "gain":
            return verdicts(folder, (11, 10), args.runs, args.seconds)["faster"] < 0.8 * args.runs
        beside = neighbour if args.what == "bursty" else contextlib.nullcontext
        counts = verdicts(folder, (10, 10), args.runs, args.seconds, beside)
        return counts["faster"] + counts["slower"] > args.runs / 20


if __name__ == "__main__":
    sys.exit(main())
