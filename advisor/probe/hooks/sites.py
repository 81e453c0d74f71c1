"""Tells the user's code from installed code, and says where in it we are."""

import functools
import glob
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ...model.base import Site
from ..faults import PROBE_FOLDER
from ..isolation.tiers import real_path
from ..spec import Spec

_NOT_THE_USERS = (os.path.dirname(PROBE_FOLDER) + os.sep, os.path.realpath(sysconfig.get_path("stdlib")) + os.sep)


class Sites:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.files: dict[str, str | None] = {}
        self.replaced: FrameType | None = None
        """In a late fork: the frame that was stopped, whose rest runs in another."""
        self.outdated: set[int] = set()
        """The ids of code whose line numbers are those of the file before it was patched."""

    def sources(self) -> list[str]:
        return sorted({file for file in self.files.values() if file and file.endswith((".py", ".ipynb"))})

    def user_file(self, filename: str) -> str | None:
        """The file's name relative to the project's root, or None if it is not the user's."""
        try:
            return self.files[filename]
        except KeyError:
            self.files[filename] = None  # the look-up itself may open files
            self.files[filename] = self._classify(filename)
            return self.files[filename]

    def _classify(self, filename: str) -> str | None:
        if filename.startswith(("<", *_NOT_THE_USERS)) or not os.path.isfile(filename):
            return None
        path = real_path(self.spec, filename)
        installed = {"site-packages", "dist-packages"} & {*path.split(os.sep), *filename.split(os.sep)}
        if installed or path.startswith((*_NOT_THE_USERS, os.path.dirname(self.spec.folder) + os.sep)):
            return None
        if _is_in_a_record(filename):
            return None
        return os.path.relpath(path, self.spec.root).replace(os.sep, "/")

    def frames(self) -> Iterator[FrameType]:
        """The user's frames, innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if self.user_file(frame.f_code.co_filename) and frame is not self.replaced:
                yield frame
            frame = frame.f_back

    def of(self, frame: FrameType) -> Site:
        file = self.user_file(frame.f_code.co_filename) or ""
        return Site(file=file, line=frame.f_lineno, call_end=_end_of(frame.f_code, frame.f_lasti))

    def stack(self) -> list[Site]:
        return [self.of(frame) for frame in self.frames()]

    def called_by_user(self) -> bool:
        """Whether the nearest caller outside the probe is the user's code."""
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(PROBE_FOLDER):
            frame = frame.f_back
        return bool(self.user_file(frame.f_code.co_filename))


def _is_in_a_record(filename: str) -> bool:
    """`pip install --target` installs into a folder of any name."""
    path = os.path.abspath(filename)
    folders = (os.path.abspath(entry) for entry in sys.path)
    return any(path in _recorded_files(folder) for folder in folders if path.startswith(folder + os.sep))


@functools.cache
def _recorded_files(folder: str) -> set[str]:
    files: set[str] = set()
    for record in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")):
        with open(record, encoding="utf-8", errors="replace") as rows:
            files |= {os.path.normpath(os.path.join(folder, row.partition(",")[0])) for row in rows}
    return files


def identity(stack: list[Site]) -> tuple[Any, ...]:
    return tuple((site.file, site.line, site.call_end) for site in stack)


def _end_of(code: CodeType, offset: int) -> tuple[int, int] | None:
    return _cached_end(code, code.co_filename, offset)  # code objects of different files can be equal


@functools.cache
def _cached_end(code: CodeType, filename: str, offset: int) -> tuple[int, int] | None:
    _, line, _, column = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    return None if line is None or column is None else (line, column)
