"""Where the whole job's time goes, projected from a short run."""

from typing import Literal

from .record import Record

Part = Literal["setup", "steps", "data", "evaluation", "saving", "periodic", "between", "other training", "after"]

Bound = Literal["at least", "at most", "either way"]
"""`either way`: some of the figure is too low and some may be too high, so it is neither estimate nor bound."""


class LedgerLine(Record):
    file: str
    line: int
    cell: int | None = None
    code: str = ""
    seconds: float | None
    """With library calls, and without the user's own functions. None for a line that was not reached."""


class LedgerRow(Record):
    part: Part
    seconds: float | None
    """None if it was not measured."""
    bound: Bound | None = None
    times: int | None = None
    """How often it happens, where that is known."""
    lines: list[LedgerLine] = []
    """The dearest first."""


class Ledger(Record):
    scope: Literal["job", "epoch", "step"]
    """What the rows cover. Where the job's length is unknown, it is one epoch or one step."""
    rows: list[LedgerRow]
    """Set-up and what follows training happen once, whatever the scope."""
    seconds: float
    """The sum of the rows. Unless the scope is the job, it leaves out those that happen once."""
    bound: Bound | None = None
    steps: int
    step_seconds: float
    """As everywhere in the report."""
    chore_seconds_per_step: float = 0
    """The part of that which is evaluation, saving or other periodic work, and is counted in those rows."""
    skipped_seconds_per_step: float = 0
    """What a step takes beyond that, because a loop within it was shortened."""

    def seconds_of(self, *parts: Part) -> float:
        return sum(row.seconds or 0 for row in self.rows if row.part in parts)
