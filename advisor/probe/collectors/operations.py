"""Lists the torch calls that the user's own code makes, with what went in and came out."""

import os
import sys
from functools import partial
from typing import Any

from ...model.recording import Operation, TensorInfo
from ..collector import Collector
from ..faults import PROBE_FOLDER
from ..hooks.work import tensors_in

MASK_USERS = ("masked_fill", "masked_fill_", "where")
MOST_CALL_SITES = 4000


class Operations(Collector[list[Operation]]):
    name = "operations"

    def start(self) -> None:
        self.sites = self.run.sites
        self.calls: dict[Any, Operation] = {}
        self._mode: Any = None

    def result(self) -> list[Operation]:
        return list(self.calls.values())

    def resume(self) -> None:
        torch: Any = sys.modules.get("torch")
        if self._mode or not torch:
            return
        note = partial(self.safely, self._note)

        class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = function(*args, **kwargs or {})
                if not torch.compiler.is_compiling():
                    note(function, args, kwargs or {}, result)
                return result

        self._mode = Recorder().__enter__()

    def pause(self) -> None:
        if self._mode:
            self._mode.__exit__(None, None, None)
            self._mode = None

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "")
        frame = sys._getframe(3)
        while frame.f_back and _is_dispatch(frame.f_code.co_filename):
            frame = frame.f_back
        if name == "__get__" or not self.sites.user_file(frame.f_code.co_filename):
            return
        site = self.sites.of(frame)
        key = (site.file, site.line, site.call_end, name)
        if key not in self.calls:
            if len(self.calls) > MOST_CALL_SITES:
                return
            self.calls[key] = Operation(
                site=site,
                name=name,
                calls=0,
                calls_in_steps=0,
                inputs=[_describe(tensor) for tensor, _ in zip(tensors_in([args, kwargs]), range(4), strict=False)],
                output=next(map(_describe, tensors_in(result)), None),
                numbers=[v for v in (*args, *kwargs.values()) if type(v) in (int, float) and abs(v) < 1e300][:6],
            )
        call = self.calls[key]
        call.calls += 1
        call.calls_in_steps += self.in_step
        if name in MASK_USERS:
            mask = next((t for t in tensors_in([args, kwargs]) if str(t.dtype) == "torch.bool"), None)
            call.causal_mask = call.causal_mask is not False and mask is not None and _hides_the_future(mask)


def _is_dispatch(filename: str) -> bool:
    """Frames between the user's call and our mode."""
    wrappers = ("torch/_tensor.py", "torch/overrides.py", "torch/nn/functional.py", "torch/functional.py")
    return filename.replace("\\", "/").endswith((*wrappers, "torch/_jit_internal.py")) or (
        filename.startswith(PROBE_FOLDER) and filename.endswith(os.path.join("preview", "device.py"))
    )


def _describe(tensor: Any) -> TensorInfo:
    return TensorInfo(
        shape=[] if tensor.is_nested else list(tensor.shape),
        dtype=str(tensor.dtype).removeprefix("torch."),
        device=tensor.device.type,
        requires_grad=tensor.requires_grad,
    )


def _hides_the_future(mask: Any) -> bool:
    if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    return bool((mask == mask.new_ones(mask.shape[-2:]).triu(1)).all())
