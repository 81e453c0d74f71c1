"""Collects what checkpointing computes a second time, and the memory that it spares."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any

from advisor.probe.collector import Collector, Event, Site

MOST_PASSES = 24
LIMITS = ("max_position_embeddings", "n_positions")


@dataclass
class BackwardPass:
    seconds: float = 0
    recomputing_seconds: float = 0
    segments: int = 0
    bytes: int = 0
    """What the segments would have kept."""
    square_bytes: int = 0
    """Those of them in matrices over all pairs of positions."""
    shapes: list[list[int]] = field(default_factory=list)
    """Of what each model was given."""
    length: int | None = None
    """The batch's width in tokens."""


@dataclass
class Recomputed:
    passes: list[BackwardPass]
    stacks: list[list[Site]]
    """From where segments were checkpointed."""
    updates_statistics: bool
    """Whether a BatchNorm in training mode ran twice."""
    model_limit: int | None
    truncated_at: int | None
    """The most tokens that a tokenizer was told to give."""


class Recomputation(Collector[Recomputed]):
    name = "recomputation"

    def start(self) -> None:
        self.record = Recomputed([], [], False, None, None)
        self._pass = BackwardPass()
        self._began: float | None = None
        self._gpu: Any = None
        self.when_imported("torch.utils.checkpoint", self._install)
        self.when_imported("transformers.tokenization_utils_base", self._watch_tokenizers)

    def result(self) -> Recomputed:
        return self.record

    @property
    def _is_watching(self) -> bool:
        return self.in_step and not self.run.is_timed and len(self.record.passes) < MOST_PASSES

    def _install(self, checkpointing: Any) -> None:
        """Not around `checkpoint` itself, which torch's compiler knows by its identity."""
        self.torch = sys.modules["torch"]

        def note_frame(frame: Any, *_: Any, **__: Any) -> None:
            if self._note_stack():
                frame.recompute_fn = partial(self._again, frame.recompute_fn, partial(_kept_by, frame.recomputed))

        def note_context(context: Any, *_: Any, **__: Any) -> None:
            if self._note_stack():
                context.run_function = partial(self._again, context.run_function, None)

        self.watch(checkpointing._CheckpointFrame, "__init__", note_frame)
        self.watch(checkpointing.CheckpointFunction, "forward", note_context)

    def _watch_tokenizers(self, module: Any) -> None:
        def note(tokenizer: Any, *_: Any, truncation: Any = None, max_length: Any = None, **__: Any) -> None:
            if truncation and truncation != "do_not_truncate":
                limit = min(max_length or tokenizer.model_max_length, 2**31)
                self.record.truncated_at = max(self.record.truncated_at or 0, int(limit))

        self.watch(module.PreTrainedTokenizerBase, "__call__", note)

    def _note_stack(self) -> bool:
        if self._is_watching and (stack := self.stack()) not in self.record.stacks:
            self.record.stacks = [*self.record.stacks, stack][:64]
        return self._is_watching

    def before(self, event: Event) -> None:
        if not self._is_watching:
            return
        if event.kind == "forward":
            self._note_input(event)
        elif event.kind == "backward" and self.record.stacks:
            with self.torch._C.DisableTorchFunction():
                self._gpu = next((each.device for each in event.subject if each.is_cuda), None)
            self._began = self._now()

    def after(self, event: Event) -> None:
        if event.kind != "backward":
            return
        if self._began is not None and self._pass.segments:
            self._pass.seconds = self._now() - self._began
            self.record.passes.append(self._pass)
        self._pass, self._began = BackwardPass(), None

    def _now(self) -> float:
        if self._gpu is not None:
            self.torch.cuda.synchronize(self._gpu)
        return perf_counter()

    def _note_input(self, event: Event) -> None:
        if len(self._pass.shapes) >= MOST_PASSES:
            return
        with sys.modules["torch"]._C.DisableTorchFunction():
            tensors = [each for each in _tensors_in([event.arguments, _keywords()]) if not each.is_nested]
            self._pass.shapes += [list(each.shape) for each in tensors[:4]]
            if tokens := [each.shape[1] for each in tensors if each.dim() == 2 and not each.is_floating_point()]:
                self._pass.length = max(self._pass.length or 0, *tokens)
        config = getattr(getattr(event.subject, "module", event.subject), "config", None)
        limits = (getattr(config, name, None) for name in LIMITS if type(config).__module__.startswith("transformers."))
        self.record.model_limit = next((each for each in limits if isinstance(each, int)), self.record.model_limit)

    def _again(self, function: Any, kept: Callable[[], list[Any]] | None, *args: Any, **kwargs: Any) -> Any:
        """The second run of a segment. Without reentry, torch ends it early by raising."""
        saved: list[Any] = []

        def pack(tensor: Any) -> Any:
            saved.append(tensor)
            return tensor.detach()

        with contextlib.ExitStack() as stack:
            stack.enter_context(self.torch.nn.modules.module.register_module_forward_pre_hook(self._note_layer))
            if not kept:
                stack.enter_context(self.torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))
            began, weights = self._now(), set[int]()
            self._weights = weights
            try:
                return function(*args, **kwargs)
            finally:
                self._pass.recomputing_seconds += self._now() - began
                self.safely(self._count, kept() if kept else saved, weights)
                saved.clear()

    def _note_layer(self, module: Any, _: Any) -> None:
        self._weights.update(self.safely(_addresses, self.torch, module._parameters.values()) or ())
        if isinstance(module, self.torch.nn.modules.batchnorm._BatchNorm):
            self.record.updates_statistics |= module.training and module.track_running_stats

    def _count(self, tensors: list[Any], weights: set[int]) -> None:
        with self.torch._C.DisableTorchFunction():
            storages = {_address(each): each for each in tensors if _address(each) not in weights}
            self._pass.segments += 1
            for address, tensor in storages.items():
                size = tensor.untyped_storage().nbytes() if address else tensor.numel() * tensor.element_size()
                self._pass.bytes += size
                self._pass.square_bytes += size * (tensor.dim() > 2 and tensor.size(-1) == tensor.size(-2))


def _kept_by(recomputed: Any) -> list[Any]:
    return [tensor for handles in recomputed.values() for tensor in handles.values() if tensor is not None]


def _address(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):  # it is sparse, or wraps other tensors
        return 0


def _addresses(torch: Any, tensors: Iterable[Any]) -> list[int]:
    with torch._C.DisableTorchFunction():
        return [address for each in tensors if each is not None and (address := _address(each))]


def _tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    if hasattr(type(value), "grad_fn"):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple) and len(value) <= 32:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, depth - 1)


def _keywords() -> Any:
    """Of the module's call. A global hook is not given them."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame.f_locals.get("kwargs", {}) if frame else {}
