"""Saves what is piped to the advisor as it arrives, so that every run can read it from the start."""

import contextlib
import os
import threading
from pathlib import Path

from advisor.probe.process.streams import COMPLETE, LARGEST_INPUT_BYTES

FIRST_BYTE_SECONDS = 0.1


class PipedInput:
    def __init__(self, descriptor: int, path: Path) -> None:
        self.path = path
        self._heard = threading.Event()
        path.touch()
        threading.Thread(target=self._save, args=(descriptor,), daemon=True).start()

    def has_begun(self) -> bool:
        self._heard.wait(FIRST_BYTE_SECONDS)
        return self.path.stat().st_size > 0

    def _save(self, descriptor: int) -> None:
        """It stops past the limit, which only matters to a script that reads that far: `yes` never ends."""
        with contextlib.suppress(OSError), self.path.open("wb") as file:
            while file.tell() <= LARGEST_INPUT_BYTES and (block := os.read(descriptor, 1 << 16)):
                file.write(block)
                file.flush()
                self._heard.set()
        self._heard.set()
        with contextlib.suppress(OSError):  # the check may be over, and its scratch gone
            Path(f"{self.path}{COMPLETE}").touch()
