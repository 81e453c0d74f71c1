"""Runs a model's calls outside training in parts, for a script that cannot evaluate at its full size here."""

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
        trains = torch.is_grad_enabled() and module.training
        if is_splitting or trains or "forward" in vars(module) or not _keeps_rows_apart(torch, module):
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


def shared_rows(torch: Any, value: Any) -> int:
    """The length of a tensor, or of each in a plain tuple. It is 0 for anything else."""
    lengths = {
        len(each) if isinstance(each, torch.Tensor) and each.dim() and not each.is_nested else 0
        for each in (value if type(value) is tuple else [value])
    }
    return lengths.pop() if len(lengths) == 1 else 0


def _in_parts(torch: Any, divisor: int, forward: Any, *given: Any, **options: Any) -> Any:
    def rows_of(value: Any) -> int:
        return 0 if type(value) is tuple else shared_rows(torch, value)

    rows = next(filter(None, map(rows_of, given)), 0)
    if rows < 2 or rows in map(rows_of, options.values()):
        return forward(*given, **options)
    size, results = math.ceil(rows / divisor), []
    for start in range(0, rows, size):
        results.append(forward(*(a[start : start + size] if rows_of(a) == rows else a for a in given), **options))
        if shared_rows(torch, results[-1]) != min(size, rows - start):
            return forward(*given, **options)
    return tuple(map(torch.cat, zip(*results, strict=True))) if type(results[0]) is tuple else torch.cat(results)
