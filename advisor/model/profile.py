"""Where the original script spends time and memory. Times are per step, and None means unknown."""

from .ledger import Ledger
from .memory import MemoryUse
from .record import Record
from .trace import TraceProfile


class Phases(Record):
    """One step as the host saw it. The parts add up to the step."""

    data_ms: float
    forward_ms: float
    backward_ms: float
    optimizer_ms: float
    other_ms: float


class LineTime(Record):
    file: str
    line: int
    cell: int | None = None
    code: str
    hits: float
    ms: float
    """Time on this line, with library calls and without the user's own functions, and `backward_ms`."""
    share: float
    backward_ms: float | None = None
    """The part of the backward pass that differentiates what this line computed."""


class CalledModule(Record):
    name: str
    type: str
    parameters: int
    input_shape: list[int] | None
    output_shape: list[int] | None
    calls: float
    method: str | None = None
    """For a model that is not called itself: the method that calls its modules."""


class ModuleTime(CalledModule):
    forward_ms: float
    """With the module's children, as is `backward_ms`."""
    backward_ms: float | None = None


class MatrixRate(Record):
    """How fast the device multiplied large square matrices."""

    precision: str
    flops_per_second: float
    threads: int | None = None
    """None on a GPU."""


class Products(MatrixRate):
    """A step's matrix products, convolutions, attention and recurrent layers in one precision."""

    flops: float


class Arithmetic(Record):
    """How far the step is from what the device can do."""

    products: list[Products] = []
    threads: int | None = None
    """The script's. None on a GPU."""
    least_ms: float | None = None
    """What the products would take at those rates."""
    share: float | None = None
    """`least_ms` over the step's time."""
    is_bound: bool = False
    """One thread was faster than all of the script's, so the rates may be too low and the two figures too high."""
    not_measured: str | None = None
    """Why there are no figures."""


class ModelSummary(Record):
    name: str
    type: str
    parameters: int
    trainable_parameters: int
    size_bytes: int
    device: str
    dtype: str


class MemoryTrend(Record):
    device: str
    """`host`, or the accelerator's name such as `cuda:0`."""
    samples: list[tuple[int, int]]
    """Step and bytes in use."""
    peak_bytes: int
    capacity_bytes: int | None
    growth_bytes_per_step: float | None
    """0 where memory levels off, None where too few steps were seen."""
    steps_until_full: int | None
    """Counted from the last sample."""


class Profile(Record):
    ledger: Ledger | None = None
    """Of the whole job."""
    phases: Phases | None = None
    lines: list[LineTime] = []
    modules: list[ModuleTime] = []
    arithmetic: Arithmetic | None = None
    models: list[ModelSummary] = []
    memory: list[MemoryTrend] = []
    memory_use: list[MemoryUse] = []
    """Who holds the peak, on the device that computes and then on the others."""
    trace: TraceProfile | None = None
    """Operators, and on a GPU kernels, copies and syncs. Its times are the profiled steps', which are slower."""


class ModelProfile(Record):
    """A model on one example input. Memory is that of its tensors: weights, inputs and what a step adds."""

    step_ms: float
    """The median, without the profiler."""
    step_samples_ms: list[float]
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int | None
    """On the fullest GPU. None if the model uses none."""
    parameters: int
    modules: list[ModuleTime]
    trace: TraceProfile
