"""One process is recorded, and replayed as one of two."""

from dataclasses import replace

import pytest

SCRIPT = """
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(512, 512), nn.Linear(512, 1)

        def forward(self, x):
            return self.head({hidden})

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = DDP(Net(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    seen = 0
    for step in range(32):
{body}
"""
COUNTED = """
        loss = model(torch.randn(4, 512)).square().mean()
        loss.backward()
        seen += 1
        {between}
        if seen % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
"""
INNER_LOOP = """
        for micro in range(3):
            model(torch.randn(4, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def probe_of(lab):
    def replayed(body, hidden="self.body(x)"):
        probe = lab.probe(SCRIPT.format(body=body, hidden=hidden)).pretending({"world_size": 2})
        live = probe.evidence.live
        loops = {key: loop.model_copy(update={"seconds": 0.005}) for key, loop in live.plan.loops.items()}
        live = replace(live, plan=live.plan.model_copy(update={"loops": loops}))
        return replace(probe, evidence=replace(probe.evidence, probed=live))

    return replayed


def test_a_counter_is_foreseen_and_the_options_are_set(probe_of):
    probe = probe_of(COUNTED.format(between=""))
    fix = probe.fix("ddp-no-sync")
    assert "with contextlib.nullcontext() if (seen + 1) % 4 == 0 else model.no_sync():" in probe.patched(fix)
    assert probe.gate(fix).passed
    assert "DDP(Net(), gradient_as_bucket_view=True)" in probe.patched(probe.fix("ddp-options"))
    assert probe.gate(probe.fix("ddp-options")).passed
    assert probe.pretending({"world_size": 1}).state("ddp-no-sync") == "not applicable"


def test_an_inner_loop_syncs_last_and_a_branch_keeps_the_search(probe_of):
    probe = probe_of(INNER_LOOP, hidden="self.body(x) if len(x) > 1 else x")
    assert "if micro == 2 else model.no_sync()" in probe.patched(probe.fix("ddp-no-sync"))
    assert "find_unused_parameters=True, gradient_as" in probe.patched(probe.fix("ddp-options"))


def test_clipping_between_updates_needs_every_exchange(probe_of):
    probe = probe_of(COUNTED.format(between="nn.utils.clip_grad_norm_(model.parameters(), 1.0)"))
    assert "between updates" in probe.findings("ddp-no-sync")[0].declined
