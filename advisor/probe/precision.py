"""Finds the modules that cannot take low precision."""

from typing import Any

from .facts import Facts
from .work import Work


class PrecisionProbe:
    def __init__(self, facts: Facts, work: Work) -> None:
        self.facts, self.work = facts, work

    def result(self) -> dict[str, Any]:
        return {}
