"""The reader against what the installed torch writes on a CPU."""

from itertools import pairwise

import torch
from pytest import approx
from torch.profiler import ProfilerActivity, profile, record_function, schedule, tensorboard_trace_handler
from torch.utils.data import DataLoader, TensorDataset

from advisor.features.kineto import read_traces
from advisor.features.kineto.attribution import Attribution
from advisor.features.kineto.events import load_events
from advisor.features.kineto.steps import find_steps


def train(folder, cycles=1, **options):
    first, second = torch.nn.Linear(8, 8), torch.nn.Tanh()
    optimizer = torch.optim.SGD(first.parameters(), lr=0.1)
    batches = iter(DataLoader(TensorDataset(torch.randn(64, 8)), batch_size=4))
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=1, warmup=1, active=3, repeat=cycles),
        on_trace_ready=tensorboard_trace_handler(str(folder), use_gzip=True),
        **options,
    ) as profiler:
        for _ in range(5 * cycles):
            with record_function("advisor.line train.py:3"), record_function("advisor.line data/load.py:7"):
                (batch,) = next(batches)
            with record_function("advisor.module net.first"):
                hidden = first(batch)
            with record_function("advisor.module net.second"):
                output = second(hidden)
            output.sum().backward()
            optimizer.step()
            profiler.step()


def test_cpu_trace(tmp_path):
    train(tmp_path, profile_memory=True, record_shapes=True, with_stack=True)
    found = read_traces([tmp_path])
    assert (found.steps, found.optimizer, str(found.loader_site)) == (3, "SGD", "data/load.py:7")
    assert 0 < found.loader_wait_share < 1
    assert (found.gpu, found.gpu_busy_share, found.device, found.communication) == (None, None, None, None)
    assert [memory.device for memory in found.memory] == ["host"]
    operators = {operator.name: operator for operator in found.operators}
    assert (operators["aten::addmm"].calls, operators["aten::addmm"].device_ms) == (1, None)
    assert not [name for name in operators if name.startswith(("advisor.", "ProfilerStep"))]
    assert sum(operator.host_self_ms for operator in found.operators) < found.step_ms
    assert sum(operator.share for operator in found.operators) == approx(1, abs=0.1)
    assert {span.kind for span in found.timeline.host} == {"loader", "operator", "optimizer"}
    assert all(one.start_ms + one.ms <= other.start_ms + 1e-5 for one, other in pairwise(found.timeline.host))


def test_backward_work_belongs_to_the_forward_module(tmp_path):
    train(tmp_path)
    events = load_events(next(tmp_path.iterdir()))
    attribution = Attribution(events, find_steps(events))
    for operator, module in {"aten::mm": "net.first", "aten::tanh_backward": "net.second"}.items():
        assert {events.modules.names[row] for row in attribution.modules(events.operators.only(operator))} == {module}


def test_latest_cycle_of_a_log_folder_is_read(tmp_path):
    train(tmp_path / "run", cycles=2)
    found = read_traces([tmp_path])
    assert (found.steps, found.ranks) == (3, [])
    assert max(path.name for path in (tmp_path / "run").iterdir()) in found.notes[-1]


def test_the_passes_in_a_closure_are_not_the_optimizers_time(tmp_path):
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with torch.profiler.profile() as profiler, torch.profiler.record_function("ProfilerStep#0"):
        optimizer.step(lambda: weight.exp().sum().backward())
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    kinds = [span.kind for span in read_traces([tmp_path / "trace.json"]).timeline.host]
    assert "operator" in kinds[: kinds.index("optimizer")]
