"""The original script, held at the end of its slow set-up. Runs that share that set-up are forks of it."""

import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from advisor.launch.run import Run
from advisor.model.job import Job
from advisor.probe.orders import ForkPoint
from advisor.probe.snapshot.difference import has_same_setup

LARGEST_COPY_BYTES = 64_000_000
"""Larger files of the set-up, such as a dataset's cache, are shared by the forks."""


@dataclass
class HeldSetUp:
    run: Run
    job: Job
    point: ForkPoint
    called: dict[str, list[str]]
    start_seconds: float
    """What a fork takes to reach its first step."""

    def serves(self, job: Job) -> bool:
        """Whether this version of the script would have gone through the same set-up."""
        is_same_command = (job.arguments, job.preview) == (self.job.arguments, self.job.preview)
        return is_same_command and all(self._takes(*each) for each in job.files.items())

    def _takes(self, name: str, content: bytes | None) -> bool:
        if content is None or name not in self.called:  # a file that was not imported may have been read
            return False
        point = self.point if name == self.point.file else None
        return has_same_setup((self.job.root / name).read_bytes(), content, self.called[name], point)

    def folder_for(self, name: str) -> Path:
        """Scratch for a fork, with all that the set-up has written."""
        source, folder = self.run.folder, self.run.folder / "forks" / name
        layers = [part for layer in source.glob("layer*") for part in (layer / "upper", layer / "top")]
        for path in (source / "tmp", *layers, source / "stdout", source / "stderr"):
            copy = folder / path.relative_to(source)
            if path.is_dir():
                shutil.copytree(path, copy, symlinks=True, copy_function=_copy)
            else:
                shutil.copyfile(path, copy)
        return folder


def _copy(source: str, target: str) -> None:
    """An overlay marks a deleted file by a device, which can only be linked."""
    status = os.stat(source)
    is_copied = stat.S_ISREG(status.st_mode) and status.st_size <= LARGEST_COPY_BYTES
    (shutil.copy2 if is_copied else os.link)(source, target)
