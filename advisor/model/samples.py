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


class FrozenPart(Record):
    """A module that gave a sample the same output after some training, and in other company."""

    stack: list[Site]
    path: str
    """Its name within the model that was called. Empty for the whole model."""
    type: str
    seconds: float
    sample_bytes: int
    gives_tensor: bool
    in_eval_mode: bool
    has_random_layers: bool
    """Dropout or BatchNorm in train mode, which may have had no effect with this run's options."""
    needs_grad: bool


class FrozenCall(Record):
    """One call of a model, from outside any other."""

    stack: list[Site]
    parts: list[FrozenPart]
    is_direct: bool
    """False where the user's line calls a library's method, such as `encode_image`, which then calls the module."""
    loop: str | None
    in_step: bool
    batch_size: int
    loader: int | None
    """The loader whose batch was its only input."""
    pool: int | None
    """Without a loader: the length of the unchanging tensor that its input was cut from."""


class FrozenWork(Record):
    calls: list[FrozenCall] = []
    steady_loaders: list[int] = []
    """Those whose `collate_fn` made the same batch twice from the same samples."""
