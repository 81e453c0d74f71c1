import pytest
import torch

from advisor.gather.probing import Prober
from advisor.model.base import AdvisorError
from advisor.model.job import Job
from advisor.testing import Lab, write
from cuda_scripts import SMALL, script
from harness import advisor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a preview needs a machine without a GPU"),
]

HAS_NEW_FLAGS = hasattr(torch.backends, "fp32_precision")
SCRIPT = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.cuda.set_device(0)
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    {flag}
    device = torch.device("cuda:0")
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)).cuda()
    torch.save(model.state_dict(), "model.pt")
    model.load_state_dict(torch.load("model.pt", map_location="cuda"))
    assert next(model.parameters()).is_cuda and not torch.ones(1).is_cuda
    assert torch.cuda.FloatTensor(2).device == torch.ones(1).type(torch.cuda.FloatTensor).device == device
    optimizer = torch.optim.Adam(model.parameters())
    generator = torch.Generator(device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for epoch in range(3):
        for x, y in DataLoader(TensorDataset(torch.randn(48, 8), torch.randn(48, 1)), 4):
            y.sum().item()
            x, y = x.to(device), y.cuda()
            noise = torch.randn(4, 8, device=x.device, generator=generator) + torch.zeros(4, 8).to(device)
            loss = (model(x + noise) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loss > 0:
                loss.detach().cpu().item()
            torch.cuda.synchronize()
        end.record()
        print(start.elapsed_time(end), torch.cuda.max_memory_allocated(), torch.cuda.get_device_name(0))
"""

TUNED = """
    import torch
    from torch import nn

    torch.set_float32_matmul_precision("high")
    torch.set_default_device("cuda")
    model = nn.Linear(8, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cuda")
    for step in range(20):
        x = torch.randn(4, 8, device="cpu", pin_memory=True).pin_memory().cuda(non_blocking=True)
        with torch.autocast(model.weight.device.type, dtype=torch.float16):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


@pytest.fixture(scope="module")
def probe(launcher, tmp_path_factory):
    script = SCRIPT.replace("{flag}", 'torch.backends.cudnn.conv.fp32_precision = "tf32"' * HAS_NEW_FLAGS)
    return Lab(launcher, tmp_path_factory.mktemp("preview")).probe(script)


def listed(work):
    return sorted((each.site.line, each.name, each.calls_per_step) for each in work)


def test_only_tensors_on_the_device_sync(probe):
    assert listed(probe.evidence.survey.preview.syncs) == [(26, "__bool__", 1), (27, "cpu", 1), (28, "synchronize", 1)]


def test_uploads_and_fp32_work_are_listed_by_line(probe):
    preview = probe.evidence.survey.preview
    assert listed(preview.uploads) == [(20, "cuda", 1), (20, "to", 1), (21, "to", 1)]
    assert listed(preview.fp32_math) == [(22, "linear", 2)]


def test_findings_have_patches_and_no_cost(probe):
    expected = {
        "pin-memory": "x.to(device, non_blocking=True), y.cuda(non_blocking=True)",
        "idle-accelerator": "+ torch.zeros(4, 8, device=device)\n",
        "amp": "output = model(x + noise).float()",
        "tf32": 'matmul.fp32_precision = "tf32"' if HAS_NEW_FLAGS else "allow_tf32 = True",
    }
    for rule, code in expected.items():
        (finding,) = probe.findings(rule)
        assert finding.cost.share is None
        assert finding.evidence[0].startswith("Preview")
        assert code in probe.patched(probe.fix(rule))
    together = probe.evidence.project.patched(edit for rule in expected for edit in probe.fix(rule).edits)
    assert all(code in together["train.py"].decode() for code in expected.values())


def test_a_tuned_script_gets_no_finding(lab):
    probe = lab.probe(TUNED)
    assert {probe.state(rule) for rule in ("amp", "tf32", "pin-memory", "idle-accelerator")} == {"passed"}


@pytest.mark.parametrize(
    ("trip", "corrected"),
    [
        ("x = x.cpu().clamp(-1, 1).to(device)", "x = x.clamp(-1, 1).to(device)"),
        ("x = x.cpu().mul_(2).to(device)", None),
        ("host = x.cpu().numpy(); y = host * 2; x = torch.from_numpy(y).to(device)", None),
    ],
)
def test_a_round_trip_is_found_and_mended_only_within_one_chain(lab, trip, corrected):
    probe = lab.probe(script(SMALL, before=trip, batches=12))
    (finding,) = probe.findings("idle-accelerator")
    assert "to the host and back" in finding.title
    assert corrected in probe.patched(probe.fix("idle-accelerator")) if corrected else finding.declined


MODEL = """
    import sys, threading, torch
    from torch import nn
    from torch.autograd import Variable
    from torch.utils.data import DataLoader, TensorDataset
    {guard}
    model = nn.Linear(8, 1).cuda()
    optimizer = torch.optim.RMSprop(model.parameters())
    data = torch.randn(80, 8)
    {before}
    for epoch in range(3):
        for step, (x,) in enumerate(DataLoader(TensorDataset(data), 4, {options})):
            x = x.cuda()
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            {step}
        {after}
"""


def training(guard="", before="", options="", step=(), after=""):
    """The lines of `step` begin at line 17."""
    return MODEL.format(guard=guard, before=before, options=options, step="\n            ".join(step), after=after)


WAITS = {
    "x[x > 0] = x[x.shape[0] - 1, 0]": ["syncs"],
    "x[x > 0] = 0": [],
    "data[0] = x[0]": ["syncs"],
    "x[0] = data[0]": ["uploads"],
    "x[[0, 2]]": ["uploads"],
    "x[x[:, 0].argmax()]": ["syncs"],
    "torch.tensor([loss.detach()]).sum().item()": ["syncs"],
    "torch.cuda.FloatTensor(data.numpy())": ["uploads"],
    "torch.cuda.FloatTensor(2, 2).type(x.type()).normal_()": [],
    "x.to('cpu', non_blocking=True)": [],
    "torch.cuda.current_stream().record_event().synchronize()": ["syncs"],
    "with torch.cuda.stream(torch.cuda.Stream()): x.record_stream(torch.cuda.current_stream())": [],
    "nn.functional.one_hot(x.argmax(1))": ["syncs"],
    "nn.functional.one_hot(x.argmax(1), 8)": [],
    "torch.distributions.Categorical(logits=x)": ["syncs"],
    "nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(x, [4] * 8))[1].tolist()": [],
    "nn.utils.rnn.pack_sequence([data]).to('cuda')": ["uploads"],
    "with torch.device('cuda'): torch.ones(1).item()": ["syncs"],
    "thread = threading.Thread(target=lambda: data.cuda()); thread.start(); thread.join()": ["uploads"],
    "torch.utils.checkpoint.checkpoint(lambda t: model(t).cuda().exp(), x, use_reentrant=False).sum().backward()": [],
}


def test_hidden_syncs_and_uploads_are_told_from_their_lookalikes(lab):
    preview = lab.probe(training(before="import torch.utils.checkpoint", step=WAITS)).evidence.survey.preview
    seen = {
        code: [kind for kind in ("syncs", "uploads") if any(each.site.line == line for each in getattr(preview, kind))]
        for line, code in enumerate(WAITS, 17)
    }
    assert seen == WAITS


def test_a_rollout_is_listed_and_occasional_logging_is_not(lab):
    logging = ["if step % 100 == 0: [loss.item() for _ in range(50)]"]
    probe = lab.probe(training(step=logging, after="for _ in range(40): model(x).tolist()"))
    (finding,) = probe.findings("host-sync")
    assert finding.evidence == ["train.py:18: `tolist` would wait for a GPU in a long loop between steps."]


def test_a_pinned_loader_leaves_only_the_other_uploads(lab):
    probe = lab.probe(training(options="pin_memory=True", step=["Variable(torch.ones(4)).cuda()"]))
    assert probe.findings("pin-memory")[0].evidence[1:] == ["train.py:17: `cuda`, 1 a step."]
    assert 'Variable(torch.ones(4, device="cuda"))\n' in probe.patched(probe.fix("idle-accelerator")).replace("'", '"')
    assert {probe.state(rule) for rule in ("thread-count", "allocator-churn")} == {"not applicable"}
    assert probe.state("unfused-optimizer") == "passed"  # `foreach` is the default on a GPU


@pytest.mark.parametrize(
    "where", [{"before": "data = data.cuda()"}, {"options": "collate_fn=lambda rows: [data[:4].cuda()]"}]
)
def test_batches_on_the_device_are_never_pinned(lab, where):
    probe = lab.probe(training(**where, step=["torch.ones(4).cuda()"]))
    assert probe.findings("pin-memory")[0].declined


def test_a_checkpoint_from_a_gpu_loads_onto_the_device(lab, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    torch.save(torch.ones(2), lab.folder / "saved.pt")
    loads = "assert torch.load('saved.pt').is_cuda and not torch.load('saved.pt', map_location='cpu').is_cuda"
    assert lab.probe(training(guard=loads)).evidence.job.preview


@pytest.mark.parametrize("refusal", ["sys.exit('This needs an accelerator')", "sys.exit(0)", "raise OSError('no')"])
def test_a_script_that_gives_up_in_its_own_words_is_previewed(lab, refusal):
    assert lab.probe(training(guard=f"if not torch.cuda.is_available():\n        {refusal}")).evidence.job.preview


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"before": "graph = torch.cuda.CUDAGraph()"}, "could not run it: it uses CUDA graphs"),
        ({"guard": "assert torch.cuda.device_count() == 8"}, "could not run it: it needs more of a GPU"),
        ({"before": "data.cuda(misspelt)"}, "could not run it, for the error above"),
        ({"guard": "from apex import amp"}, "It needs `apex`"),
        ({"guard": "torch.cuda.is_available()\n    raise ValueError('bad option')"}, "Fix that"),
    ],
)
def test_a_failure_says_whether_the_preview_is_to_blame(lab, parts, said):
    with pytest.raises(AdvisorError) as failure:
        lab.probe(training(**parts))
    assert said in str(failure.value).splitlines()[-1]


