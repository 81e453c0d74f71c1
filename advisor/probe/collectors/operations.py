"""Lists the torch calls that the user's own code makes, with what went in and came out."""

import os
import sys
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

from ...model.recording import Operation, TensorInfo
from ..collector import Collector
from ..faults import PROBE_FOLDER
from ..hooks.work import tensors_in
from .tape import Taping

MASK_USERS = ("masked_fill", "masked_fill_", "where")
MOST_CALL_SITES = 4000


class Operations(Collector[list[Operation]]):
    name = "operations"

    def start(self) -> None:
        self.sites = self.run.sites
        self.calls: dict[Any, Operation] = {}
        self.intercepted = 0
        """Those of libraries too."""
        self._mode: Any = None
        self._by_instruction: dict[tuple[int, int, str], tuple[CodeType, Operation]] = {}

    def result(self) -> list[Operation]:
        return list(self.calls.values())

    def resume(self) -> None:
        torch: Any = sys.modules.get("torch")
        if self._mode or not torch:
            return
        note, call = partial(self.safely, self._note), self.run.use(Taping).call

        class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = call(function, args, kwargs or {})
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
        if name == "__get__":
            return
        self.intercepted += 1
        frame = sys._getframe(3)
        while frame.f_back and _is_dispatch(frame.f_code.co_filename):
            frame = frame.f_back
        if not self.sites.user_file(frame.f_code.co_filename):
            return
        instruction = id(frame.f_code), frame.f_lasti, name
        if instruction not in self._by_instruction:
            if not (first := self._call_at(frame, name, args, kwargs, result)):
                return
            self._by_instruction[instruction] = frame.f_code, first  # holding the code keeps its id unique
        call = self._by_instruction[instruction][1]
        call.calls += 1
        call.calls_in_steps += self.run.in_step
        if name in MASK_USERS and call.causal_mask is not False:
            mask = next((t for t in tensors_in([args, kwargs]) if str(t.dtype) == "torch.bool"), None)
            call.causal_mask = mask is not None and _hides_the_future(mask)

    def _call_at(self, frame: FrameType, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Operation | None:
        site = self.sites.of(frame)
        key = (site.file, site.line, site.call_end, name)
        if key not in self.calls:
            if len(self.calls) > MOST_CALL_SITES:
                return None
            self.calls[key] = Operation(
                site=site,
                name=name,
                calls=0,
                calls_in_steps=0,
                inputs=[_describe(tensor) for tensor, _ in zip(tensors_in([args, kwargs]), range(4), strict=False)],
                output=next(map(_describe, tensors_in(result)), None),
                numbers=[v for v in (*args, *kwargs.values()) if type(v) in (int, float) and abs(v) < 1e300][:6],
            )
        return self.calls[key]


@cache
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
