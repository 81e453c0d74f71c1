"""What a GPU event's name says about it. Traces record no types for kernels, so this is a heuristic."""

import re

from advisor.model.trace import MathKind, Precision

TRANSFER = r"(?i)mem(cpy|set)\b"
UPLOAD = r"Memcpy HtoD"
DOWNLOAD = r"Memcpy DtoH"
COLLECTIVE = r"(?i)(void )?(nccl|rccl|msccl)|[^<]*(all_?reduce|all_?gather|reduce_?scatter|cross_device_reduce)"

_KINDS: list[tuple[MathKind, str]] = [
    ("attention", r"fmha|flash_?(fwd|bwd|attn)|attn_(fwd|bwd)|attention|sdpa"),
    ("rnn", r"lstm|gru_|rnn"),
    ("conv", r"conv(?!ert)|fprop|dgrad|wgrad|winograd|[sh]\d*cudnn|implicit_?gemm|^igemm_|[_g]cgemm"),
    ("matmul", r"(?<!fb)gemm|gemv|^cijk_|nvjet|^bmm_|matmul|^triton_tem_.*mm"),
]
_HELPER = re.compile(r"fft|nchwtonhwc|nhwctonchw|transpose_|im2col|col2im|_helper|computeoffsets|reshape_and_cache")
# Ordered, because a name lists its wider accumulator type as well.
_PRECISIONS: list[tuple[Precision, str]] = [
    ("fp8_fp4", r"e4m3|e5m2|e2m1|fp8|fp4|float8|^cijk_\w{4}_\w{4}_[fb]8|nvjet_(sm\d+_)?[qro]"),
    ("int8", r"int8|i8i8|i8i32|s8s8|imma|_i\d+gemm"),
    ("tf32", r"tf32|tfloat32|nvjet_(sm\d+_)?sss"),
    ("half", r"f16|fp16|bfloat16|half|hgemm|h\d{3,}|hcudnn|nvjet_(sm\d+_)?[ht]|^cijk_\w{4}_\w{4}_[hb]"),
    ("tf32", r"s1688"),
    ("fp64", r"dgemm|zgemm|f64|d884|<double|^cijk_\w{4}_\w{4}_d"),
    ("fp32", r"sgemm|cgemm|scudnn|f32|fp32|float|^cijk_\w{4}_\w{4}_s"),
]


def math_kind(kernel: str) -> MathKind | None:
    name = kernel.lower()
    # CUTLASS names the operation in the first template argument. Elsewhere, arguments only mislead.
    function = re.split(r"[<(]", re.sub(r"\(anonymous namespace\)|(cutlass\w*::\w+|enable_if)<", "", name))[0]
    if "gemvx::" in name or "cublasgemv" in name:
        return "matmul"
    if _HELPER.search(function):
        return None
    return next((kind for kind, pattern in _KINDS if re.search(pattern, function)), None)


def precision(kernel: str) -> Precision:
    name = kernel.lower()
    return next((found for found, pattern in _PRECISIONS if re.search(pattern, name)), "unknown")
