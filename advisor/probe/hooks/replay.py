"""Repeats a forward pass, in fp32 or under autocast, and leaves the model and the random streams as they were."""

import contextlib
import copy
import inspect
import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...model.base import Site
from ...model.device import Cast
from .dispatch import MATH, direct_caller, function_mode, map_tensors
from .sites import Sites, identity
from .work import tensors_in

SAMPLE_VALUES = 2048
FP32_ON_CUDA = {
    *("exp", "expm1", "log", "log2", "log10", "log1p", "pow", "__pow__", "rsqrt", "reciprocal", "softplus"),
    *("softmax", "log_softmax", "logsumexp", "sum", "prod", "cumsum", "cumprod", "norm", "normalize"),
    *("layer_norm", "group_norm", "rms_norm", "cosine_similarity", "cross_entropy", "interpolate"),
}
"""Calls that CUDA's autocast widens and the CPU's may not."""


@dataclass
class ForwardPass:
    """Lists with one entry for each module call, in the order in which they ended, and the model's last."""

    finished: list[Any] = field(default_factory=list)
    parents: list[list[Any]] = field(default_factory=list)
    samples: list[Any] = field(default_factory=list)
    open_modules: list[Any] = field(default_factory=list)
    sigmoids: list[tuple[Any, Site | None, Any]] = field(default_factory=list)
    """Each half result, with where and in which module it was made."""
    result: Any = None
    crash: Exception | None = None


