"""Checks a ResNet, a transformer and an LSTM, and times each advised script against a tuned reference.

    python benchmarks/gpu.py [--cpu] [--out DIR]

The scripts time their own epochs, so these figures do not rest on the advisor's clock.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

SCRIPTS = Path(__file__).with_name("gpu_scripts")
SMALLEST_SPEEDUPS = {"resnet": 2.0, "transformer": 2.0, "lstm": 1.0}
SMALLEST_SHARE_OF_REFERENCE = 0.9
WARM_UP_EPOCHS, TIMED_EPOCHS = 1, 3
GPU_BUDGET, CPU_BUDGET = 120, 20
LONGEST_SECONDS = 600


@dataclass(frozen=True)
class Result:
    """Times are for a steady epoch."""

    workload: str
    device: str
    rules: list[str]
    errors: list[str]
    plain_seconds: float
    advised_seconds: float
    tuned_seconds: float

    @property
    def speedup(self) -> float:
        return self.plain_seconds / self.advised_seconds

    @property
    def share_of_reference(self) -> float:
        return self.tuned_seconds / self.advised_seconds

    @property
    def meets_targets(self) -> bool:
        fast_enough = self.speedup >= SMALLEST_SPEEDUPS[self.workload]
        return fast_enough and self.share_of_reference >= SMALLEST_SHARE_OF_REFERENCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="small models and no targets, to see that it all runs")
    parser.add_argument("--out", type=Path, help="where reports, patches and traces go (default: a new folder)")
    args, started = parser.parse_args(), time.monotonic()
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "torchvision"])
    with fresh_process() as process:
        if not args.cpu and not process.submit(has_gpu).result():
            parser.exit(2, "This benchmark needs a CUDA GPU. `--cpu` runs a small version without one.\n")
    out = (args.out or Path(tempfile.mkdtemp(prefix="gpu-benchmark-"))).resolve()
    results = [measure(workload, out / workload, small=args.cpu) for workload in SMALLEST_SPEEDUPS]
    (out / "results.json").write_text(json.dumps([asdict(result) for result in results], indent=1))
    print(f"\n{'':12}{'speed-up':>9}{'of reference':>14}  fixes, on {results[0].device}")
    for result in results:
        missed = "" if args.cpu or result.meets_targets else "  MISSES ITS TARGET"
        fixes = ", ".join(result.rules) or "none"
        print(f"{result.workload:12}{result.speedup:8.2f}x{result.share_of_reference:14.2f}  {fixes}{missed}")
        for error in result.errors:
            print(f"  error in {error}")
    seconds = time.monotonic() - started
    print(f"\nIt took {seconds:.0f} s, against a target of {LONGEST_SECONDS} s. Recordings are in {out}.")
    on_target = seconds <= LONGEST_SECONDS and all(result.meets_targets for result in results)
    return int(any(result.errors for result in results) or not (args.cpu or on_target))


def measure(workload: str, out: Path, small: bool) -> Result:
    arguments = [workload, *["--small"] * small]
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(shutil.copytree(SCRIPTS, Path(scratch, "project")))
        budget = str(CPU_BUDGET if small else GPU_BUDGET)
        advisor(project, "check", "--out", str(out), "--budget", budget, "plain.py", *arguments)
        advisor(project, "apply", str(out))
        (out / "undo.json").unlink(missing_ok=True)  # for a copy that is about to go
        scripts = (SCRIPTS / "plain.py", project / "plain.py", SCRIPTS / "tuned.py")
        plain, advised, tuned = (time_apart(script, arguments) for script in scripts)
    report = json.loads((out / "report.json").read_text())
    return Result(
        workload=workload,
        device=report["environment"]["gpu"] or report["environment"]["cpu"],
        rules=report["recommended"]["rules"] if report["recommended"] else [],
        errors=[f"{rule['rule']}: {rule['reason']}" for rule in report["rules"] if rule["state"] == "error"],
        plain_seconds=plain,
        advised_seconds=advised,
        tuned_seconds=tuned,
    )


def advisor(project: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "advisor", *arguments], cwd=project, stdin=subprocess.DEVNULL, check=True)


def fresh_process() -> ProcessPoolExecutor:
    """With torch imported, and none of the flags that an earlier script has set."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def has_gpu() -> bool:
    import torch

    return bool(torch.cuda.is_available())


def time_apart(script: Path, arguments: list[str]) -> float:
    with fresh_process() as process:
        return process.submit(epoch_seconds, script, arguments).result()


def epoch_seconds(script: Path, arguments: list[str]) -> float:
    multiprocessing.set_start_method(None, force=True)  # the script's loader gets the platform's default
    sys.dont_write_bytecode = True
    sys.argv = [str(script), *arguments, "--epochs", str(WARM_UP_EPOCHS + TIMED_EPOCHS)]
    sys.path.insert(0, str(script.parent))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(script), run_name="__main__")
    seconds = [float(line.split()[1]) for line in printed.getvalue().splitlines() if line.startswith("seconds")]
    return median(seconds[WARM_UP_EPOCHS:])


if __name__ == "__main__":
    sys.exit(main())
