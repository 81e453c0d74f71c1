"""What a gate run records. An `update` field counts the updates that the run had made by then."""

from typing import Literal, NamedTuple

from .record import Record
from .recording import Observed

Line = tuple[str, int]


class Sketch(NamedTuple):
    """A tensor's norm, None if it is not finite, and sums over its values."""

    norm: float | None
    sums: list[float]


class Parameter(Record):
    name: str
    size: int
    roundoff: float


class Moved(Record):
    """One parameter in one update. The update is made from the leader's gradient."""

    weights: Sketch
    gradient: Sketch
    update: Sketch | None = None


class Call(Record):
    model: str
    shapes: str
    training: bool
    inputs: list[Sketch]
    outputs: list[Sketch]


class GateUpdate(Record):
    """An update, with what was computed since the one before."""

    place: list[tuple[int, int | None]]
    """For each loop around it, outermost first: the iteration, from 1, and the loop's length."""
    time: float
    loss: float | None
    is_finite: bool
    calls: list[Call]
    parameters: dict[int, Moved]
    clipping: list[float]
    """The limit and the norm of each clipping of gradients."""
    drew: bool
    """With fixed draws: whether the step drew random numbers all the same."""
    changed_lines: list[Line]


class Printed(Record):
    stream: Literal["stdout", "stderr", "tracker"]
    text: str
    update: int
    has_begun: bool
    """Whether a model had been called."""
    changed_lines: list[Line]


class SavedTensor(Record):
    form: str
    sketch: Sketch


class SavedFile(Record):
    """As the job left it. Only a file that was not read has a size, and a digest if its format is unknown."""

    name: str
    time: float
    lines: list[str] = []
    tensors: dict[str, SavedTensor] = {}
    digest: str | None = None
    size: int | None = None


class Skip(Record):
    update: int
    kind: Literal["training", "evaluation"]
    loop: str
    steps: float
    rates: float
    """The sum of the learning rates that schedulers went through."""
    moved: list[str]
    """The names of what the skipped steps would have changed."""
    stores: int
    """How many caches and the like the skipped steps would have filled."""
    random_state: int
    is_cut: bool
    is_plain: bool
    """False where an iteration may build on the one before, as in generating text."""


class Unreached(Record):
    update: int
    kind: Literal["stop", "counter", "length", "loops", "evaluation", "early end"]
    reason: str


class FinishedLoop(Record):
    update: int
    kind: Literal["training", "evaluation"]
    holds_loops: bool
    steps: int
    ran: int


class Undecided(Record):
    """A comparison that always came out the same way."""

    file: str
    line: int
    code: str
    test: str
    bound: float | None
    varies: bool
    is_measured: bool
    """It compares a value such as a loss, and not a count."""
    guarded: list[int]
    """The lines of the branch that it decides on."""
    is_unexplored: bool


class LoaderPass(Record):
    update: int
    samples: int | None
    has_duplicates: bool
    in_order: bool
    repeats: list[str]
    """Digests of one batch, made several times."""


class GateRun(Observed):
    parameters: dict[int, Parameter]
    updates: list[GateUpdate]
    last_calls: list[Call]
    last_changed_lines: list[Line]
    batches: list[str]
    """Digests of the first that loaders gave. They repeat even where a GPU's kernels do not."""
    state: dict[str, list[Sketch]]
    """The tensors of all models after training, by layer type, name and shape."""
    printed: list[Printed]
    files: list[SavedFile]
    skips: list[Skip]
    unreached: list[Unreached]
    loops: list[FinishedLoop]
    undecided: list[Undecided]
    opened: list[str]
    """The project's files that it read."""
    passes: list[LoaderPass]
    leaves_autocast_on: bool
    outlasted: bool
    """Whether it came to an update after the leader's job had ended."""
