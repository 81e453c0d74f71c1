"""What each kind of run is told to do. Loops are named by their keys."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple


@dataclass(frozen=True, kw_only=True)
class Orders:
    mode: ClassVar[str]
    """The module in `modes/` that carries them out."""
    traces_setup: ClassVar[bool] = False
    """Then every loop is marked, so that tracing can rest during the long ones."""
    lead_in: str | None = None
    """The script runs unobserved until it enters this loop."""

    @property
    def followed_loops(self) -> set[str] | None:
        """None for all of them."""
        return None


@dataclass(frozen=True, kw_only=True)
class BareOrders(Orders):
    mode = "bare"

    @property
    def followed_loops(self) -> set[str]:
        return set()


@dataclass(frozen=True, kw_only=True)
class ScoutOrders(Orders):
    mode = "scout"
    seconds: float
    uncut_loops: list[str] = field(default_factory=list)
    has_several_ranks: bool = False
    finds_ranks: bool = False
    """Whether to watch for children that train."""
    preloadable: list[str] = field(default_factory=list)
    frameworks: list[str] = field(default_factory=list)
    """Packages that may be preloaded too, unless the script sets their variables."""
    stops_at_first_work: bool = False


@dataclass(frozen=True, kw_only=True)
class StepOrders(Orders):
    """For a run through short epochs."""

    step: str
    limits: dict[str, int | None]
    """Iterations for each loop, or None to leave it uncut."""
    later_steps: int | None = None
    """The limit on steps from the second epoch on."""
    most_steps: int
    idle_steps: int
    library_event: str
    first_timed_step: int
    steps_to_time: int

    @property
    def followed_loops(self) -> set[str]:
        return set(self.limits)

    @property
    def timed_steps(self) -> range:
        return range(self.first_timed_step, self.first_timed_step + self.steps_to_time)


@dataclass(frozen=True, kw_only=True)
class SurveyOrders(StepOrders):
    mode = "survey"
    traces_setup = True
    carrying: list[str]
    """The loops whose variables are looked at for graphs."""
    compiles: bool
    cycle: int = 1
    if_crowded: dict[str, Any] = field(default_factory=dict)
    """Other values for these fields, for steps whose many torch calls make them slow to watch."""
    plug_ins: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The file and the class of each collector that a plug-in brings, by its name."""


@dataclass(frozen=True, kw_only=True)
class ProfileOrders(StepOrders):
    mode = "profile"
    cycle: int = 1


class LoopTiming(NamedTuple):
    """In iterations."""

    warm: int | None
    stride: int | None = None
    """Of one slice."""
    limit: int | None = None
    length: int | None = None


@dataclass(frozen=True, kw_only=True)
class ClockOrders(Orders):
    mode = "clock"
    unit: str
    """The loop whose iterations are timed."""
    loops: dict[str, LoopTiming]
    idle_steps: int = 0
    library_event: str = "update"
    open_ended: list[str] = field(default_factory=list)
    alternates: bool = False

    @property
    def followed_loops(self) -> set[str]:
        return set(self.loops)


@dataclass(frozen=True, kw_only=True)
class GateOrders(Orders):
    mode = "gate"
    role: Literal["leader", "patched", "control"]
    tape: str
    wishes: str
    is_followed_live: bool
    fixes_draws: bool
    makes_up_steps: bool
    has_exact_sums: bool = False
    jitter: float
    changed_lines: dict[str, list[int]]
    changed_files: list[str]
    uncut_loops: list[str]
    uncut_evaluation: bool
    seconds: float
    """For visiting every epoch."""
    every_step_seconds: float
    limit_seconds: float
    step: str | None
    carrying: list[str]


@dataclass(frozen=True, kw_only=True)
class WeighOrders(GateOrders):
    """It takes the way of a gate run that leads, and compares nothing."""

    mode = "weigh"
    follows_tensors: bool
    is_thorough: bool
    """Whether it seeks the largest batch, and gathers what the fixes for memory need to know."""
    working_seconds: float
    """After these, counted from the first work, it ends with its second update or any later one."""


class ForkPoint(NamedTuple):
    """A statement, named so that it is found again in a patched file."""

    file: str
    scope: str
    """The function that it is in, or nothing at the top level."""
    statement: str
    number: int
    """Among equal statements of that scope."""


@dataclass(frozen=True, kw_only=True)
class SnapshotOrders(Orders):
    mode = "snapshot"
    point: ForkPoint


_OF_STEPS = (SurveyOrders, ProfileOrders, ClockOrders, GateOrders, WeighOrders)
KINDS = {kind.mode: kind for kind in (BareOrders, ScoutOrders, SnapshotOrders, *_OF_STEPS)}


def to_json(orders: Orders) -> dict[str, Any]:
    return {"mode": orders.mode, **vars(orders)}


def from_json(fields: dict[str, Any]) -> Orders:
    if "loops" in fields:
        fields = fields | {"loops": {key: LoopTiming(*counts) for key, counts in fields["loops"].items()}}
    if "point" in fields:
        fields = fields | {"point": ForkPoint(*fields["point"])}
    return KINDS[fields["mode"]](**{name: value for name, value in fields.items() if name != "mode"})
