"""What the recorded positions cost."""

from advisor.engine import Evidence
from advisor_rules.sequences._positions import Padded, Positions

FEWEST_SPARE_COLUMNS = 0.25
SMALLEST_SHARE = 0.1


def model_share(evidence: Evidence) -> float:
    return min(1.0, evidence.phase_share("forward") + evidence.phase_share("backward"))


def spare_columns(padded: Padded) -> float:
    return 1 - sum(padded.longest) / sum(padded.widths)


def wasteful_inputs(evidence: Evidence) -> list[Padded]:
    """A run of one value counts as padding only if a mask says so, or if no gradient reaches it."""
    inputs: list[Padded] = evidence.collected(Positions.name).inputs
    return [
        each
        for each in inputs
        if each.stack
        and (each.is_named_a_mask or each.reaches_loss is False)
        and spare_columns(each) >= FEWEST_SPARE_COLUMNS
        and model_share(evidence) * each.work_share * spare_columns(each) >= SMALLEST_SHARE
    ]
