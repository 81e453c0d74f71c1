"""Keeps what the first run downloaded or cached, so that later runs find it. Its other output is thrown away."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from advisor.model.scouting import Scouting

CACHE_NAME = re.compile(r"(?<!__py)cache|^(pre)?processed$", re.I)


def keep_downloads(run_folder: Path, scouting: Scouting, layer: Path) -> None:
    """A download is a new file, written before the first step, in a folder that the script then read from."""
    written = _written_in_setup(run_folder, scouting)
    folders = {Path(name).parent for name in scouting.downloads_read if Path(name) in written}
    for real, path in written.items():
        if not folders.isdisjoint(real.parents):
            _keep(path, real, layer)


def keep_caches(run_folder: Path, scouting: Scouting, root: Path, downloads: Path, layer: Path) -> None:
    """A cache is a new file of the set-up that is called so, or lies in such a folder. `layer` gets downloads too."""
    for real, path in _written_in_setup(run_folder, scouting).items():
        names = real.relative_to(root).parts if real.is_relative_to(root) else real.parts
        if any(map(CACHE_NAME.search, names)) and real.suffix not in (".lock", ".log", ".pyc"):
            _keep(path, real, layer)
    if layer.exists() and downloads.exists():
        shutil.copytree(downloads, layer, copy_function=os.link, dirs_exist_ok=True)


def _written_in_setup(run_folder: Path, scouting: Scouting) -> dict[Path, Path]:
    return {
        real: path
        for path, real in _files_in(run_folder)
        if not real.exists() and path.stat().st_mtime < (scouting.first_work_time or 0)
    }


def _keep(path: Path, real: Path, layer: Path) -> None:
    kept = layer / real.relative_to(real.anchor)
    kept.parent.mkdir(parents=True, exist_ok=True)
    path.replace(kept)


def _files_in(run_folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each file in the run's scratch, with the real path that it stands for."""
    layers = {note.parent / "upper": Path(os.fsdecode(note.read_bytes())) for note in run_folder.glob("layer*/top")}
    for layer, top in (layers or {run_folder / "fs": Path(os.sep)}).items():
        for folder, _, names in os.walk(layer):
            for path in (Path(folder, name) for name in names):
                if path.is_file() and not path.is_symlink():
                    yield path, top / path.relative_to(layer)
