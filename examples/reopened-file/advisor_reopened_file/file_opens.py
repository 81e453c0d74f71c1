"""The collector. It runs in the script's process, so it imports only the standard library and the collector API."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from advisor.probe.collector import Collector, Site


@dataclass
class OpenedFile:
    name: str
    site: Site
    times: int = 0


class FileOpens(Collector[list[OpenedFile]]):
    name = "file-opens"

    def start(self) -> None:
        self.opened: dict[tuple[str, str, int], OpenedFile] = {}
        sys.addaudithook(lambda event, arguments: event == "open" and self.safely(self._note, *arguments))

    def _note(self, path: Any, mode: Any, flags: int) -> None:
        is_read = isinstance(path, str | os.PathLike) and not flags & (os.O_WRONLY | os.O_RDWR)
        if self.in_step and is_read and (stack := self.stack()):
            key = os.fspath(path), stack[0].file, stack[0].line
            self.opened.setdefault(key, OpenedFile(os.path.basename(path), stack[0])).times += 1

    def result(self) -> list[OpenedFile]:
        return list(self.opened.values())
