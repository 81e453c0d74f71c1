"""Finds what the set-up has left in memory, and the variables and lines that it belongs to."""

import dis
import gc
import sys
from types import FrameType
from typing import Any

from ..hooks.sites import Sites
from ..hooks.variables import named_values
from ..hooks.work import tensors_in
from .storages import Storages

LONGEST_LIST = 1000


def take_stock(torch: Any, storages: Storages, sites: Sites) -> None:
    """Following the set-up's own operators would slow it down."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    shared = {each.untyped_storage().data_ptr() for each in tensors if storages.of(each)}
    array_type = getattr(sys.modules.get("numpy"), "ndarray", None)
    for frame in reversed(list(sites.frames())):
        for name, value in sorted(named_values(frame), key=lambda pair: not isinstance(pair[1], torch.Tensor)):
            if type(value) is array_type and value.base is None and value.ctypes.data not in shared:
                found = [storages.of_array(value)]
            else:
                is_long = type(value) in (list, tuple, dict) and len(value) > LONGEST_LIST
                found = [] if is_long else [storages.of(each) for each in tensors_in(value, depth=2)]
            for storage in found:
                if storage and not storage.name:
                    storage.name, storage.site = name, _assigned_at(frame, name.partition(".")[0], sites)


def _assigned_at(frame: FrameType, name: str, sites: Sites) -> tuple[str, int] | None:
    stores = (each for each in dis.get_instructions(frame.f_code) if each.opname.startswith("STORE_"))
    lines = [
        each.positions.lineno
        for each in stores
        if each.argval == name and each.positions and each.offset < frame.f_lasti
    ]
    return (sites.user_file(frame.f_code.co_filename) or "", lines[-1]) if lines and lines[-1] else None
