"""Sets the ledger's projection against the wall time of real, full runs. Exits with 1 if one is off by over 20%.

    python benchmarks/ledger.py [--shared FOLDER] [NAME ...]

`--shared` is a folder with the example scripts in `cases/`, `faults/` and `jobs/`. "Accounted" is the share of the
real run that the ledger's measured rows add up to, and should be 90% or more. Use a quiet machine.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from advisor.features.ledger import ledger_of
from advisor.gather.probing import Prober
from advisor.launch.launcher import Launcher
from advisor.model.job import Job
from advisor.model.ledger import Ledger
from advisor_reports.ledger import announcement

OWN = Path(__file__).with_name("ledger_scripts")
LARGEST_ERROR = 0.2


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


def projected(folder: Path, arguments: list[str]) -> tuple[Ledger, float]:
    started = time.perf_counter()
    with Launcher(None, timeout=120) as launcher:
        ledger = ledger_of(*Prober(launcher, Job("train.py", tuple(arguments), folder, folder), lambda _: None).scout())
        assert ledger and ledger.scope == "job"
        return ledger, time.perf_counter() - started


def real_seconds(folder: Path, arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "train.py", *arguments], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shared", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    known, errors = scripts(options.shared), []
    for name in options.names or known:
        script, arguments = known[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary).resolve()
            shutil.copyfile(script, folder / "train.py")
            ledger, waited = projected(folder, arguments.split())
            real = real_seconds(folder, arguments.split())
        errors.append(ledger.seconds / real - 1)
        print(
            f"{name:<14} real {real:5.1f} s  projected {ledger.seconds:5.1f} s  error {errors[-1]:+4.0%}  "
            f"accounted {min(1, ledger.seconds / real):4.0%}  known after {waited:4.1f} s\n    {announcement(ledger)}",
            flush=True,
        )
    return int(max(map(abs, errors)) > LARGEST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
