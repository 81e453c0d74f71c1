"""Answers for `torch.cuda` during a preview. They describe one ordinary GPU with nothing on it."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from types import SimpleNamespace
from typing import Any

from .imports import wrap
from .sites import Sites

GPU = SimpleNamespace(name="Preview", major=8, minor=0, total_memory=2**34, multi_processor_count=1)
ANSWERS: dict[str, Any] = {
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": GPU.name,
    "get_device_capability": (GPU.major, GPU.minor),
    "get_device_properties": GPU,
    "mem_get_info": (GPU.total_memory, GPU.total_memory),
    "memory_summary": "",
    "memory_stats": defaultdict(int),
    **{f"{peak}memory_{kind}": 0 for peak in ("", "max_") for kind in ("allocated", "reserved", "cached")},
    **dict.fromkeys(("init", "set_device", "empty_cache", "set_per_process_memory_fraction", "set_rng_state")),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated")),
    **dict.fromkeys(("device", "stream"), contextlib.nullcontext()),
}
TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Char", "Bool")


class Marker:
    """A stream or an event. Work on the CPU is over when it returns, so there is nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.seconds = perf_counter()

    def record(self, *_: Any) -> None:
        self.seconds = perf_counter()

    def elapsed_time(self, end: "Marker") -> float:
        return 1000 * (end.seconds - self.seconds)

    def query(self, *_: Any) -> bool:
        return True

    synchronize = wait = wait_stream = wait_event = query


def install(torch: Any, sites: Sites, place: Callable[[Any], Any], on_sync: Callable[[], None]) -> None:
    """`place` marks the tensors in a value as being on the device."""

    def for_the_user(name: str, answer: Callable[[], Any], owner: Any = torch.cuda) -> None:
        # Libraries, torch and the probe keep hearing the truth, so that they stay on their CPU paths.
        original = getattr(owner, name, None)
        if isinstance(original, type):
            return setattr(owner, name, _class_for_the_user(original, sites, answer))

        def either(*args: Any, **kwargs: Any) -> Any:
            if original is None or sites.user_file(sys._getframe(1).f_code.co_filename):
                return answer()
            return original(*args, **kwargs)

        return setattr(owner, name, either)

    for name, value in ANSWERS.items():
        for_the_user(name, lambda value=value: value)  # type: ignore[misc]
    for name in ("Stream", "Event", "current_stream", "default_stream"):
        for_the_user(name, Marker)
    for_the_user("synchronize", on_sync)
    for_the_user("get_rng_state", torch.get_rng_state)
    if accelerator := getattr(torch, "accelerator", None):
        for_the_user("is_available", lambda: True, accelerator)
        for_the_user("device_count", lambda: 1, accelerator)
        for_the_user("current_accelerator", lambda: torch.device("cuda"), accelerator)
        for_the_user("synchronize", on_sync, accelerator)
    for name in TENSOR_TYPES:
        setattr(torch.cuda, f"{name}Tensor", _tensor_type(getattr(torch, f"{name}Tensor"), place))
    torch.Generator = _generator_type(torch.Generator)

    @wrap(torch, "load")
    def _(load: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        loaded = load(file, "cpu", *args, **kwargs)
        return place(loaded) if "cuda" in str(map_location) else loaded

    @wrap(torch, "compile")
    def _(compile: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(torch.compiler, "set_stance"):  # code compiled for the CPU would say nothing about a GPU
            torch.compiler.set_stance("force_eager")
        return compile(*args, **kwargs)


def _class_for_the_user(original: type, sites: Sites, answer: Callable[[], Any]) -> type:
    """It stays a class, because libraries derive from these and name them in annotations."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return answer() if sites.user_file(sys._getframe(1).f_code.co_filename) else original(*args, **kwargs)

    return type(original.__name__, (original,), {"__new__": new})


def _tensor_type(on_cpu: Any, place: Callable[[Any], Any]) -> type:
    def new(cls: type, *args: Any) -> Any:
        return place(on_cpu(*args).clone())

    return type(on_cpu.__name__, (), {"__new__": new, "dtype": on_cpu.dtype, "is_cuda": True})


def _generator_type(original: Any) -> type:
    class OnCpu(type(original)):  # type: ignore[misc]
        def __call__(cls, device: Any = None) -> Any:
            return original()

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

    return OnCpu("Generator", (), {})
