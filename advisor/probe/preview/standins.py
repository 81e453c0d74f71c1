"""Answers for `torch.cuda` during a preview. They describe ordinary GPUs with nothing on them."""

import contextlib
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from types import SimpleNamespace
from typing import Any

from ..hooks.imports import wrap
from ..hooks.sites import Sites
from .placement import ON_DEVICE, is_cuda, is_placed, place

Note = Callable[[str, str], None]
"""Takes the kind, such as `syncs`, and the name of the call."""

GPU = SimpleNamespace(name="Preview", major=8, minor=0, total_memory=2**34, multi_processor_count=1)
ANSWERS: dict[str, Any] = {
    "is_initialized": True,
    "is_bf16_supported": True,
    "get_device_name": GPU.name,
    "get_device_capability": (GPU.major, GPU.minor),
    "get_device_properties": GPU,
    "mem_get_info": (GPU.total_memory, GPU.total_memory),
    "memory_summary": "",
    "memory_stats": defaultdict(int),
    **{f"{peak}memory_{kind}": 0 for peak in ("", "max_") for kind in ("allocated", "reserved", "cached")},
    **dict.fromkeys(("init", "set_stream", "empty_cache", "set_per_process_memory_fraction", "set_rng_state")),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached")),
    **dict.fromkeys(("reset_accumulated_memory_stats", "ipc_collect")),
    **dict.fromkeys(("device", "stream"), contextlib.nullcontext()),
}
TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Char", "Bool")


class Gpus:
    def __init__(self, sites: Sites) -> None:
        self.sites, self.current = sites, 0

    def count(self) -> int:
        """One for each rank. A script that starts its ranks itself mostly goes by this number, and is told two."""
        starts_ranks = _mentions(self.sites, "init_process_group") and _mentions(self.sites, r"\b(spawn|Process)\(")
        return 2 if starts_ranks and self.sites.spec.ranks == 1 else self.sites.spec.ranks

    def choose(self, device: Any) -> None:
        self.current = int(re.sub(r"\D", "", str(device)) or self.current)


class Marker(contextlib.nullcontext[None]):
    """A stream or an event. Work on the CPU is over when it returns, so there is nothing to wait for."""

    def __init__(self, note: Note) -> None:
        super().__init__()
        self.note, self.seconds = note, perf_counter()

    def record(self, *_: Any, **__: Any) -> None:
        self.seconds = perf_counter()

    def record_event(self, event: "Marker | None" = None) -> "Marker":
        event = event or Marker(self.note)
        event.record()
        return event

    def elapsed_time(self, end: "Marker") -> float:
        return 1000 * (end.seconds - self.seconds)

    def synchronize(self) -> None:
        self.note("syncs", "synchronize")

    def query(self, *_: Any, **__: Any) -> bool:
        return True

    wait = wait_stream = wait_event = query


def missed_gpu(sites: Sites) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and _mentions(sites, "(?i)cuda|nccl|gpu|accelerator") and not torch.cuda.is_available())


def install(torch: Any, sites: Sites, note: Note) -> Gpus:
    def for_the_user(name: str, answer: Callable[..., Any], owner: Any = torch.cuda) -> None:
        # Libraries, torch and the probe keep hearing the truth, so that they stay on their CPU paths.
        original = getattr(owner, name, None)
        if isinstance(original, type):
            return setattr(owner, name, _class_for_the_user(original, sites, answer))

        def either(*args: Any, **kwargs: Any) -> Any:
            if original is None or sites.user_file(sys._getframe(1).f_code.co_filename):
                return answer(*args, *kwargs.values())
            return original(*args, **kwargs)

        return setattr(owner, name, either)

    gpus = Gpus(sites)
    for name, value in ANSWERS.items():
        for_the_user(name, lambda *_, value=value: value)
    for name in ("Stream", "Event", "current_stream", "default_stream"):
        for_the_user(name, lambda *_: Marker(note))
    for name in ("range_push", "range_pop", "mark", "range"):
        for_the_user(name, lambda *_: contextlib.nullcontext(), torch.cuda.nvtx)
    for_the_user("get_rng_state", lambda *_: torch.get_rng_state())
    for_the_user("is_nccl_available", lambda: True, torch.distributed)
    for_the_user("set_device", gpus.choose)
    for_the_user("current_device", lambda: gpus.current)
    for owner in filter(None, (torch.cuda, accelerator := getattr(torch, "accelerator", None))):
        for_the_user("is_available", lambda: True, owner)
        for_the_user("device_count", gpus.count, owner)
        for_the_user("synchronize", lambda *_: note("syncs", "synchronize"), owner)
    if accelerator:
        for_the_user("current_accelerator", lambda *_: torch.device("cuda"), accelerator)
        for_the_user("set_device_index", gpus.choose, accelerator)
        for_the_user("current_device_index", lambda: gpus.current, accelerator)
    for name in TENSOR_TYPES:
        setattr(torch.cuda, f"{name}Tensor", _tensor_type(torch, f"{name}Tensor", note))
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Generator = _generator_type(torch.Generator)

    @wrap(torch, "load")
    def _(load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        def restore(storage: Any, saved_on: str) -> Any:
            target = map_location.get(saved_on) if isinstance(map_location, dict) else map_location
            if is_cuda(target or saved_on):
                setattr(storage, ON_DEVICE, True)
            return storage

        return load(f, map_location if str(map_location) in ("cpu", "meta") else restore, *args, **kwargs)

    @wrap(torch, "compile")
    def _(compile: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(torch.compiler, "set_stance"):  # code compiled for the CPU would say nothing about a GPU
            torch.compiler.set_stance("force_eager")
        return compile(*args, **kwargs)

    return gpus


def _mentions(sites: Sites, pattern: str) -> bool:
    """Whether any of the user's code that has been loaded matches."""
    code = (path for path, own in list(sites.files.items()) if own and own.endswith((".py", ".ipynb")))
    return any(_file_mentions(path, pattern) for path in code)


@functools.cache
def _file_mentions(path: str, pattern: str) -> bool:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return bool(re.search(pattern, file.read()))
    return False


def _class_for_the_user(original: type, sites: Sites, answer: Callable[[], Any]) -> type:
    """It stays a class, because libraries derive from these and name them in annotations."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return answer() if sites.user_file(sys._getframe(1).f_code.co_filename) else original(*args, **kwargs)

    return type(original.__name__, (original,), {"__new__": new})


def _tensor_type(torch: Any, name: str, note: Note) -> type:
    on_cpu = getattr(torch, name)

    class OnDevice(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            if not all(isinstance(arg, int | torch.Size | torch.Tensor) for arg in args):
                note("uploads", name)
            return place(on_cpu(*args).clone())

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, on_cpu) and is_placed(value)

    return OnDevice(name, (), {"dtype": on_cpu.dtype, "is_cuda": True})


def _generator_type(original: Any) -> type:
    class OnCpu(type(original)):  # type: ignore[misc]
        def __call__(cls, device: Any = None) -> Any:
            return original()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

    return OnCpu("Generator", (), {})
