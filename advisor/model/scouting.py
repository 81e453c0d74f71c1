"""What the first run saw of the script's loops, and the plan that later runs follow."""

from typing import Literal, NamedTuple

from .base import Site
from .record import Record
from .timeline import Timeline

LIBRARY_LOOP = "library"
"""The key of a loop in installed code, of which only the updates are seen."""

TRAINER_EVALUATIONS = ("trainer|validation", "trainer|interim", "trainer|evaluation")
TRAINER_LOOPS = ("trainer|epoch", "trainer|step", *TRAINER_EVALUATIONS)
"""The keys of the loops of Lightning and the Hugging Face Trainer. They have no site."""

Ending = Literal["completed", "stopped", "crashed"]

Role = Literal["outer", "epoch", "between", "step", "beside", "inner"]
"""The first four enclose each other. `beside` loops share an epoch with the steps, and `inner` ones run within one."""


class Outcome(Record):
    """How a run ended. `stopped` means that the probe had seen enough."""

    ended: Ending = "stopped"
    error: str | None = None
    seconds: float = 0
    our_place: str | None = None
    """The innermost line of the probe that the error passed through."""
    cut: list[str] = []
    """The loops that were ended early, in order."""
    rank: int = 0
    faults: list[str] = []
    """Errors in the probe itself, which leave the recording incomplete."""
    missed_gpu: bool = False
    """The script's code speaks of a GPU, and there is none. Only a scout that ended by itself says so."""


class WorkCount(NamedTuple):
    forwards: int
    backwards: int
    updates: int


class Iteration(Record):
    index: int
    start: float = 0
    """On the timeline."""
    seconds: float
    work: WorkCount
    phases: dict[str, float]
    faults: int
    """Like the next two, counted from the start of the process."""
    system_seconds: float
    cpu_seconds: float
    host_bytes: int
    worker_bytes: int
    device_bytes: int | None


class LoopPass(Record):
    done: int
    length: int | None
    told: int | None
    """The length that the iterable gave, which a `break` may fall short of."""
    was_cut: bool
    trained: bool


class Loop(Record):
    site: Site | None
    idle: int
    """Iterations before the first backward pass."""
    iterations: list[Iteration]
    passes: list[LoopPass]
    optimizers: int = 0
    """How many were made within it."""
    variables: list[str] = []


class WorkPath(Record):
    """The work done directly inside one nest of loops, outermost first."""

    loops: list[str]
    forward: int = 0
    backward: int = 0
    update: int = 0


class Stretch(Record):
    """A part of the set-up that was spent at one place."""

    stack: list[Site]
    """The user's lines, outermost first."""
    seconds: float
    can_fork: bool
    """Whether, at its end, CUDA had not started, and no loader or optimizer had been made."""


class Scouting(Outcome):
    loops: dict[str, Loop]
    paths: list[WorkPath]
    optimizers: int
    setup_seconds: float
    peak_bytes: int
    peak_device_bytes: int | None
    device_capacity_bytes: int | None
    compiles: bool = False
    workers: int
    """The most that any loader had."""
    changed_environment: bool
    """Whether the script sets variables before it imports torch."""
    packages: list[str]
    sources: list[str] = []
    downloads_read: list[str]
    first_work_time: float | None
    setup: list[Stretch] = []
    """In order, up to the first call of a model, backward pass or update. The last one is where that came."""
    timeline: Timeline | None = None


class Snapshot(Outcome):
    obstacle: str | None
    """Why the script cannot be forked at the end of its set-up."""
    called: dict[str, list[str]]
    """For each file that the set-up loaded, the functions that it called."""


class LoopPlan(Record):
    site: Site | None
    role: Role
    seconds: float
    """Of one steady iteration."""
    data_seconds: float
    length: int | None
    tells_length: bool
    may_cut: bool
    was_cut: bool


class Plan(Record):
    """The script's repeating structure. Loops are known by keys that a patch leaves unchanged."""

    kind: Literal["optimizer", "manual update", "inference"]
    step: str
    epoch: str | None
    regular_epochs: bool
    """Whether epochs repeat and have a known, fixed length, so that one can be timed."""
    cycle: int
    """Steps after which the pattern of forwards, backwards and updates repeats."""
    idle_steps: int
    slows_down: bool
    """Whether steps get slower as an epoch goes on."""
    loops: dict[str, LoopPlan]
    steady: list[Iteration]
    epoch_seconds: float | None
    job_steps: int | None
    """Over all seeds, folds and epochs."""
    runs: float | None = 1
    """How often the loop over epochs is gone through, as once for each seed."""
    lead_in: str | None = None
    """The step loop, where whole epochs pass before it is first entered, as while a replay buffer fills."""
    uncut_loops: list[str] = []
    """Loops that the script cannot do without any iteration of."""
    compiles: bool = False
    tunes_each_shape: bool = False
    """Whether a new shape, such as a shorter last batch, costs once: it is compiled, or a GPU picks kernels for it."""
    first_step_seconds: float = 0

    @property
    def step_seconds(self) -> float:
        return self.loops[self.step].seconds

    @property
    def steps_per_epoch(self) -> int | None:
        return self.loops[self.step].length if self.epoch else None

    @property
    def is_mostly_steps(self) -> bool:
        """Whether validation and the like are a small part of an epoch."""
        return (self.steps_per_epoch or 0) * self.step_seconds >= 0.8 * (self.epoch_seconds or 0)

    @property
    def epochs(self) -> int | None:
        """Of one run."""
        return self.loops[self.epoch].length if self.epoch else None

    @property
    def job_epochs(self) -> int | None:
        """Over all seeds and folds."""
        return round(self.epochs * self.runs) if self.epochs and self.runs else None


class Timing(Outcome):
    slices: list[float]
    """Seconds, weighted up to the full length of loops that were cut."""
    units: int
    open_ended_iterations: int
    """Of loops whose length depends on what is computed, such as an episode's."""
    ready_seconds: float
    peak_bytes: int
    peak_device_bytes: int | None
