"""What the survey records of how samples are made, and of frozen models that run on them."""

from typing import Literal

from .base import Site
from .record import Record

CallKind = Literal["table", "file", "text", "arrays"]
"""A look-up in a pandas table, a file opened for reading, text made into tokens, a tensor from a list of arrays."""


class Table(Record):
    """A pandas `DataFrame`, or a `Series`, which has one column without a name."""

    is_series: bool
    columns: dict[str, str]
    """The type of each, by the `repr` of its name."""
    row_type: str
    """The type that pandas gives a whole row."""
    has_unique_index: bool


class Lookup(Record):
    table: Table
    keys: list[str]
    """The type of each part of the subscript, where any integer is an `int`."""
    gives: Literal["cell", "series", "frame"]
    dtype: str | None
    """Of a series."""


class SampleCall(Record):
    """The calls from one place in the user's code."""

    kind: CallKind
    stack: list[Site]
    name: str
    calls: int
    repeats: int
    """Calls with a file or a text that another sample or step had too. For text, also the same sample."""
    varies: bool
    """The same text gave other tokens, or the calls differed in their `lookup`."""
    lookup: Lookup | None = None
    file: str | None = None


class LineSeconds(Record):
    file: str
    line: int
    hits: int
    own_seconds: float
    seconds: float


class Replay(Record):
    """Some samples of a loader were fetched and collated again, in the script's own process."""

    loader: int
    samples: int
    seconds: float
    calls: list[SampleCall]
    lines: list[LineSeconds]


class SampleWork(Record):
    replays: list[Replay] = []
    in_steps: list[SampleCall] = []
    between_steps: list[SampleCall] = []