RANKS = """
    import os, torch, torch.distributed as dist, torch.multiprocessing as mp
    from torch import nn

    def main(rank, size):
        dist.init_process_group("{backend}", {meeting})
        torch.cuda.set_device(rank)
        net = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
        model = nn.parallel.DistributedDataParallel(net.to(rank), [rank], output_device=rank)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        dist.barrier(device_ids=[rank])
        for step in range(20):
            loss = model(torch.randn(4, 8, device=rank)).square().mean()
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach())
            assert loss.device == torch.device("cuda", rank) and size == 2 and loss.item() >= 0

    if __name__ == "__main__":
        size = torch.cuda.device_count()
        {start}
"""
OWN_MEETING = '"tcp://127.0.0.1:23456", rank=rank, world_size=size'


@pytest.mark.parametrize(
    ("backend", "meeting", "start", "ranks"),
    [
        ("nccl", "", 'main(int(os.environ["LOCAL_RANK"]), size)', 2),
        ("gloo", OWN_MEETING, "[mp.Process(target=main, args=(rank, size)).start() for rank in range(size)]", 1),
    ],
    ids=["torchrun", "processes"],
)
def test_ranks_are_previewed_over_gloo(lab, backend, meeting, start, ranks):
    probe = lab.probe(RANKS.format(backend=backend, meeting=meeting, start=start), ranks=ranks)
    assert probe.evidence.settings.world_size == 2
    assert listed(probe.evidence.survey.preview.syncs) == [(16, "item", 1)]
    assert [f.evidence for f in probe.findings("ddp-options")] == [["The backend is `gloo`."]] * (backend == "gloo")
    assert probe.state("straggler") == "not measured"


@pytest.mark.thorough
def test_spawn_over_the_device_count_gives_two_ranks(lab):
    write(lab.folder, RANKS.format(backend="nccl", meeting=OWN_MEETING, start="mp.spawn(main, (size,), size)"))
    prober = Prober(lab.launcher, Job("train.py", (), lab.folder.resolve(), lab.folder.resolve()), lambda _: None)
    scouting, _ = prober.scout()
    assert (prober.job.preview, prober.job.ranks, scouting.error) == (True, 2, None)


@pytest.mark.thorough
def test_the_commands_say_that_nothing_was_proved(tmp_path):
    write(tmp_path, training())
    said = advisor("check", "--out", "report", "train.py", cwd=tmp_path).stdout
    for text in (said, (tmp_path / "report" / "report.html").read_text(encoding="utf-8")):
        assert "Preview: " in text
        assert "No GPU gain was measured" in text
    assert "[amp]" in next(line for line in said.splitlines() if line.startswith("1. "))
    assert "A preview proves no fix" in advisor("apply", "report", cwd=tmp_path).stdout
    assert "neither times a fix" in advisor("apply", "report", "--with", "amp", cwd=tmp_path).stdout
    assert "torch.autocast" in (tmp_path / "train.py").read_text()
