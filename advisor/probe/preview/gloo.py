"""Lets the ranks of a preview exchange over gloo, whatever the script asks for."""

import inspect
from collections.abc import Callable
from typing import Any

from ..hooks.imports import wrap


def install(torch: Any, note_backend: Callable[[str], object]) -> None:
    if not torch.distributed.is_available():
        return
    for owner in (torch.distributed, torch.distributed.distributed_c10d):
        _override(owner, "init_process_group", backend="gloo", pg_options=None, device_id=None)
        _override(owner, "new_group", backend=None, pg_options=None, device_id=None)
        _override(owner, "barrier", device_ids=None)

        @wrap(owner, "init_process_group")
        def _(init: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
            note_backend(str(backend or "nccl").lower())
            return init(backend, *args, **kwargs)

    _override(torch.nn.parallel.DistributedDataParallel, "__init__", device_ids=None, output_device=None)
    # It runs only on GPUs. Plain batch norm does the same work on each rank.
    torch.nn.SyncBatchNorm.convert_sync_batchnorm = staticmethod(lambda module, process_group=None: module)


def _override(owner: Any, name: str, **values: Any) -> None:
    signature = inspect.signature(getattr(owner, name))

    @wrap(owner, name)
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.arguments.update({key: value for key, value in values.items() if key in signature.parameters})
        return original(*call.args, **call.kwargs)
