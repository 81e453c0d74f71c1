"""Finds what in a model cannot take low precision, by repeating its first forward pass from each place."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ...model.device import FragileModule, HalfRun, HalfType, LowPrecision, ModelCall, Update
from ...model.recording import Settings
from ..collector import Collector, Event, Site
from ..faults import PROBE_FOLDER
from ..hooks.imports import wrap
from ..hooks.replay import Replay, is_half
from ..hooks.sites import identity
from ..hooks.variables import type_name
from ..hooks.work import tensors_in
from ..preview.device import PretendGpu
from .optimizers import Optimizers
from .settings import TorchSettings

MOST_CALLS = 12
MOST_ROUNDS = 6
LARGEST_ERROR = 0.05
JUMP = 8
"""A module is to blame if it multiplies the error by this much. Error that builds up slowly is left to the gate."""
PASS_CALLS_ON = (
    *("torch.nn.modules.module", "torch._dynamo", "torch._compile"),
    *("torch.utils.checkpoint", "torch.autograd.function"),
)
"""What stands between a line such as `checkpoint(model, x)` and the model."""


class Precision(Collector[LowPrecision]):
    name = "low_precision"

    def start(self) -> None:
        self.work, self.sites = self.run.work, self.run.sites
        self.preview = PretendGpu.of_this_process(self.sites) if self.sites.spec.preview else None
        self.calls: dict[Any, ModelCall] = {}
        self.updates: dict[Any, Update] = {}
        self.built_at: dict[int, tuple[Any, Site]] = {}
        self._seen: set[Any] = set()

    def torch_imported(self, torch: Any) -> None:
        @wrap(torch.nn.Module, "__init__")
        def _(init: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            init(module, *args, **kwargs)
            if not torch.compiler.is_compiling() and (frame := next(self.sites.frames(), None)):
                self.built_at[id(module)] = weakref.ref(module), self.sites.of(frame)

    def before(self, event: Event) -> None:
        settings = self.run.use(TorchSettings).at_first_call
        if not (settings and (self.preview or settings.gpu or settings.cpu_bf16)):
            return
        if event.kind == "update" and (stack := self.sites.stack()):
            index = self.run.use(Optimizers).index_of(event.subject)
            self.updates[identity(stack[:1]), index] = Update(site=stack[0], optimizer=index)
        elif event.kind == "forward" and len(self._seen) < MOST_CALLS:
            self._examine(event, settings)

    def _examine(self, event: Event, settings: Settings) -> None:
        caller, keywords = _module_call()
        if not caller or not self.sites.user_file(caller.f_code.co_filename):
            return
        site = self.sites.of(caller)
        key = identity([site]), id(event.subject)
        if key in self._seen:
            return
        self._seen.add(key)
        model, runs = _unwrapped(event.subject), dict[HalfType, HalfRun]()
        with self._undisturbed():
            for name in self._half_types(model, settings):
                replay = Replay(self.work.torch, self.sites, model, (event.arguments, keywords), bool(self.preview))
                try:
                    runs[name] = self._try(replay, getattr(self.work.torch, name))
                except Exception as error:  # such as no memory for it, which must not end the script
                    runs[name] = HalfRun(failure=f"its forward pass could not be repeated ({_first_line(error)})")
        if runs:
            self.calls[key] = ModelCall(site=site, runs=runs)

    def _half_types(self, model: Any, settings: Settings) -> list[HalfType]:
        torch, weight = self.work.torch, next(model.parameters())
        device = weight.device.type
        if weight.dtype != torch.float32 or device not in ("cpu", "cuda") or torch.is_autocast_enabled(device):
            return []
        if any(map(torch.nn.parameter.is_lazy, model.parameters())) or (self.preview and self.preview.in_autocast):
            return []
        if self.preview or device == "cuda":
            has_bf16 = self.preview or torch.cuda.get_device_capability(weight.device)[0] >= 8
            return ["bfloat16", "float16"] if has_bf16 else ["float16"]
        return ["bfloat16"] if settings.cpu_bf16 and not settings.gpu else []

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Hide the extra passes from the survey's other observers."""
        overrides, tracer = self.work.torch.overrides, sys.gettrace()
        sys.settrace(None)
        with contextlib.ExitStack() as stack:
            stack.callback(sys.settrace, tracer)
            while overrides._get_current_function_mode() not in (None, self.preview and self.preview.mode):
                stack.enter_context(overrides._pop_mode_temporarily())
            if self.preview:
                stack.enter_context(self.preview.uncounted())
            yield

    def _try(self, replay: Replay, dtype: Any) -> HalfRun:
        """Move modules to fp32, one at a time, until the pass in `dtype` agrees with the one in fp32."""
        reference = replay.run(None)
        for _ in range(MOST_ROUNDS):
            run = replay.run(dtype)
            if run.crash:
                suspects, reason = run.open_modules[::-1], f"raises `{_first_line(run.crash)}`"
            elif replay.widen_probabilities(run):
                continue
            else:
                errors = [replay.error(old, new) for old, new in zip(reference.samples, run.samples, strict=False)]
                culprit = _first_jump(errors, self.work.torch.finfo(dtype).eps)
                if errors[-1] <= LARGEST_ERROR or culprit is None:
                    return HalfRun(
                        casts=list(replay.casts.values()),
                        fragile=[self._describe(replay, module, why) for module, why in replay.in_fp32.values()],
                        outputs=_outputs(run.result),
                        error=errors[-1],
                    )
                # A module may only expose bits that the one before it has lost.
                suspects = run.finished[max(culprit - 1, 0) : culprit + 1][::-1] + run.parents[culprit][::-1]
                reason = "overflows" if errors[culprit] == float("inf") else f"drifts by {errors[culprit]:.0%}"
                if id(suspects[0]) in replay.in_fp32:
                    reason = f"loses bits that `{replay.names[id(suspects[0])]}` needs"
            fresh = [module for module in suspects if module is not replay.model and id(module) not in replay.in_fp32]
            if not fresh:
                return HalfRun(failure=f"the model's own `forward` {reason}")
            replay.in_fp32[id(fresh[0])] = fresh[0], reason
        return HalfRun(failure="too many of its modules need fp32")

    def _describe(self, replay: Replay, module: Any, reason: str) -> FragileModule:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        file = code and self.sites.user_file(code.co_filename)
        known, site = self.built_at.get(id(module), (lambda: None, None))
        return FragileModule(
            name=replay.names[id(module)],
            type=type_name(module),
            reason=reason,
            built_at=site if known() is module else None,
            forward_at=Site(file=file, line=code.co_firstlineno) if code and file else None,
            float_arguments=replay.float_arguments.get(id(module)),
        )

    def result(self) -> LowPrecision:
        return LowPrecision(calls=list(self.calls.values()), updates=list(self.updates.values()))


