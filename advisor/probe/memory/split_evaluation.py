"""Runs a model's calls without gradients in parts, for a script that cannot evaluate at its full size here."""

import math
from functools import partial
from typing import Any

from ..hooks.imports import wrap


def split_evaluation(divisor: int, torch: Any) -> None:
    """Only `forward` is split, so hooks still see one call with all its rows."""
    is_splitting = False

    @wrap(torch.nn.Module, "_call_impl")
    def _(call: Any, module: Any, *given: Any, **options: Any) -> Any:
        nonlocal is_splitting
        if is_splitting or torch.is_grad_enabled() or "forward" in vars(module) or not _keeps_rows_apart(torch, module):
            return call(module, *given, **options)
        vars(module)["forward"], is_splitting = partial(_in_parts, torch, divisor, module.forward), True
        try:
            return call(module, *given, **options)
        finally:
            del vars(module)["forward"]
            is_splitting = False


def _keeps_rows_apart(torch: Any, module: Any) -> bool:
    """As far as its layers tell. One without weights may be a loss."""
    mixes = (each.training for each in module.modules() if isinstance(each, torch.nn.modules.batchnorm._BatchNorm))
    return next(module.parameters(), None) is not None and not any(mixes)


def _in_parts(torch: Any, divisor: int, forward: Any, *given: Any, **options: Any) -> Any:
    def rows_of(value: Any) -> int:
        return len(value) if isinstance(value, torch.Tensor) and value.dim() and not value.is_nested else 0

    rows = next(filter(None, map(rows_of, given)), 0)
    if rows < 2 or rows in map(rows_of, options.values()):
        return forward(*given, **options)
    size, results = math.ceil(rows / divisor), []
    for start in range(0, rows, size):
        results.append(forward(*(a[start : start + size] if rows_of(a) == rows else a for a in given), **options))
        if rows_of(results[-1]) != min(size, rows - start):
            return forward(*given, **options)
    return torch.cat(results)
