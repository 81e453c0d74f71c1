"""The reader against small traces whose answers can be worked out by hand."""

import gzip
import json
import random

import pytest
from pytest import approx

from advisor.features.kineto import decode, events, kernel_names, read_traces
from advisor.features.kineto.frames import user_place
from advisor.model.base import AdvisorError

SGEMM = "ampere_sgemm_128x64_nn"


def event(category, name, start_ms, end_ms, thread=1, **args):
    times = {"ts": start_ms * 1000, "dur": (end_ms - start_ms) * 1000}
    return {"ph": "X", "cat": category, "name": name, "tid": thread, **times, "args": args}


def mark(name, start_ms, end_ms, thread=1):
    return event("user_annotation", name, start_ms, end_ms, thread)


def launch(name, at_ms, start_ms, end_ms, thread=1):
    link = round(at_ms * 1000)
    return [
        event("cuda_runtime", "cudaLaunchKernel", at_ms, at_ms, thread, correlation=link),
        event("kernel", name, start_ms, end_ms, correlation=link),
    ]


def item(start_ms, end_ms):
    return [
        event("cpu_op", "aten::item", start_ms, end_ms),
        event("cpu_op", "aten::_local_scalar_dense", start_ms, end_ms),
        event("cuda_runtime", "cudaMemcpyAsync", start_ms, end_ms - 1, correlation=10**6),
        event("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", end_ms - 2, end_ms - 1, correlation=10**6, bytes=4),
        event("cuda_runtime", "cudaStreamSynchronize", end_ms - 1, end_ms),
    ]


STEP = mark("ProfilerStep#1", 0, 100)
LOOP = [
    STEP,
    mark("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 20),
    *launch(SGEMM, 22, 25, 38),
    mark("advisor.line train.py:5", 29, 41),
    mark("advisor.line log.py:9", 30, 40),
    *item(30, 40),
    *launch(SGEMM, 70, 70, 100),
    event("cuda_runtime", "cudaDeviceSynchronize", 99, 100),
]


def write(path, trace_events, **header):
    path.write_text(json.dumps({"traceEvents": trace_events, **header}))
    return path


@pytest.fixture
def read(tmp_path):
    return lambda trace_events, **header: read_traces([write(tmp_path / "trace.json", trace_events, **header)])


def test_gaps_have_causes(read):
    found = read(LOOP)
    assert (found.gpu_busy_share, found.loader_wait_share) == (approx(0.44), approx(0.2))
    idle = found.gpu.idle
    assert (idle.loader_ms, idle.sync_ms, idle.launch_ms, idle.other_ms) == (20, 10, 22, 4)


def test_copy_and_its_sync_are_one_wait_on_the_innermost_line(read):
    (call,) = read(LOOP).gpu.blocking_calls
    assert (str(call.site), call.operator, call.kind, call.call) == (
        "log.py:9",
        "aten::item",
        "read",
        "cudaMemcpyAsync",
    )
    assert (call.calls, call.blocked_ms, call.idle_after_ms) == (1, 10, 10)


def test_blocked_time_is_no_saving_on_a_busy_gpu(read):
    (call,) = read([STEP, *launch(SGEMM, 0, 0, 58), *item(5, 60), *launch(SGEMM, 61, 61, 100)]).gpu.blocking_calls
    assert (call.blocked_ms, call.idle_after_ms) == (55, 1)


def test_item_on_a_host_tensor_and_a_pinned_upload_do_not_block(read):
    gpu = read(
        [
            STEP,
            event("cpu_op", "aten::item", 1, 2),
            event("cuda_runtime", "cudaMemcpyAsync", 3, 4, correlation=1),
            event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 4, 9, correlation=1, bytes=64),
        ]
    ).gpu
    assert (gpu.blocking_calls, gpu.pinned_upload_ms, gpu.pageable_upload_ms, gpu.idle.loader_ms) == ([], 5, 0, None)


