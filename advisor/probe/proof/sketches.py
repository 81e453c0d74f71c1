"""A few numbers that stand for a whole tensor, so that two runs can be compared without keeping their tensors."""

import math
import sys
from typing import Any

from ...model.gating import Sketch

BINS = 13
"""A prime, so that a bin does not follow one column."""
PART_SIZE = BINS * 2**18
"""Values widened at a time, since the model may fill the card."""
VIEW_PARTS = 64


def sketch(tensor: Any, scale: float = 1) -> Sketch:
    whole = local(tensor).detach()
    whole = whole.dequantize() if whole.is_quantized else whole.to_dense()
    try:
        flat = whole.reshape(-1)
    except sys.modules["torch"].cuda.OutOfMemoryError:  # a view is copied on the card first, even by `cpu()`
        flat = sys.modules["torch"].cat([part.cpu() for part in whole.chunk(VIEW_PARTS)]).reshape(-1)
    flat = sys.modules["torch"].view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
    flat = flat if flat.is_cuda else flat.cpu()  # MPS has no fp64
    norm, sums = _folded(flat)
    if not math.isfinite(norm):
        return Sketch(None, _folded(flat.double().nan_to_num(0, 0, 0))[1])
    return Sketch(norm / scale, [value / scale for value in sums])


def _folded(flat: Any) -> tuple[float, list[float]]:
    torch = sys.modules["torch"]
    norm, sums = 0.0, [0.0] * BINS
    for start in range(0, len(flat), PART_SIZE):
        values = flat[start : start + PART_SIZE]
        try:
            part = torch.constant_pad_nd(values.double(), (0, -len(values) % BINS))
        except torch.cuda.OutOfMemoryError:
            part = torch.constant_pad_nd(values.cpu().double(), (0, -len(values) % BINS))
        norm = math.hypot(norm, float(part.dot(part)) ** 0.5)
        sums = [a + b for a, b in zip(sums, part.view(-1, BINS).sum(0).tolist(), strict=True)]
    return norm, sums


def change(before: Sketch, after: Sketch) -> Sketch:
    """The sums are linear, so this needs no copy of the tensor as it was."""
    sums = [b - a for a, b in zip(before.sums, after.sums, strict=True)]
    return Sketch(None if after.norm is None else math.hypot(*sums), sums)


def local(tensor: Any) -> Any:
    """This rank's part of a sharded tensor, and all the rows of one that `vmap` shows one row of."""
    transforms = sys.modules["torch"]._C._functorch
    while is_tensor(tensor) and transforms.is_functorch_wrapped_tensor(tensor):
        tensor = transforms.get_unwrapped(tensor)
    return getattr(tensor, "_local_tensor", tensor)


def is_tensor(value: Any) -> bool:
    return hasattr(type(value), "grad_fn")


def form_of(tensor: Any) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"
