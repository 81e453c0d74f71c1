"""What a torch.profiler trace shows. Times and counts are per step, and None means unknown.

Where a trace has no steps (`steps` is None), "per step" means the whole trace. Lists are sorted
by cost and capped, so totals stand beside them. Several ranks are described by one of them, `rank`.
"""

from typing import Literal

from .base import Site
from .record import Record

Precision = Literal["fp64", "fp32", "tf32", "half", "fp8_fp4", "int8", "unknown"]
"""`half` is fp16 or bf16. `unknown` is a kernel whose name gives no type."""

MathKind = Literal["matmul", "conv", "rnn", "attention"]
SyncKind = Literal["read", "upload", "explicit"]
"""`read`: a value comes to the host. `upload`: a blocking copy to the device. `explicit`: any other wait."""

SpanKind = Literal["loader", "operator", "optimizer", "kernel", "copy", "communication", "sync"]


class OperatorTime(Record):
    name: str
    calls: float
    host_self_ms: float
    """Without the operators that it calls."""
    device_ms: float | None
    """GPU work that it launched itself."""
    share: float
    """Of all operators' device time on a GPU, else of their host self time."""


class IdleTime(Record):
    """Why the GPU had nothing to do. The parts add up to `GpuProfile.idle_ms`."""

    loader_ms: float | None
    sync_ms: float
    """From a blocking call that drained the queue until the next GPU work."""
    communication_ms: float
    launch_ms: float
    """The host had not launched the next kernel yet."""
    other_ms: float
    """Work was queued but had not started, or the trace does not say."""


class BlockingCall(Record):
    """Waits for the GPU with the same line, operator and kind."""

    site: Site | None
    operator: str | None
    call: str
    """The runtime function in which most of the wait was spent, such as `cudaStreamSynchronize`."""
    kind: SyncKind
    in_optimizer: bool = False
    """Made inside `Optimizer.step`, so not by the line that called it."""
    calls: float
    blocked_ms: float
    idle_after_ms: float
    """GPU idle time that follows: the most that removing the wait could win back."""


class Copy(Record):
    """Copies between host and device with the same line, direction and kind of host memory."""

    site: Site | None
    direction: Literal["upload", "download"]
    memory: Literal["pageable", "pinned", "unknown"]
    calls: float
    device_ms: float
    bytes: int | None


class MathTime(Record):
    """Kernel time of one kind of arithmetic at one precision."""

    kind: MathKind
    precision: Precision
    device_ms: float
    share: float
    """Of `GpuProfile.kernel_ms`."""


class KernelTime(Record):
    name: str
    calls: float
    device_ms: float
    share: float


class ModuleKernels(Record):
    """Kernels launched by a module itself, forward and backward, without its children's."""

    name: str
    device_ms: float
    fp32_ms: float
    """The part in fp32 or TF32 matmul, convolution, RNN and attention kernels."""
    share: float


class Backends(Record):
    """Which implementation ran. `library` is cuDNN or MIOpen, `native` is torch's fallback."""

    conv: Literal["library", "native", "mixed"] | None = None
    rnn: Literal["library", "native", "mixed"] | None = None
    """None where no such operator was seen."""
    native_ms: float = 0
    """Kernel time of the fallbacks."""


class GpuProfile(Record):
    busy_ms: float
    """Kernels, copies and memsets on any stream. Collectives count, although they may only wait."""
    compute_ms: float
    """As `busy_ms`, with only the kernels that are no collectives."""
    idle_ms: float
    idle: IdleTime
    kernel_launches: float
    kernel_ms: float
    """The plain sum over kernels, collectives included."""
    median_kernel_us: float | None
    kernels: list[KernelTime] = []
    math: list[MathTime] = []
    modules: list[ModuleKernels] = []
    backends: Backends = Backends()
    compiled: bool = False
    """Whether code from `torch.compile` or a CUDA graph ran."""
    blocked_ms: float
    """Host time in blocking calls. It is time spent, not time that could be saved."""
    blocking_calls: list[BlockingCall] = []
    pageable_upload_ms: float | None
    pinned_upload_ms: float | None
    """Both are None where the trace's uploads do not name their kind of memory, as on ROCm."""
    copies: list[Copy] = []


class Communication(Record):
    calls: float
    ms: float
    """Time with a collective under way, waiting for other ranks included."""
    exposed_ms: float | None
    """The part with no computation beside it."""
    overlap_share: float | None


class RankProfile(Record):
    rank: int
    step_ms: float | None
    loader_wait_ms: float | None
    gpu_busy_share: float | None
    compute_ms: float | None
    communication_ms: float | None


class Straggler(Record):
    """The rank that spends least time in collectives, because the others wait there for it."""

    rank: int
    phase: Literal["loader", "compute", "host"]
    wait_ms: float
    """How much longer the median other rank spends in collectives."""
    share: float


class TraceMemory(Record):
    device: str
    """`host`, or the accelerator's name such as `cuda:0`. Host figures omit tensors older than the trace."""
    peak_allocated_bytes: int
    peak_reserved_bytes: int | None
    step_end_bytes: list[int] = []


class Device(Record):
    name: str | None
    platform: Literal["cuda", "rocm"]
    capability: tuple[int, int] | None
    memory_bytes: int | None


class Span(Record):
    name: str
    kind: SpanKind
    start_ms: float
    """From the start of the step."""
    ms: float
    count: int = 1
    """How many neighbouring events were merged into this span. It is named after the longest."""


class Timeline(Record):
    """The step of median length. Within a lane, spans are in order and do not overlap."""

    step_ms: float
    host: list[Span]
    device: list[Span] = []
    communication: list[Span] = []
    syncs: list[Span] = []


class TraceProfile(Record):
    steps: int | None = None
    step_ms: float | None = None
    gpu_busy_share: float | None = None
    step_source: Literal["ProfilerStep", "Optimizer.step"] | None = None
    step_samples_ms: list[float] = []
    window_ms: float | None = None
    """All the time that shares refer to: the profiler's steps, else the whole trace. Not per step."""
    loader_wait_share: float | None = None
    loader_wait_ms: float | None = None
    loader_site: Site | None = None
    loader_workers: bool | None = None
    """Whether batches came from worker processes."""
    optimizer: str | None = None
    optimizer_ms: float | None = None
    """Host time in `Optimizer.step`."""
    operator_calls: float | None = None
    """Calls of outermost operators."""
    operators: list[OperatorTime] = []
    device: Device | None = None
    gpu: GpuProfile | None = None
    """None for a trace without GPU events."""
    communication: Communication | None = None
    rank: int | None = None
    world_size: int | None = None
    ranks: list[RankProfile] = []
    """Empty for a single trace."""
    straggler: Straggler | None = None
    memory: list[TraceMemory] = []
    timeline: Timeline | None = None
    notes: list[str] = []
    """What the trace could not show, and how to record it."""
