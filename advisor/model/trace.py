"""What a torch.profiler trace shows. Times are per step, and None means unknown."""

from advisor.model.base import Record


class TraceProfile(Record):
    steps: int | None = None
    step_ms: float | None = None
    gpu_busy_share: float | None = None
