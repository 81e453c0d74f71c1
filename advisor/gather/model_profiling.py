"""Profiles a model on an example input, in this process, and leaves both as they were."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

from advisor.features.kineto import read_marked_traces
from advisor.features.module_times import module_times, pass_times
from advisor.model.base import AdvisorError
from advisor.model.profile import CalledModule, ModelProfile
from advisor.model.recording import Breakdown
from advisor.model.trace import TraceProfile
from advisor.probe.hooks import machine
from advisor.probe.hooks.modules import ModuleMarks
from advisor.probe.hooks.work import tensors_in

WARM_UP_STEPS = 2
PROFILED_STEPS = 2


def profile_model(model: Any, example: Any, backward: bool, steps: int) -> ModelProfile:
    if not isinstance(model, torch.nn.Module):
        raise AdvisorError(f"The model must be a torch.nn.Module, and is a {type(model).__name__}.")
    if steps < 1:
        raise AdvisorError(f"`steps` must be at least 1, and is {steps}.")
    if torch.autograd._profiler_enabled():
        raise AdvisorError("Another profiler is running, and a second one would empty it. Stop it first.")
    step = _step_of(model, example, backward)
    held = [*model.parameters(), *model.buffers(), *tensors_in(dict(example) if _is_keywords(example) else example)]
    gpus = sorted({tensor.device.index for tensor in held if tensor.is_cuda})
    with _buffers_restored(model), torch.random.fork_rng(gpus), torch.set_grad_enabled(backward):
        samples = [_milliseconds(step) for _ in range(WARM_UP_STEPS + steps)][WARM_UP_STEPS:]
        in_use = {f"cuda:{index}": torch.cuda.memory_allocated(index) for index in gpus}
        modules, trace, breakdown = _profiled(model, step, on_gpu=bool(gpus))
    added = {memory.device: memory.peak_allocated_bytes - in_use.get(memory.device, 0) for memory in trace.memory}
    on_gpus = (_bytes_on(device, held) + added.get(device, 0) for device in in_use)
    return ModelProfile(
        step_ms=median(samples),
        step_samples_ms=samples,
        peak_memory_bytes=_bytes_on("cpu", held) + added.get("host", 0),
        peak_gpu_memory_bytes=max(on_gpus, default=None),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        modules=module_times(modules, breakdown, *pass_times(breakdown, median(samples))),
        trace=trace,
    )


def _is_keywords(example: Any) -> bool:
    return isinstance(example, Mapping)


def _step_of(model: Any, example: Any, backward: bool) -> Callable[[], None]:
    keywords = example if _is_keywords(example) else {}
    arguments = () if _is_keywords(example) else example if isinstance(example, tuple) else (example,)

    def step() -> None:
        outputs = model(*arguments, **keywords)
        if not backward:
            return
        sums = [output.sum() for output in tensors_in(outputs) if output.requires_grad]
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not sums or not weights:
            raise AdvisorError("No output of the model depends on a trainable weight, so there is no backward pass.")
        torch.autograd.grad(sums, weights, allow_unused=True)  # unlike `backward`, it leaves `.grad` alone

    return step


@contextlib.contextmanager
def _buffers_restored(model: Any) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.detach().to("cpu", copy=True))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in saved:
            setattr(module, name, buffer)
            buffer.data.copy_(values)


def _milliseconds(step: Callable[[], None]) -> float:
    started = perf_counter()
    step()
    machine.synchronize()
    return 1000 * (perf_counter() - started)


def _profiled(model: Any, step: Callable[[], None], on_gpu: bool) -> tuple[list[CalledModule], TraceProfile, Breakdown]:
    marks = ModuleMarks(torch, {id(module): name for name, module in model.named_modules(prefix="model")})
    marks.active = True
    activities = [torch.profiler.ProfilerActivity.CPU, *[torch.profiler.ProfilerActivity.CUDA] * on_gpu]
    try:
        with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
            for number in range(PROFILED_STEPS):
                with torch.profiler.record_function(f"ProfilerStep#{number}"):
                    step()
                    machine.synchronize()
    finally:
        marks.remove()
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(str(path := Path(scratch, "trace.json")))
        return marks.per_step(PROFILED_STEPS), *read_marked_traces([path])


def _bytes_on(device: str, tensors: list[Any]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors if str(tensor.device) == device and not tensor.is_sparse)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
