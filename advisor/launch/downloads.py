"""Keeps what the first run downloaded, so that later runs find it. Its other output is thrown away."""

import os
from collections.abc import Iterator
from pathlib import Path

from advisor.model.scouting import Scouting


def keep_downloads(run_folder: Path, scouting: Scouting, layer: Path) -> None:
    """A download is a new file, written before the first step, in a folder that the script then read from."""
    written = {
        real: path
        for path, real in _files_in(run_folder)
        if not real.exists() and path.stat().st_mtime < (scouting.first_work_time or 0)
    }
    folders = {Path(name).parent for name in scouting.downloads_read if Path(name) in written}
    for real, path in written.items():
        if not folders.isdisjoint(real.parents):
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