def test_sync_inside_the_optimizer_is_marked(read):
    found = read([STEP, mark("Optimizer.step#Adam.step", 10, 50), *item(20, 30)])
    assert found.gpu.blocking_calls[0].in_optimizer


def test_backward_thread_is_traced_to_module_and_line(read):
    sequence = {"Sequence number": 7}
    gpu = read(
        [
            STEP,
            mark("advisor.module head", 1, 10),
            event("cpu_op", "aten::mm", 2, 9, **sequence),
            *launch(SGEMM, 3, 3, 8),
            mark("advisor.line train.py:12", 20, 60),
            event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 21, 50, thread=2, **sequence),
            *launch(SGEMM, 22, 22, 32, thread=2),
            event("cuda_runtime", "cudaStreamSynchronize", 25, 32, thread=2),
        ]
    ).gpu
    assert [(module.name, module.fp32_ms) for module in gpu.modules] == [("head", 15)]
    assert str(gpu.blocking_calls[0].site) == "train.py:12"


@pytest.mark.parametrize(
    ("operators", "kind", "backend"),
    [
        (["aten::lstm", "aten::_cudnn_rnn"], "rnn", "library"),
        (["aten::lstm", "aten::addmm"], "rnn", "native"),
        (["aten::conv2d", "aten::cudnn_convolution"], "conv", "library"),
        (["aten::conv2d", "aten::_slow_conv2d_forward"], "conv", "native"),
    ],
)
def test_operator_tells_what_a_gemm_is_for(read, operators, kind, backend):
    gpu = read([STEP, *(event("cpu_op", name, 1, 9) for name in operators), *launch(SGEMM, 2, 3, 8)]).gpu
    assert (gpu.math[0].kind, getattr(gpu.backends, kind)) == (kind, backend)


@pytest.mark.parametrize(
    ("name", "kind", "precision"),
    [
        ("void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_256x64_16x4_tn>(Params)", "matmul", "tf32"),
        ("turing_fp16_s1688gemm_fp16_128x128_ldg8_f2f_tn", "matmul", "half"),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", "matmul", "half"),
        ("sm80_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32_nhwckrsc", "conv", "tf32"),
        ("nvjet_tst_64x64_64x16_2x1", "matmul", "half"),
        ("Cijk_Alik_Bljk_SB_Bias_MT64x16x32", "matmul", "fp32"),
        ("fmha_cutlassF_f32_aligned_64x64_rf_sm80(Params)", "attention", "fp32"),
        ("void fbgemm_gpu::permute_kernel<float>(float*)", None, "fp32"),
    ],
)
def test_kernel_names(name, kind, precision):
    assert (kernel_names.math_kind(name), kernel_names.precision(name)) == (kind, precision)


def test_user_frames():
    stack = "/env/lib/python3.9/site-packages/x/y.py(3): f;torch/nn/a.py(4): g;logging/__init__.py(1): h;a/b.py(8): i"
    assert user_place(stack) == "a/b.py:8"
    assert user_place("<string>(1): <module>") is None


def test_overlap_and_straggler(tmp_path):
    for rank, ready in enumerate([10, 50, 12]):
        trace = [
            STEP,
            mark("enumerate(DataLoader)#", 0, ready),
            *launch("ncclKernel_AllReduce", ready, ready, 60),
            *launch(SGEMM, 55, 55, 90),
        ]
        write(tmp_path / f"{rank}.json", trace, distributedInfo={"rank": rank, "world_size": 3})
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    found = read_traces([tmp_path])
    assert (found.rank, found.straggler.rank, found.straggler.phase, found.straggler.wait_ms) == (1, 1, "loader", 39)
    assert (found.communication.exposed_ms, found.communication.overlap_share) == (5, 0.5)


def test_two_optimizers_and_a_subclass_make_one_step(read):
    updates = [("Adam", 1, 4), ("SGD", 5, 10), ("SGD", 6, 9)]
    found = read([mark(f"Optimizer.step#{name}.step", at + a, at + b) for at in (0, 10) for name, a, b in updates])
    assert (found.steps, found.step_source) == (2, "Optimizer.step")


