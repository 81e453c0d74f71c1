"""Who holds a job's memory, and whether the job can be made to fit. These are parts of `report.json`."""

from typing import Literal

from .base import Site
from .record import Record

Moment = Literal["set-up", "forward", "backward", "update", "evaluation", "between steps"]
Kind = Literal["weights", "gradients", "optimizer", "activations", "temporaries", "data"]
HOST = "host"


class Holder(Record):
    """Tensors of one kind and shape that one line made."""

    kind: Kind
    bytes: int
    """Of all of them."""
    count: int
    shape: list[int]
    dtype: str
    site: Site | None = None
    name: str | None = None
    """Of a weight, or of the variable that holds what the set-up made."""


class Peak(Record):
    """The most that tensors held on one device, in one part of the job."""

    moment: Moment
    kinds: dict[Kind, int]
    holders: list[Holder]
    """The largest."""
    total_bytes: int
    """With all that is no tensor: on the host the whole process with its workers, and on a card the context."""

    @property
    def tensor_bytes(self) -> int:
        return sum(self.kinds.values())

    @property
    def working_bytes(self) -> int:
        """What grows with the batch."""
        return self.kinds.get("activations", 0) + self.kinds.get("temporaries", 0)


class MemoryUse(Record):
    device: str
    """`host`, or a card such as `cuda:0`."""
    peaks: list[Peak]
    """One for each moment that was seen, the highest first."""
    step: list[tuple[Moment, int]] = []
    """The bytes in tensors over the fullest step, at equal intervals."""
    reached_end: bool = False
    """Whether the run went to the end of the script. If not, a later part may need more."""


class Forecast(Record):
    """What a job needs that did not run at its full size, predicted from smaller batches."""

    needed_bytes: int
    batch_size: int
    measured_at: list[int]
    """The batch sizes that were run."""
    fitting_batch_size: int | None = None
    """The largest that is predicted to fit."""


class Fit(Record):
    """How the job stands to a limit on its memory."""

    device: str
    limit_bytes: int
    is_given: bool
    """By `--memory`. Otherwise it is what the machine has, and the script ran out of it."""
    outcome: Literal["fitted already", "fits with the patch", "does not fit"]
    before_bytes: int | None
    """None where the original died. `forecast` may then have a figure."""
    after_bytes: int | None = None
    """With the recommended patch. Where nothing fits, the least that any set of fixes was seen to need."""
    nearest: list[str] = []
    """Where nothing fits, the rules of that set."""
    died_of: str | None = None
    forecast: Forecast | None = None
    compared_at_batch_size: int | None = None
    """Where the original cannot run at full size: the size at which both versions were compared and timed."""
    compared_in_evaluation_parts: int | None = None
    """Where the original cannot evaluate at full size: in how many parts both versions ran each model call there."""
    gaps: list[str] = []
    """What the run under the limit did not cover."""
