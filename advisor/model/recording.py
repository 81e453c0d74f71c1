"""What the survey records, and a gate run in part. A `stack` lists the user's frames, innermost first."""

from itertools import pairwise
from typing import Any, Literal

from .base import Site
from .device import LowPrecision, Preview
from .profile import CalledModule, MatrixRate
from .record import Record
from .samples import FrozenWork, SampleWork
from .scouting import Outcome
from .tape import Tape

GeneratorKind = Literal["python", "numpy", "numpy-legacy", "torch"]


class Stage(Record):
    """One transform of a dataset's pipeline, per sample."""

    name: str
    seconds: float
    deterministic: bool
    in_place: bool
    bytes: int | None = None


class Fetch(Record):
    """What fetching one sample takes."""

    length: int
    seconds: float
    cpu_seconds: float
    deterministic: bool
    changes: list[str]
    """Parts of the dataset that fetching changed."""
    stages: list[Stage]
    collate_seconds: float | None = None
    bytes: int | None = None
    layout: Literal["tensor", "list", "dict"] | None = None
    """How a batch holds its tensors, if it holds nothing else."""

    def batch_seconds(self, size: int | None) -> float:
        return (self.seconds + (self.collate_seconds or 0)) * (size or 1)


class Dataset(Record):
    """Parts are named by the expression that reaches them, such as `.transform.rng`, or `:name` for a global."""

    generators: dict[str, GeneratorKind]
    handles: list[str]
    on_device: bool
    held: list[str]
    types: list[str]
    picklable: bool
    changed_between_passes: list[str] = []
    changed_within_pass: list[str] = []
    fetch: Fetch | None = None


class Supply(Record):
    """How an object got its arguments: from the call at its `stack`, or through something that the call set going."""

    kind: Literal["call", "hydra", "command", "file", "library"] = "call"
    key: str = ""
    """The node of Hydra's configuration, what each flag starts with, or the file."""


class Built(Record):
    stack: list[Site]
    supply: Supply = Supply()
    by_trainer: bool = False
    """Made by the Hugging Face Trainer. `stack` and `supply` are then those of its `TrainingArguments`."""


class Framework(Built):
    """A `Trainer`, `TrainingArguments`, `Accelerator` or `Fabric` that ran the model."""

    name: Literal["lightning", "transformers", "accelerate", "fabric"]
    mixed: bool
    """Whether its precision is anything but plain fp32."""
    clips: bool = False
    given: dict[str, bool | int | str | None] = {}


class HydraLayer(Record):
    """One config of a composition, such as `data/small`, and the node that it was merged into."""

    name: str
    package: str


class Loader(Built):
    type: str
    dataset_type: str
    built: int
    batches: int
    workers: int
    persistent: bool
    pin_memory: bool
    prefetch_factor: int | None
    batch_size: int | None
    default_collate: bool
    has_worker_init: bool
    is_stream: bool
    in_step: bool = False
    passes: int = 0
    loop: str | None = None
    fetched_at: Site | None = None
    start_seconds: float | None = None
    batch_bytes: int | None = None
    dataset: Dataset | None = None


class Optimizer(Built):
    type: str
    accepts: list[str]
    steps: int
    state_loaded: bool = False
    fused: bool | None = None
    foreach: bool | None = None
    device: str | None = None
    tensors: int = 0
    dense_floats: bool = False
    contiguous: bool = True


class Binding(Record):
    """The expression that names a model in one frame, at the moment of its first call."""

    site: Site
    name: str
    scope: Literal["local", "global"]


class Model(Record):
    """A module with parameters that was called from outside any other module."""

    type: str
    names: list[Binding]
    """Innermost frame first."""
    parameters: int
    trainable_parameters: int
    size_bytes: int
    device: str
    dtype: str
    layers: list[str]
    channels_last: bool
    highest_rank: int
    compiled: bool
    autocast: str | None = None
    input_shapes: list[list[int]] = []
    optimized: list[str]
    unoptimized: list[str]
    """Parameters that got gradients and belong to no optimizer."""
    keys: list[str]
    ddp: dict[str, bool | None] | None

    @property
    def name(self) -> str:
        return self.names[-1].name if self.names else self.type.rpartition(".")[2]


class Option(Record):
    """An argparse option."""

    name: str
    flags: list[str]
    site: Site
    given: str | None = None


class Gpu(Record):
    name: str
    capability: tuple[int, int]
    bytes: int


class Settings(Record):
    """torch's switches at the first backward pass, or the first forward pass in inference."""

    torch: str
    threads: int
    anomaly: bool
    cudnn_enabled: bool
    cudnn_benchmark: bool
    deterministic: bool
    tf32: bool
    launch_blocking: bool
    validates_distributions: bool
    start_method: str
    cpu_bf16: bool
    gpu_available: bool
    gpu: Gpu | None
    """The GPU in use."""
    rocm: bool
    world_size: int
    backend: str | None


