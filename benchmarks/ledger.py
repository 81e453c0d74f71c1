"""Sets the ledger against the wall time of real, full runs. Exits with 1 if a figure misses its target.

    python benchmarks/ledger.py [--shared FOLDER] [NAME ...]

`--shared` is a folder with the example scripts in `cases/`, `faults/` and `jobs/`. Each script runs three times:

1. The scout, as in a check. Its ledger is the projection.
2. Plain `python`, to the end. The projection should be within 20% of its wall time.
3. The scout with no loop shortened. Its ledger's rows should account for 90% of that same run's wall time.

The first two are compared with each other, so use a quiet machine.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from advisor.features.ledger import ledger_of
from advisor.features.structure import plan_from
from advisor.gather.probing import Prober
from advisor.launch.launcher import Launcher
from advisor.model.job import Job
from advisor.model.ledger import Ledger
from advisor.model.scouting import TRAINER_LOOPS, Scouting
from advisor.probe.orders import ScoutOrders
from advisor_reports.ledger import announcement

OWN = Path(__file__).with_name("ledger_scripts")
LARGEST_ERROR, LARGEST_UNACCOUNTED = 0.2, 0.1


def scripts(shared: Path | None) -> dict[str, tuple[Path, str]]:
    own = {"every-n-steps": (OWN / "periodic.py", ""), "lightning": (OWN / "lightning_job.py", "")}
    if not shared:
        return own
    return own | {
        "seeds": (shared / "faults/seed_loop.py", ""),
        "validation": (shared / "cases/validation_leak/train.py", ""),
        "slow-set-up": (shared / "jobs/slow_start/train.py", "--documents 60000 --epochs 5"),
        "trainer": (shared / "jobs/padded_finetune/train.py", "--reviews 48"),
    }


def scouted(job: Job) -> tuple[Scouting, Ledger, float]:
    started = time.perf_counter()
    with Launcher(None, timeout=120) as launcher:
        scouting, plan = Prober(launcher, job, lambda _: None).scout()
        ledger = ledger_of(scouting, plan)
        assert ledger and ledger.scope == "job"
        return scouting, ledger, time.perf_counter() - started


def real_seconds(job: Job) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *job.command], cwd=job.root, check=True, capture_output=True)
    return time.perf_counter() - started


def accounted_share(job: Job, loops: set[str]) -> float:
    with Launcher(None, timeout=600) as launcher:
        started = time.perf_counter()
        with launcher.start(job, ScoutOrders(uncut_loops=sorted(loops), seconds=3600)) as run:
            run.wait()
            wall, scouting = time.perf_counter() - started, run.recordings(Scouting)[0]
    assert scouting.ended == "completed" and not scouting.cut, (scouting.error, scouting.cut)
    return ledger_of(scouting, plan_from(scouting, loops)).seconds / wall


def measure(name: str, job: Job) -> bool:
    scouting, ledger, waited = scouted(job)
    real = real_seconds(job)
    accounted = accounted_share(job, {*TRAINER_LOOPS, *(span.key for span in scouting.timeline.spans)})
    error, steps = ledger.seconds / real - 1, sum(path.update for path in scouting.paths)
    print(
        f"{name:<14} real {real:5.1f} s  projected {ledger.seconds:5.1f} s  error {error:+4.0%}  "
        f"accounted {accounted:4.0%}  known after {waited:4.1f} s and {steps} steps\n    {announcement(ledger)}",
        flush=True,
    )
    return abs(error) <= LARGEST_ERROR and abs(1 - accounted) <= LARGEST_UNACCOUNTED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shared", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    known, held = scripts(options.shared), []
    for name in options.names or known:
        script, arguments = known[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary).resolve()
            shutil.copyfile(script, folder / "train.py")
            held.append(measure(name, Job("train.py", tuple(arguments.split()), folder, folder)))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