def _module_call() -> tuple[FrameType | None, dict[str, Any]]:
    """The frame that calls the current module, and the keywords, which a global hook is not given."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    keywords = frame.f_locals.get("kwargs", {}) if frame else {}
    while frame and (
        frame.f_globals.get("__name__", "").startswith(PASS_CALLS_ON)
        or frame.f_code.co_filename.startswith(PROBE_FOLDER)
    ):
        frame = frame.f_back
    return frame, keywords


def _unwrapped(model: Any) -> Any:
    """Without the wrappers that would compile the extra passes, or wait in them for other ranks."""
    while inner := [name for name in ("_orig_mod", "module") if name in model._modules]:
        if not type(model).__module__.startswith("torch."):
            break
        model = model._modules[inner[0]]
    return model


def _first_jump(errors: list[float], rounding: float) -> int | None:
    worst = rounding
    for index, error in enumerate(errors):
        if error > max(LARGEST_ERROR, JUMP * worst):
            return index
        worst = max(worst, error)
    return None


def _outputs(result: Any) -> str | list[str] | dict[str, str]:
    if _form(result) == "clean":
        return "clean"
    if isinstance(result, dict):
        return {str(key): _form(item) for key, item in result.items()}
    return [_form(item) for item in result] if type(result) is tuple else _form(result)


def _form(value: Any) -> str:
    if hasattr(type(value), "grad_fn"):
        return "half" if is_half(value) else "clean"
    is_flat = type(value) in (list, tuple) and all(hasattr(type(item), "grad_fn") for item in value)
    if is_flat and any(map(is_half, value)) and all(item.is_floating_point() for item in value):
        return f"{type(value).__name__} of half"
    held = [value, getattr(value, "__dict__", None)]
    return "other" if any(map(is_half, tensors_in(held))) else "clean"


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]
