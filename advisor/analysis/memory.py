"""What a job that is over its memory limit needs, for the rules that make it fit."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from advisor.model.memory import Moment, Peak
from advisor.model.report import Cost
from advisor.model.weighing import Weighing

TRAINING: tuple[Moment, ...] = ("forward", "backward")
OUTSIDE_TRAINING: tuple[Moment, ...] = ("evaluation", "between steps")
NOTABLE_SHARE = 0.1
SMALLEST_SHARE_OF_LIMIT = 0.002


@dataclass(frozen=True)
class Relief:
    """What a fix is expected to do to memory and time. It only orders the trials, which measure both."""

    moments: Collection[Moment] = ()
    share: float = 0
    """Of the activations and temporaries at those moments."""
    data_bytes: int = 0
    slows: float = 0
    """As a share of the job's time."""


@dataclass(frozen=True)
class Overweight:
    weighing: Weighing
    limit_bytes: int
    scale: float = 1
    """The script's batch size over the weighing's."""
    evaluation_scale: float = 1
    """In how many parts the weighing ran each model call of an evaluation."""

    @property
    def peaks(self) -> list[Peak]:
        return self.weighing.use.peaks if self.weighing.use else []

    def expected_bytes(self, reliefs: Collection[Relief] = (), moments: Collection[Moment] | None = None) -> float:
        """The peak at the full size."""
        needs, scales = [0.0], dict.fromkeys(TRAINING, self.scale) | {"evaluation": self.evaluation_scale}
        for peak in (each for each in self.peaks if moments is None or each.moment in moments):
            working = peak.working_bytes * scales.get(peak.moment, 1)
            for relief in reliefs:
                working *= 1 - relief.share * (peak.moment in relief.moments)
            beside = peak.total_bytes - peak.working_bytes
            if peak.moment != "set-up":  # a later moment's process may still be as large as an earlier one made it
                beside = min(beside, peak.tensor_bytes - peak.working_bytes + self._beside_tensors)
            needs.append(beside + working - sum(relief.data_bytes for relief in reliefs))
        return max(needs)

    @property
    def _beside_tensors(self) -> int:
        highest = max(self.peaks, key=lambda peak: peak.tensor_bytes)
        return max(0, highest.total_bytes - highest.tensor_bytes)

    def working_bytes(self, moments: Collection[Moment]) -> int:
        """As it was weighed."""
        return max((peak.working_bytes for peak in self.peaks if peak.moment in moments), default=0)

    def is_notable(self, weighed_bytes: float) -> bool:
        """Whether that much of a training step is worth a finding. A graph that outlives steps is none of theirs."""
        left_over = sum(peak.kinds.get("activations", 0) for peak in self.peaks if peak.moment == "update")
        is_of_a_step = left_over < (1 - NOTABLE_SHARE) * self.working_bytes(TRAINING)
        return is_of_a_step and weighed_bytes * self.scale > SMALLEST_SHARE_OF_LIMIT * self.limit_bytes

    def is_tight(self, moments: Collection[Moment]) -> bool:
        return self.expected_bytes(moments=moments) > (1 - NOTABLE_SHARE) * self.limit_bytes

    def cost(self, weighed_bytes: float) -> Cost:
        return Cost(bytes=round(weighed_bytes * self.scale))


def part_sizes(rows: int) -> Iterator[int]:
    """Ever smaller, and each makes at least two parts."""
    while rows > 1:
        rows = 1 << ((rows + 1) // 2).bit_length() - 1
        yield rows


def in_words(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