def test_timeline_is_small_and_keeps_busy_time(read):
    kernels = [part for index in range(5000) for part in launch("k", index / 50, index / 50, index / 50 + 0.002)]
    device = read([STEP, *kernels]).timeline.device
    assert len(device) <= 130
    assert (sum(span.ms for span in device), sum(span.count for span in device)) == (approx(10), 5000)


def test_any_part_of_a_trace_can_be_missing(read):
    draw = random.Random(0)
    for _ in range(200):
        part = draw.sample(LOOP, draw.randint(3, len(LOOP)))
        assert "NaN" not in json.dumps(read(part).model_dump())


def test_pieces_give_the_same_as_the_whole(read, monkeypatch):
    # Text that looks like the start of an event, in a name and among arguments.
    trace = [*LOOP, event("cpu_op", 'a},{"ph', 1, 2, inputs=[{"name": 1}, {"name": 2}])] * 5
    footer = {"deviceProperties": [{"id": 0, "name": "A"}, {"id": 1, "name": "B"}]}
    whole = read(trace, **footer)
    assert whole.device.name == "A"
    for size in range(300, 900, 13):
        monkeypatch.setattr(decode, "BLOCK_BYTES", size)
        assert read(trace, **footer) == whole


def test_gzip_and_a_bare_list(read, tmp_path):
    path = tmp_path / "list.json.gz"
    path.write_bytes(gzip.compress(json.dumps(LOOP).encode()))
    assert read_traces([path]) == read(LOOP)


@pytest.mark.parametrize("flaw", [b'"a\x01\nb", "x": N/A', b'"N/A\xff"', rb'"C:\users\me"', b'"a", "x": -nan'])
def test_invalid_json_of_older_torch_is_mended(tmp_path, flaw):
    path = write(tmp_path / "old.json", [STEP, event("cpu_op", "FLAW", 1, 2)])
    path.write_bytes(path.read_bytes().replace(b'"FLAW"', flaw))
    assert len(read_traces([path]).operators) == 1


WHOLE = json.dumps({"traceEvents": LOOP}).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"\x89PNG", "it is not JSON"),
        (b'{"lr": 0.1}', 'no "traceEvents"'),
        (b"[1, 2]", "another form"),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc"}]}', "no PyTorch operators"),
        (WHOLE[:200], "is truncated"),
        (WHOLE[:-2], "is truncated"),
        (gzip.compress(WHOLE, mtime=0)[:-20], "is truncated"),
        (b"\x1f\x8b" + bytes(30), "damaged gzip"),
        (WHOLE.replace(b'"tid"', b"?", 1), "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, content, message):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    with pytest.raises(AdvisorError, match=rf"bad\.json.*{message}"):
        read_traces([path])


def test_missing_file_and_empty_folder(tmp_path):
    with pytest.raises(AdvisorError, match="does not exist"):
        read_traces([tmp_path / "nothing.json"])
    with pytest.raises(AdvisorError, match="Found no"):
        read_traces([tmp_path])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("module", "limit"), [(decode, "MAX_TRACE_BYTES"), (events, "MAX_EVENTS")])
def test_limits(tmp_path, monkeypatch, module, limit, pack):
    monkeypatch.setattr(module, limit, 5)
    path = tmp_path / "large.json"
    path.write_bytes(pack(WHOLE))
    with pytest.raises(AdvisorError, match=r"past the limit.*fewer steps"):
        read_traces([path])


@pytest.mark.parametrize(("caller", "line"), [({"CallFrom": "train.py:17"}, 17), ({}, 10)])
def test_stacks_give_the_calling_line_or_else_the_function(read, caller, line):
    stack = [
        event("python_function", "train.py(10): step", 1, 90),
        event("python_function", "<built-in method item of Tensor object at 0x1>", 19, 31, **caller),
    ]
    found = read([STEP, *stack, *item(20, 30)])
    assert str(found.gpu.blocking_calls[0].site) == f"train.py:{line}"
    assert any("not the line" in note for note in found.notes) == (not caller)
