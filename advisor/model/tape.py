"""The tape: the torch calls of the watched steps and of the code between them, by the place that made them."""

from .base import Site
from .record import Record


class TapedTensor(Record):
    shape: list[int]
    dtype: str
    layout: str
    requires_grad: bool
    is_kept: bool = False
    """For an input: it was the very same tensor in every call."""

    @property
    def size(self) -> int:
        size = 1
        for length in self.shape:
            size *= length
        return size


class TapedCall(Record):
    """All calls of one function from one stack of the user's lines. Tensors and options are those of the first."""

    stack: list[Site]
    """Innermost first."""
    name: str
    through: str | None
    """The library's function that the line called, such as `Conv2d.forward`. None if the line makes the call itself."""
    inputs: list[TapedTensor]
    output: TapedTensor | None
    options: dict[str, float]
    """The numbers and flags among its arguments, by position or keyword."""
    sources: list[int] = []
    """The calls whose results it took, by their places on the tape."""
    calls: int = 0
    calls_in_steps: int = 0
    steps: int = 0
    """The watched steps in which it ran."""
    seconds: float = 0
    unused: int = 0
    """Calls whose result was freed, and had reached no gradient, no lasting tensor and no Python value."""
    zeroed_at: Site | None = None
    """Where its result was multiplied by zero."""
    is_constant: bool = True
    """Its results were the same in every step, needed no gradient and were not written into. For a call that writes,
    that is said of what was next read from the tensor."""
    varies: bool = False
    """Its results differed between steps, or needed a gradient."""
    grows: int = 0
    """Calls in a row, within one step, that took the result of the call before."""

    @property
    def site(self) -> Site:
        return self.stack[0]


class Returned(Record):
    """What one of the user's functions gave to one place that calls it."""

    function: Site
    caller: Site
    steps: int = 0
    is_constant: bool = True
    """In every step it returned the same tensors or arrays, and none needed a gradient."""
    changeable: list[str] = []
    """The arguments, attributes and globals that it names and that held more than plain values, modules or code."""


class Tape(Record):
    calls: list[TapedCall] = []
    returns: list[Returned] = []
