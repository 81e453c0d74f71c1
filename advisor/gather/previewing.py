"""Reads from a failed run whether it calls for a preview, and why a preview could not run."""

import re

from advisor.model.scouting import Outcome

NOTE = (
    "This is a preview. The script asks for a GPU and this machine has none, so it ran on the CPU while "
    "we tracked what would be on the device. Times are the CPU's, and no GPU gain was measured."
)
NO_GPU = re.compile(
    "no NVIDIA driver|not compiled with CUDA|No CUDA GPUs|No HIP GPUs|CUDA driver version is insufficient|"
    r"cuda\.is_available\(\)|dummy base class|no attribute '_cuda_|torch\.cuda\.\w+Tensor not available|"
    "Cannot access accelerator device|without ATen_cuda|have NCCL built in|NCCL is only supported with GPUs|"
    "No supported gpu backend|CUDAAccelerator` can not run|support bf16/gpu|tf32 requires Ampere"
)
GAVE_UP = re.compile(r"called exit|\b(raise|assert)\b|ZeroDivisionError")
ABOUT_GPUS = re.compile(r"(?<![a-z])(cuda|gpus?|nccl|nvml|nvidia)(?![a-z])", re.IGNORECASE)
GPU_PACKAGES = "apex|cupy|pycuda|triton|flash_attn|xformers|bitsandbytes|deepspeed|transformer_engine|nvidia|pynvml"
MISSING_PACKAGE = re.compile(rf"No module named '({GPU_PACKAGES})[.']")
BEYOND_A_PREVIEW = {
    r"CUDAGraph|cuda[/\\]graphs\.py|capturable=True": "it uses CUDA graphs",
    r"cpp_extension\.py|CUDA_HOME|must be a CUDA tensor|is_cuda\(\)|from the 'CPU' backend": "it needs a CUDA kernel",
    rf"-packages[/\\]({GPU_PACKAGES})[/\\]": "it uses `{}`, which needs a real GPU",
    r"distributed[/\\]fsdp|FSDP": "it shards the model with FSDP",
    "SyncBatchNorm": "it builds `SyncBatchNorm` layers, which run only on GPUs",
    r"not implemented for '(Half|BFloat16)'": "one of its operators has no half-precision form on the CPU",
}
ELSEWHERE = "Check it on a machine with a GPU, or record a trace there for `advisor trace`."


def lacked_a_gpu(run: Outcome) -> bool:
    return bool(NO_GPU.search(_ending(run.error or "")))


def may_have_lacked_a_gpu(run: Outcome) -> bool:
    """It ended early or gave up in words that we do not know. Only a preview can show whether a GPU would help."""
    return run.missed_gpu and (not run.error or bool(GAVE_UP.search(_last_frame(run.error))))


def missing_package(traceback: str) -> str | None:
    found = MISSING_PACKAGE.search(_ending(traceback))
    return found and f"It needs `{found[1]}`, a package for GPUs that a preview cannot stand in for. {ELSEWHERE}"


def why_it_failed(traceback: str, before: str | None) -> str | None:
    """None where the script fails as it did `before` the preview, for a reason that has nothing to do with a GPU."""
    start = "The script asks for a GPU and this machine has none. A preview on the CPU could not run it"
    for pattern, reason in BEYOND_A_PREVIEW.items():
        if found := re.search(pattern, _last_frame(traceback)):
            return f"{start}: {reason.format(*found.groups())}. {ELSEWHERE}"
    message = _ending(traceback)
    # A line of code that merely calls `.cuda()` may have any bug.
    said = [line for line in message.splitlines() if not line.startswith(" ") or line.lstrip().startswith("assert")]
    if NO_GPU.search(message) or any(map(ABOUT_GPUS.search, said)):
        return f"{start}: it needs more of a GPU than the preview can stand in for. {ELSEWHERE}"
    if message == _ending(before or ""):
        return None
    return f"{start}, for the error above. If the script does not fail like this on a GPU, check it there."


def _last_frame(traceback: str) -> str:
    return traceback.rpartition("\n  File ")[2]


def _ending(traceback: str) -> str:
    """The last frame's code and the error, without the file's name."""
    _, frame, rest = traceback.strip().rpartition("\n  File ")
    return rest.partition("\n")[2] if frame else rest
