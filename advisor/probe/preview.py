"""Runs a script that demands a GPU on the CPU, and notes what would have been on the device."""

from typing import Any

from .sites import Sites


class Preview:
    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.in_step = False
        """Set by the survey."""

    def result(self) -> dict[str, Any]:
        return {}
