"""Turns the paths that the user gave into trace files."""

import re
from collections.abc import Sequence
from pathlib import Path

from advisor.model.base import AdvisorError

_TENSORBOARD_NAME = re.compile(r"\.(\d+)\.pt\.trace\.json(\.gz)?$")


def find_traces(paths: Sequence[Path]) -> list[Path]:
    """Files in the order given, and each folder's oldest first."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise AdvisorError(f"{path} does not exist. Give a trace file or a folder of traces.")
        found += _traces_in(path) if path.is_dir() else [path]
    return list(dict.fromkeys(found))


def _traces_in(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*.json*") if path.name.endswith((".json", ".json.gz")))
    files = [path for path in files if path.is_file()]
    # The handler's time stamp survives copying, which a file's own does not.
    stamps = {path: int(match[1]) for path in files if (match := _TENSORBOARD_NAME.search(path.name))}
    if stamps:
        return sorted(stamps, key=stamps.__getitem__)
    return sorted(files, key=lambda path: path.stat().st_mtime)
