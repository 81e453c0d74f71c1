"""The example that `advisor demo` checks."""

import importlib.util
import shutil
from pathlib import Path

from advisor.model.base import AdvisorError

EXAMPLE = Path(__file__).with_name("train.py.txt")


def copy_example(folder: Path) -> Path:
    """A copy, so that `advisor apply` has a file that it may change."""
    if not importlib.util.find_spec("torchvision"):
        raise AdvisorError("The demo needs torchvision. Install the version that matches your torch.")
    script = folder / "advisor_demo.py"
    if script.exists() and script.read_bytes() != EXAMPLE.read_bytes():
        raise AdvisorError(f"{script} exists and would be overwritten. Choose another folder with --out.")
    return Path(shutil.copyfile(EXAMPLE, script))
