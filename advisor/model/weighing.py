"""What a weighing records: a run through the whole job, in a few steps, that follows every tensor."""

from typing import Literal

from .base import Site
from .memory import MemoryUse, Moment
from .record import Record
from .recording import Binding
from .scouting import Outcome


class Load(Record):
    """What one pass or one stretch of evaluation took, for its input."""

    moment: Moment
    shape: list[int]
    are_tokens: bool
    tensor_bytes: int


class Block(Record):
    """A module of a model, in the training call that kept the most for the backward pass."""

    model: int
    """An index into `Weighing.models`."""
    path: str
    """Within the model, as `named_modules` gives it."""
    type: str
    file: str | None
    """Where its class is, if that is the user's."""
    kept_bytes: int = 0
    output_bytes: int = 0
    is_sequential: bool = False
    has_buffers: bool = False
    works_in_place: bool = False


class WeighedModel(Record):
    type: str
    names: list[Binding]
    can_checkpoint_itself: bool
    """It has Hugging Face's switch for that."""


class WeighedCall(Record):
    """The largest call of a module from one place in the user's code."""

    site: Site
    type: str
    shapes: list[list[int] | None]
    """Of its positional arguments. None for one that is no tensor."""
    output_shape: list[int] | None
    """None unless it returns one tensor."""
    tuple_rows: int | None = None
    """Where it returns a plain tuple of tensors, the length that they share."""
    working_bytes: int
    builds_a_graph: bool
    """Whether any call from here did."""
    rows_are_independent: bool | None = None
    """Whether a few rows by themselves gave the result that they have in the whole."""


class Ignoring(Record):
    """A mean that leaves out some labels."""

    value: int
    labels: str | None
    """An expression with the same labels, in the function that starts the backward pass."""


class WeighedLoss(Record):
    """A backward pass of a training step."""

    site: Site
    forward_stacks: list[list[Site]]
    variables: dict[str, int]
    """The rows of each tensor that its function has a name for. `batch["x"]` stands for an item of a mapping."""
    means: list[str]
    """The variables that hold a single number which is made of means over the batch."""
    sums: list[str] = []
    """Those that hold a number which is made of sums over the batch."""
    ratios: list[str] = []
    """Those that hold such a sum, divided by something that has no gradient."""
    rows: int
    is_a_sum: bool = False
    is_made_of_ratios: bool = False
    is_a_mean: bool
    """Whether it is made of means over the batch, by sums and constant factors alone."""
    ignoring: Ignoring | None
    uses_batch_statistics: bool
    draws: bool


class Weighing(Outcome):
    device: str
    """The one that the job computes on."""
    peak_bytes: int
    capacity_bytes: int | None
    """The card's, or what `ulimit -v` leaves."""
    uses: list[MemoryUse] = []
    loads: list[Load] = []
    models: list[WeighedModel] = []
    blocks: list[Block] = []
    calls: list[WeighedCall] = []
    losses: list[WeighedLoss] = []
    batches: Literal["alike", "largest run", "vary"] = "alike"
    """`vary`: they differ in size, and not all could be looked at."""
    batch_sizes: tuple[int, int] | None = None
    """The script's own and this run's, where the run was shrunk."""

    @property
    def use(self) -> MemoryUse | None:
        return next((each for each in self.uses if each.device == self.device), None)