class Replay:
    def __init__(self, torch: Any, sites: Sites, model: Any, call: tuple[Any, dict[str, Any]], as_cuda: bool) -> None:
        """`as_cuda` has the CPU imitate CUDA's autocast."""
        self.torch, self.sites, self.model, self.call, self.as_cuda = torch, sites, model, call, as_cuda
        self.device = next(model.parameters()).device
        self.names = {id(module): name for name, module in model.named_modules()}
        self.casts: dict[Any, Cast] = {}
        self.in_fp32: dict[int, tuple[Any, str]] = {}
        self.float_arguments: dict[int, list[str] | None] = {}
        self._run = ForwardPass()
        self._pauses: list[Any] = []

    def run(self, dtype: Any) -> ForwardPass:
        run = self._run = ForwardPass()
        args, kwargs = self._copied_arguments()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._restoring())
            stack.enter_context(self.torch.no_grad())
            stack.enter_context(self.torch.autocast(self.device.type, dtype, enabled=dtype is not None))
            stack.callback(self._end_pauses)
            for module in self.model.modules():
                if module is not self.model and not isinstance(module, self.torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave))
                if isinstance(module, self.torch.nn.RNNBase | self.torch.nn.MultiheadAttention):
                    module.training = False  # their dropout is out of the mode's reach
            try:
                with function_mode(self.torch, self._handle):
                    run.result = self.model._call_impl(*args, **kwargs)
            except Exception as error:
                if dtype is None:
                    raise
                run.crash = error
        self._record(self.model, run.result)
        return run

    def error(self, reference: Any, sample: Any) -> float:
        """Relative to the reference's norm, over the values that are finite in it."""
        if reference is None or sample is None or reference.shape != sample.shape:
            return 0.0
        finite = reference.isfinite()
        error = float((reference - sample)[finite].norm() / reference[finite].norm().clamp_min(1e-12))
        return error if math.isfinite(error) else math.inf

    def widen_probabilities(self, run: ForwardPass) -> bool:
        """A half sigmoid reaches exactly 1 early, where a loss on it has no gradient. Returns whether there was one."""
        returned = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(run.result) if is_half(tensor)}
        leaving = [entry for entry in run.sigmoids if entry[0].untyped_storage().data_ptr() in returned]
        reason = "would round probabilities to exactly 1"
        for _, site, module in leaving:
            if site:
                self._note_cast(site, "sigmoid", [0], reason)
            elif module is not None:
                self.in_fp32[id(module)] = module, reason
        return bool(leaving)

    def _copied_arguments(self) -> Any:
        """The pass may write into them, as into a cache of keys and values."""
        memo: dict[int, Any] = {id(module): module for module in self.model.modules()}
        memo |= {id(tensor): tensor.detach().clone() for tensor in tensors_in(self.call, depth=6)}
        return copy.deepcopy(self.call, memo)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        attributes = [(vars(module), dict(vars(module))) for module in self.model.modules()]
        containers = [(v, copy.copy(v)) for _, saved in attributes for v in saved.values() if type(v) in (list, dict)]
        buffers = [(buffer, buffer.detach().clone()) for buffer in self.model.buffers()]
        numpy = sys.modules.get("numpy.random")
        python_state, numpy_state = random.getstate(), numpy and numpy.get_state()
        try:
            with self.torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield
        finally:
            for held, saved in (*attributes, *containers):
                held.clear()
                (held.extend if isinstance(held, list) else held.update)(saved)
            for buffer, values in buffers:
                if not buffer.is_sparse and not buffer.equal(values):
                    buffer.data.copy_(values)
            random.setstate(python_state)
            if numpy:
                numpy.set_state(numpy_state)

    def _enter(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._run.open_modules.append(module)
        if id(module) not in self.in_fp32:
            return None
        given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        floats = {name: value for name, value in given.items() if any(t.is_floating_point() for t in tensors_in(value))}
        are_plain = all(isinstance(value, self.torch.Tensor) for value in floats.values())
        self.float_arguments[id(module)] = list(floats) if are_plain else None
        self._pauses.append(self.torch.autocast(self.device.type, enabled=False))
        self._pauses[-1].__enter__()
        return map_tensors((args, kwargs), _widened)

    def _leave(self, module: Any, args: Any, output: Any) -> None:
        self._run.open_modules.pop()
        if id(module) in self.in_fp32:
            self._pauses.pop().__exit__(None, None, None)
        self._record(module, output)

    def _end_pauses(self) -> None:
        while self._pauses:
            self._pauses.pop().__exit__(None, None, None)

    def _record(self, module: Any, output: Any) -> None:
        with self.torch._C.DisableTorchFunction():
            floats = [t for t in tensors_in(output) if t.is_floating_point() and not (t.is_sparse or t.is_nested)]
            parts = [_sample(tensor) for tensor in floats[:4]]
            self._run.samples.append(self.torch.cat(parts) if parts else None)
        self._run.finished.append(module)
        self._run.parents.append(list(self._run.open_modules))

    def _handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name.startswith(("dropout", "alpha_dropout", "feature_")) and args:
            return args[0]  # masks may depend on the type, and would drown the rounding
        if name == "scaled_dot_product_attention":
            kwargs = {key: value for key, value in kwargs.items() if key != "dropout_p"}
        if not self.torch.is_autocast_enabled(self.device.type):
            return function(*args, **kwargs)
        halves = [index for index, value in enumerate(args) if isinstance(value, self.torch.Tensor) and is_half(value)]
        site = direct_caller(self.sites) if halves else None
        if site and name in ("rand_like", "randn_like"):
            self._note_cast(site, name, [0], "would draw other noise")
        if site and (cast := self.casts.get(identity([site]))) and cast.name == name:
            args = _widened_at(args, cast.operands)
        try:
            result = self._compute(name, function, args, kwargs)
        except (RuntimeError, TypeError) as error:
            writes_first = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            operands = [index for index in halves if index or not writes_first]
            if not site or not operands:
                raise
            result = self._compute(name, function, _widened_at(args, operands), kwargs)
            self._note_cast(site, name, operands, f"raises `{str(error).splitlines()[0][:160]}`")
        if name == "sigmoid" and is_half(result):
            self._run.sigmoids.append((result, site, next(reversed(self._run.open_modules), None)))
        return result

    def _compute(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.as_cuda and name == "binary_cross_entropy":
            raise RuntimeError("binary_cross_entropy is unsafe to autocast")
        if not self.as_cuda or not (name in MATH or name in FP32_ON_CUDA):
            return function(*args, **kwargs)
        dtype = self.torch.get_autocast_dtype("cpu") if name in MATH else self.torch.float32

        def narrowed(tensor: Any) -> Any:
            return tensor.to(dtype) if tensor.dtype == self.torch.float32 else tensor

        # Rounding on both sides of fp32 arithmetic is what tensor cores do, and needs no half units here.
        args, kwargs = map_tensors((args, kwargs), lambda tensor: _widened(narrowed(tensor)))
        with self.torch.autocast("cpu", enabled=False):
            return map_tensors(function(*args, **kwargs), narrowed)

    def _note_cast(self, site: Site, name: str, operands: list[int], reason: str) -> None:
        self.casts[identity([site])] = Cast(site=site, name=name, operands=operands, reason=reason)


def is_half(tensor: Any) -> bool:
    return str(tensor.dtype) in ("torch.float16", "torch.bfloat16")


def _widened(tensor: Any) -> Any:
    return tensor.float() if is_half(tensor) else tensor


def _widened_at(args: tuple[Any, ...], operands: list[int]) -> tuple[Any, ...]:
    return tuple(map_tensors(value, _widened) if index in operands else value for index, value in enumerate(args))


def _sample(tensor: Any) -> Any:
    """Some values, then a zero that turns to NaN if any value at all is NaN or plus infinity."""
    flat = tensor.detach().reshape(-1)
    values = flat[:: (flat.numel() // SAMPLE_VALUES) | 1].cpu().double()
    alarm = 0 * float(flat.max().clamp_min(0)) if flat.numel() else 0.0
    return values.new_tensor([*values.tolist(), alarm])
