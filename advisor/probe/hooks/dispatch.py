"""What the modes that intercept torch calls share."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...model.base import Site
from .sites import Sites

MATH = {
    *("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}
"""The calls that autocast runs in a half type."""

_WRAPPERS = tuple(
    f"torch/{name}.py" for name in ("_tensor", "overrides", "nn/functional", "functional", "_jit_internal")
)
_TAPE = "probe/collectors/tape.py"

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def function_mode(torch: Any, handle: Handler) -> Any:
    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(function, args, kwargs or {})

    return Mode()


def direct_caller(sites: Sites) -> Site | None:
    """Where the intercepted call is written, unless a library or the probe made it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame and is_wrapper(frame):
        frame = frame.f_back
    return sites.of(frame) if frame and sites.user_file(frame.f_code.co_filename) else None


def is_wrapper(frame: FrameType) -> bool:
    """Whether the frame only hands a call on to a mode."""
    code = frame.f_code
    return code.co_name == "__torch_function__" or code.co_filename.replace("\\", "/").endswith((*_WRAPPERS, _TAPE))


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if hasattr(type(value), "grad_fn"):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    return value
