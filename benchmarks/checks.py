"""What a whole check costs on a long job, and whether its interval holds from one check to the next.

    python benchmarks/checks.py long|intervals [--runs N] SCRIPT [its arguments]

Run it in the script's folder, on an otherwise idle machine. Exits 1 if the target is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time

import advisor
from advisor.launch.launcher import Launcher

LONGEST_SECONDS = 480


def checked(args, **options):
    with tempfile.TemporaryDirectory() as out:
        return advisor.check(args.script, args.arguments, out=out, **options)


def long_job(args):
    set_ups, said, start, began = [], [], Launcher.start, time.monotonic()

    def counted(launcher, job, *arguments, **options):
        set_ups.append(not (job.forks_late and launcher.snapshot))
        return start(launcher, job, *arguments, **options)

    def progress(message):
        said.append((time.monotonic() - began, message))
        print(f"[{said[-1][0]:4.0f} s] {message}", flush=True)

    Launcher.start = counted
    result = checked(args, progress=progress)
    left = [trial.rule for trial in result.trials if trial.state == "out of budget"]
    ledger = next(seconds for seconds, message in said if message.startswith("Surveying"))
    print(f"The check took {result.seconds:.0f} s, and {sum(set_ups)} of its {len(set_ups)} runs made the set-up.")
    print(f"The first ledger came after {ledger:.0f} s, and a step takes {result.step_ms / 1000:.2f} s.")
    print(f"Speed-up: {result.speedup}. Left untried: {', '.join(left) or 'nothing'}.")
    return result.seconds > LONGEST_SECONDS or bool(left)


def intervals(args):
    claims = []
    for _ in range(args.runs):
        result = checked(args)
        print(result.speedup, result.recommended and result.recommended.rules, flush=True)
        claims += [result.speedup] if result.speedup else []
    if not claims:
        print("No check claimed a gain.")
        return True
    pooled = statistics.geometric_mean(each.estimate for each in claims)
    holding = sum(each.low <= pooled <= each.high for each in claims)
    print(f"{holding} of {len(claims)} intervals contain the pooled figure, {pooled:.3f}x.")
    return holding < 0.9 * len(claims)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["long", "intervals"])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    return (long_job if args.what == "long" else intervals)(args)


if __name__ == "__main__":
    sys.exit(main())
