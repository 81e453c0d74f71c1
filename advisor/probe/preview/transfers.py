"""Which calls on a GPU's tensors make the host wait, or copy from it, although they name no device."""

import sys
from typing import Any

from ..hooks.work import tensors_in
from .placement import is_placed

READS = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__", "__contains__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    *("equal", "allclose", "is_nonzero"),
}


def transfer_in(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """`syncs`, `uploads` or None, for a call with at least one tensor on the device."""
    if name in READS or _has_unknown_size(name, args, kwargs):
        return "syncs"
    if name == "copy_":
        return _between(args[0], args[-1] if len(args) < 3 else args[1], kwargs.get("non_blocking") or any(args[2:]))
    if name in ("__getitem__", "__setitem__"):
        return _in_indexing(*args)
    return None


def _has_unknown_size(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[:2][-1] if args else None)
        return _is_tensor(repeats) and kwargs.get("output_size") is None
    return name in ("where", "one_hot") and len(args) + len(kwargs) == 1


def _between(target: Any, source: Any, non_blocking: object = False) -> str | None:
    if not _is_tensor(source) or is_placed(target) == is_placed(source):
        return None
    if is_placed(target):
        return "uploads" if source.dim() else None  # a single number travels with the kernel
    return None if non_blocking else "syncs"


def _in_indexing(tensor: Any, index: Any, *written: Any) -> str | None:
    parts = index if isinstance(index, tuple) else (index,)
    on_device = [part for part in tensors_in(parts) if is_placed(part)]
    masks = [part for part in on_device if str(part.dtype) in ("torch.bool", "torch.uint8")]
    # One number written through one mask is a `masked_fill_`, which does not count the mask.
    fills = written and len(masks) == len(on_device) == 1 and not (_is_tensor(written[0]) and is_placed(written[0]))
    if (masks and not fills) or any(not part.dim() for part in on_device):
        return "syncs"
    if is_placed(tensor) and any(map(_is_array_on_host, parts)):
        return "uploads"
    return _between(tensor, written[0]) if written else None


def _is_array_on_host(part: Any) -> bool:
    return isinstance(part, list) or bool(getattr(part, "ndim", 0) and not (_is_tensor(part) and is_placed(part)))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)
