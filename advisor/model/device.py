"""What the survey learns about low precision, and about a GPU that is not there."""

from typing import Literal

from .base import Site
from .record import Record

HalfType = Literal["bfloat16", "float16"]
Outputs = str | list[str] | dict[str, str]
"""What a model returns, item by item for a tuple or a dictionary.

Each is `half`, `tuple of half`, `list of half`, `clean` (it holds no half tensor) or `other`.
"""


class WouldBe(Record):
    """Something that one line would do on a GPU."""

    site: Site
    name: str
    """The tensor method or torch function, such as `item`, `to` or `linear`."""
    calls_per_step: float
    share_of_steps: float = 1.0
    """In how many of the surveyed steps it happened."""
    inside: str | None = None
    """The library that makes the call, if the line only leads to it."""
    pinned: bool = False
    """An upload from pinned memory."""


class Preview(Record):
    syncs: list[WouldBe] = []
    uploads: list[WouldBe] = []
    fp32_math: list[WouldBe] = []
    """Matrix products, convolutions, RNNs and attention outside autocast."""
    uses_autocast: bool = False
    syncs_between_steps: list[WouldBe] = []
    """In a loop beside the steps that turns at least as often, such as a rollout."""
    loads_on_device: bool = False
    """Some loader's batches are on the device already."""
    backend: str | None = None
    """The one that the script asks for. The ranks of a preview always use gloo."""


class Cast(Record):
    """A call in the user's code that needs some of its operands in fp32."""

    site: Site
    name: str
    operands: list[int]
    """Positions, where a method's own tensor is the first."""
    reason: str


class FragileModule(Record):
    """A module that has to run in fp32."""

    name: str
    type: str
    reason: str
    built_at: Site | None
    forward_at: Site | None
    """Where its `forward` begins, if the user wrote it."""
    float_arguments: list[str] | None
    """The parameters of `forward` that took float tensors. None if some came inside a container."""


class HalfRun(Record):
    """One forward pass in a half type, set against the same pass in fp32."""

    casts: list[Cast] = []
    fragile: list[FragileModule] = []
    outputs: Outputs = "clean"
    error: float | None = None
    """The outputs' relative error, with the casts made and the fragile modules in fp32."""
    failure: str | None = None


class ModelCall(Record):
    site: Site
    runs: dict[HalfType, HalfRun]


class Update(Record):
    site: Site
    optimizer: int
    """Index into the survey's optimizers."""


class LowPrecision(Record):
    """Empty where mixed precision cannot apply."""

    calls: list[ModelCall] = []
    updates: list[Update] = []
