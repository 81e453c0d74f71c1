"""Where a tensor would be during a preview. The mark is on its storage, so views and `.data` share it."""

import sys
from typing import Any

from ..hooks.work import tensors_in

ON_DEVICE, PINNED = "_advisor_on_device", "_advisor_pinned"


def is_placed(tensor: Any) -> bool:
    return hasattr(_storage(tensor), ON_DEVICE)


def is_pinned(tensor: Any) -> bool:
    return hasattr(_storage(tensor), PINNED)


def place(value: Any, apart_from: Any = (), mark: str = ON_DEVICE) -> Any:
    """Mark the tensors in a value. One that shares the storage of a tensor in `apart_from` stays where that is."""
    if storages := list(map(_storage, tensors_in(value))):
        kept = {id(storage): storage for storage in map(_storage, apart_from)}
        for storage in storages:
            if id(storage) not in kept:
                setattr(storage, mark, True)
    return value


def is_cuda(device: Any) -> bool:
    named = isinstance(device, str | sys.modules["torch"].device)
    return type(device) is int or (named and str(device).startswith("cuda"))


def _storage(tensor: Any) -> Any:
    try:
        with sys.modules["torch"]._C.DisableTorchFunction():
            return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # sparse and lazy tensors have none
        return tensor
