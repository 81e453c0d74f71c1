"""Measures how fast the script's device multiplies large matrices, with the script's own threads and settings."""

import contextlib
import re
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from ...model.profile import MatrixRate
from ...model.recording import IN_CUDNN
from . import machine

SECONDS = 0.12
"""For each type."""
SMALLEST_SIDE, LARGEST_SIDE = 128, 4096
LONG_ENOUGH_SECONDS = 0.003
"""A product of twice the side takes eight times as long."""
HELD_UP = 0.9
"""Of one thread's rate. Two threads on one physical core reach about that rate, and no less."""
TYPES = {
    "float": ("float32", "fp32"),
    "double": ("float64", "fp64"),
    "c10::Half": ("float16", "fp16"),
    "c10::BFloat16": ("bfloat16", "bf16"),
}
_PRODUCT = re.compile(r"aten::(\w*mm_?|\w*mv_?|dot|_addmm_activation|mkldnn_rnn_layer|_scaled_dot_product\w+)$")
_CONVOLUTION = re.compile(r"aten::(_?convolution|_cudnn_rnn|miopen_rnn)$")


def types_used(profiler: Any) -> set[str]:
    """By the products of a profiler that has stopped. On a GPU, convolutions have keys of their own."""
    suffixes: dict[str, str | None] = {}
    in_cudnn, used = IN_CUDNN if machine.used_gpus() else "", set()
    for event in profiler.profiler.kineto_results.events():
        if (name := event.name()) not in suffixes:
            suffixes[name] = "" if _PRODUCT.match(name) else in_cudnn if _CONVOLUTION.match(name) else None
        if (suffix := suffixes[name]) is not None:
            used |= {kind + suffix for kind in event.dtypes()[:1] if kind in TYPES}
    return used


def measure(torch: Any, keys: set[str]) -> dict[str, MatrixRate]:
    device = next((f"cuda:{gpu}" for gpu in machine.used_gpus()), "cpu")
    rates: dict[str, MatrixRate] = {}
    by_precision: dict[str, MatrixRate] = {}
    for key in keys:
        dtype, precision = TYPES[key.removesuffix(IN_CUDNN)]
        if is_fp32_on_gpu := precision == "fp32" and device != "cpu":
            precision = "tf32" if _uses_tf32(torch, device, key.endswith(IN_CUDNN)) else precision
        if precision not in by_precision:
            with _tf32(torch, precision == "tf32") if is_fp32_on_gpu else contextlib.nullcontext():
                by_precision[precision] = _rate(torch, device, getattr(torch, dtype), precision)
        if by_precision[precision].flops_per_second:
            rates[key] = by_precision[precision]
    return rates


def _rate(torch: Any, device: str, dtype: Any, precision: str) -> MatrixRate:
    threads = torch.get_num_threads() if device == "cpu" else None
    best = _best_rate(torch, device, dtype, SECONDS)
    if threads and threads > 1:  # threads that wait for a busy core can make a product a hundred times slower
        torch.set_num_threads(1)
        try:
            alone = _best_rate(torch, device, dtype, SECONDS / 3)
        finally:
            torch.set_num_threads(threads)
        best, threads = max(best, alone), 1 if best < HELD_UP * alone else threads
    return MatrixRate(precision=precision, flops_per_second=best, threads=threads)


def _best_rate(torch: Any, device: str, dtype: Any, for_seconds: float) -> float:
    """The best of several, since other programs can only slow a product. 0 if there was no memory for any."""
    best, side, left, right, result = 0.0, 0, None, None, None
    wanted, deadline = SMALLEST_SIDE, None
    with contextlib.suppress(torch.cuda.OutOfMemoryError), torch.no_grad():
        while deadline is None or perf_counter() < deadline:
            if side != wanted:
                side = wanted
                left = torch.rand(side, side, device=device, dtype=dtype)
                right, result = left.clone(), left.clone()
            if deadline is None:  # the first product may load a library
                _seconds(torch, left, right, result)
                deadline = perf_counter() + for_seconds
            seconds = _seconds(torch, left, right, result)
            best = max(best, 2 * side**3 / seconds)
            if seconds < LONG_ENOUGH_SECONDS:
                wanted = min(2 * side, LARGEST_SIDE)
    return best


def _seconds(torch: Any, left: Any, right: Any, result: Any) -> float:
    """With `out`, autocast leaves the type alone. Several in a row hide the time to launch one on a GPU."""
    times = 4 if result.is_cuda else 1
    machine.wait_for([result.device.index] * result.is_cuda)
    started = perf_counter()
    for _ in range(times):
        torch.mm(left, right, out=result)
    machine.wait_for([result.device.index] * result.is_cuda)
    return (perf_counter() - started) / times


def _uses_tf32(torch: Any, device: str, in_cudnn: bool) -> bool:
    if torch.cuda.get_device_capability(device)[0] < 8 or torch.version.hip:
        return False
    in_cudnn = in_cudnn and torch.backends.cudnn.enabled
    try:
        return bool((torch.backends.cudnn if in_cudnn else torch.backends.cuda.matmul).allow_tf32)
    except RuntimeError:  # the script uses `fp32_precision`, which the older flag cannot express
        return bool((torch.backends.cudnn.conv if in_cudnn else torch.backends.cuda.matmul).fp32_precision == "tf32")


@contextlib.contextmanager
def _tf32(torch: Any, wanted: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    name, value = "allow_tf32", wanted
    try:
        before = matmul.allow_tf32
    except RuntimeError:
        name, value, before = "fp32_precision", "tf32" if wanted else "ieee", matmul.fp32_precision  # type: ignore[assignment]
    setattr(matmul, name, value)
    try:
        yield
    finally:
        setattr(matmul, name, before)
