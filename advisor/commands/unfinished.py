"""The stages of a check that has not finished, kept in its report's folder for `--resume`."""

import json
import os
import platform
import shutil
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from advisor.gather import environment
from advisor.gather.stages import Stages
from advisor.inputs.settings import CheckSettings
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.model.record import Record
from advisor.patching.undoing import digest_of
from advisor.store import folders
from advisor.store.folders import CHECK_FILE, HALF_WRITTEN, SEARCH_FILE
from advisor.trials.search.saving import SavedSearch

R = TypeVar("R", bound=Record)


class SavedCheck(Record):
    job: Job
    settings: CheckSettings
    machine: list[str]
    digests: dict[str, str | None]
    stages: Stages

    @property
    def changed_files(self) -> list[str]:
        return [file for file, digest in self.digests.items() if digest_of(self.job.root / file) != digest]


@dataclass
class Unfinished:
    """The report's folder is made when there is first something to keep."""

    job: Job
    settings: CheckSettings
    out: Path | None
    stages: Stages | None = None
    search: SavedSearch | None = None
    can_resume: bool = field(default=False, init=False)
    _digests: dict[str, str | None] = field(default_factory=dict, init=False)
    _made: list[Path] = field(default_factory=list, init=False)

    @classmethod
    def load(cls, given: Path | None) -> "Unfinished":
        folder = folders.locate(given) if given else folders.latest_unfinished()
        saved = _read(folder / folders.UNFINISHED / CHECK_FILE, SavedCheck)
        if not saved:
            raise AdvisorError(f"{folder} holds no check that can be resumed. `advisor check SCRIPT` begins one.")
        if changed := saved.changed_files:
            raise AdvisorError(
                f"{', '.join(changed)} changed since this check began, so what it measured no longer holds. "
                "Run `advisor check` again."
            )
        resumed = cls(saved.job, saved.settings, folder)
        if saved.machine == _machine():
            resumed.stages, resumed._digests, resumed.can_resume = saved.stages, saved.digests, True
            resumed.search = _read(resumed.place / SEARCH_FILE, SavedSearch)
        return resumed

    @property
    def folder(self) -> Path:
        if not (self.out and self.out.is_dir()):
            target = self.out or Path(folders.HOME)
            self._made = [path for path in (target, *target.parents) if not path.exists()]
            self.out, given = folders.create(self.out), self.out
            self._made[:0] = [] if given else [self.out]
        return self.out

    @property
    def place(self) -> Path:
        return self.folder / folders.UNFINISHED

    def save_stages(self, stages: Stages, trace_file: Path) -> None:
        if not self.can_resume:
            self.discard()  # what an earlier check left in this folder
        self._digests = {file: digest_of(self.job.root / file) for file in stages.files} | self._digests
        self.place.mkdir(exist_ok=True)
        if trace_file.exists():
            shutil.copyfile(trace_file, self.place / folders.TRACE_FILE)
        saved = SavedCheck(
            job=self.job, settings=self.settings, machine=_machine(), digests=self._digests, stages=stages
        )
        self._write(CHECK_FILE, saved)

    def save_search(self, search: SavedSearch) -> None:
        if self.can_resume:
            self._write(SEARCH_FILE, search)

    def discard(self) -> None:
        self.can_resume = False
        if self.out:
            shutil.rmtree(self.out / folders.UNFINISHED, ignore_errors=True)

    def leave_no_trace(self) -> None:
        self.discard()
        for folder in self._made:
            if not any(path.name != ".gitignore" for path in folder.iterdir()):
                shutil.rmtree(folder)

    def _write(self, name: str, record: Record) -> None:
        """A kill must not leave half a file, and no secret may reach the disk."""
        text = json.dumps(record.model_dump(mode="json"), ensure_ascii=False)
        if environment.holds_a_secret(text, self.job.command):
            self.discard()
            return
        (self.place / HALF_WRITTEN).write_text(text, encoding="utf-8")
        (self.place / HALF_WRITTEN).replace(self.place / name)
        self.can_resume = True


def _read(path: Path, kind: type[R]) -> R | None:
    try:
        return kind.model_validate(json.loads(path.read_bytes())) if path.is_file() else None
    except (OSError, ValueError) as error:
        raise AdvisorError(f"{path} is damaged, or from another release. Run `advisor check` again.") from error


def _machine() -> list[str]:
    """Times from one machine, or one release, say nothing about another."""
    described = environment.describe(None, "mirror")
    has_a_card = os.path.exists("/dev/nvidiactl")
    facts = [version("train-advisor"), version("torch"), platform.python_version(), described.cpu, described.cores]
    return [str(each) for each in (*facts, has_a_card)]
