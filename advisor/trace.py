"""A report for traces that torch.profiler has already written."""

from collections.abc import Sequence
from pathlib import Path

from advisor.model.report import Report


def run_trace(paths: Sequence[Path], out: Path | None) -> tuple[Report, Path]:
    raise NotImplementedError