class Forward(Record):
    """The calls of one model from one place."""

    stack: list[Site]
    model: int
    calls: int
    in_step: bool
    training: bool
    graphs: int
    """Calls that were seen to build a graph. Of these, `used` were reached by a backward pass."""
    used: int
    applied: int = 0
    """Used calls whose gradients an optimizer applied. For `discarded` they were zeroed first."""
    discarded: int = 0
    input_needs_grad: bool = False
    weights_need_grad: bool = True
    saved_bytes: int = 0


class Backward(Record):
    stack: list[Site]
    calls: int
    retain_graph: bool
    create_graph: bool
    nodes: list[int]
    shares_graph: bool = False
    """Whether it goes through nodes that an earlier backward pass of the same step could reach."""


class Variable(Record):
    """A value that holds a graph from one step, or one iteration of a loop such as validation, into the next."""

    loop: Site
    name: str
    form: str
    """Such as `tensor`, `tuple of tensor`, `list of tuple of tensor` or `other`."""
    nodes: list[int]
    """The size of its graph, iteration by iteration."""
    saved_bytes: int
    backpropagated: bool = False
    carried_into: list[Site] = []
    """The stack of the backward pass that goes through it into a step that was already differentiated."""

    @property
    def grows(self) -> bool:
        """Its graph grew twice running."""
        rises = [later > earlier for earlier, later in pairwise(self.nodes)]
        return any(all(rises[start : start + 2]) for start in range(len(rises) - 1))


class TensorInfo(Record):
    shape: list[int]
    dtype: str
    device: str
    requires_grad: bool


class Operation(Record):
    """A torch call or operator written in the user's code. Tensors and numbers are those of its first call."""

    site: Site
    name: str
    calls: int
    calls_in_steps: int
    inputs: list[TensorInfo]
    output: TensorInfo | None
    numbers: list[float]
    causal_mask: bool | None = None
    """For `masked_fill` and `where`: whether every mask was true exactly above the diagonal."""


class TimedLine(Record):
    """Totals over the timed steps. `seconds` includes the user's functions that the line calls."""

    file: str
    line: int
    hits: int
    own_seconds: float
    seconds: float
    own_by_phase: dict[str, float] = {}
    by_phase: dict[str, float] = {}
    """The parts of those two in `data`, `forward`, `backward` and `update`."""


class Observed(Outcome):
    """What both kinds of run record, so that a fix can check that it took effect."""

    steps: int
    settings: Settings | None = None
    loaders: list[Loader] = []
    optimizers: list[Optimizer] = []
    models: list[Model] = []
    options: list[Option] = []
    configs: list[str] = []
    sources: list[str] = []
    checkpoints: list[list[str]] = []
    forwards: list[Forward] = []
    backwards: list[Backward] = []
    variables: list[Variable] = []
    executed: dict[str, list[int]] = {}
    frameworks: list[Framework] = []
    hydra: list[HydraLayer] = []
    failed_collectors: dict[str, str] = {}
    """For each field whose collector raised an error, that error. The field may be empty or incomplete."""


class AutogradGraphs(Record):
    forwards: list[Forward]
    backwards: list[Backward]
    variables: list[Variable]


class LinesRun(Record):
    executed: dict[str, list[int]]
    lines: list[TimedLine]
    lines_between_steps: list[TimedLine]


class Survey(Observed):
    entry: str
    """The file that runs as `__main__`."""
    setup_seconds: float
    preview: Preview | None
    low_precision: LowPrecision = LowPrecision()
    timed_steps: int
    own_profiler_steps: int
    lines: list[TimedLine] = []
    lines_between_steps: list[TimedLine] = []
    """Validation, saving and logging, slowed by the survey's own hooks."""
    batch_lines: list[Site] = []
    operations: list[Operation] = []
    """From the steps that were not timed, and from between steps."""
    samples: SampleWork = SampleWork()
    tape: Tape = Tape()
    frozen: FrozenWork = FrozenWork()
    from_plug_ins: dict[str, Any] = {}
    """The record of each plug-in's collector, as JSON. Rules get it typed, from `Evidence.collected`."""


class Spent(Record):
    """In one profiled step."""

    host_ms: float = 0
    device_ms: float = 0


class Count(Record):
    """Floating-point operations in one step, by the keys of `Profiling.rates`."""

    flops: dict[str, float] = {}
    on_gpu: bool = False
    """If so, what the host computed is left out."""
    doubt: str | None = None
    """Why it cannot be relied on."""


class Breakdown(Record):
    """What the marks in a profile run's trace show. Modules are without their children, and "" stands for the rest."""

    forward: dict[str, Spent] = {}
    backward: dict[str, Spent] = {}
    backward_by_line: dict[str, Spent] = {}
    """By the `file:line` whose work is differentiated."""
    count: Count = Count()


IN_CUDNN = " in cuDNN"
"""After the name of a type. cuDNN has a switch of its own for TF32."""


class Profiling(Outcome):
    modules: list[CalledModule] = []
    rates: dict[str, MatrixRate] = {}
    """By the profiler's name for a number type."""
    threads: int | None = None
    """None on a GPU."""
    no_rates: str | None = None
    """Why none were measured."""
    breakdown: Breakdown = Breakdown()
    """The launcher adds it, from the trace."""
