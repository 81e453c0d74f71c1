"""When the scout did what. Times are in seconds from the script's start, by the GPU's clock where it lags behind."""

from typing import Literal, NamedTuple

from .base import Site
from .record import Record

Chore = Literal["evaluation", "saving", "periodic"]
"""Work that interrupts training now and then. `periodic` is any other kind, such as drawing a plot."""


class Round(NamedTuple):
    """One iteration of a loop."""

    start: float
    end: float
    data_seconds: float
    forward_seconds: float


class Span(Record):
    """One pass of a loop that holds work, or one run of a chore. Spans nest, and their times tell how."""

    key: str
    kind: Literal["loop", "probe"] | Chore
    """`probe` is time that the script would not have spent."""
    start: float
    end: float
    forward_seconds: float = 0
    trained: bool = False
    rounds: list[Round] = []
    length: int | None = None
    was_cut: bool = False
    """For a chore: it was stopped before its end."""
    has_failed: bool = False
    """For a chore: an error stopped it."""
    is_running: bool = False
    """The scout ended within it."""
    was_forced: bool = False
    """The chore ran before it was due."""
    is_optional: bool = False
    """The loop has a `break`, or the save depends on a comparison. The job may do less than is counted."""
    site: Site | None = None


class Period(Record):
    """The schedule of a chore: a trainer's setting, or a test such as `step % every == remainder`."""

    key: str
    kind: Chore
    """A guess, which counts only if the chore never ran."""
    loop: str
    site: Site | None = None
    every: int = 1
    remainder: int = 0
    unchecked: int = 0
    """Iterations before the counter was first tested."""
    first: int = 0
    """Its value then."""
    slope: float = 1
    """What an iteration adds to the counter."""
    restarts: bool = False
    """Whether the counter begins again with each pass."""
    passed_over: int = 0
    """Times that it was due and another condition kept it from running, such as `step > 0`."""
    times_in_pass: int | None = None
    """Given by a trainer, in place of the counter."""


class Sample(NamedTuple):
    time: float
    seconds: float
    stack: int
    """An index into `Timeline.stacks`."""
    phase: str


class Timeline(Record):
    first_work: float
    end: float
    spans: list[Span]
    periods: list[Period]
    samples: list[Sample]
    """From the first work on. `Scouting.setup` covers the time before."""
    stacks: list[list[tuple[str, int]]]
    """The user's files and lines, outermost first."""
    was_preloaded: bool
    """Whether torch had been imported before the script began."""
