from dataclasses import replace

RULE = "needless-checkpointing"
SCRIPT = """
    import torch
    import torch.utils.checkpoint as recompute
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    def block():
        return nn.Sequential(nn.Linear(64, 256), {middle}, nn.Linear(256, 64), nn.Tanh())

    class Net(nn.Module):
        def __init__(self, use_checkpoint):
            super().__init__()
            self.use_checkpoint = use_checkpoint
            self.first, self.a, self.b, self.c = nn.Linear(8, 64), block(), block(), block()

        def forward(self, x):
            x = checkpoint(self.a, self.first(x), use_reentrant=True)
            if self.use_checkpoint and self.training:
                x = recompute.checkpoint(self.b, x, use_reentrant=False)
            else:
                x = self.b(x)
            return recompute.checkpoint_sequential(self.c, 2, x, use_reentrant=False)

    model = Net(use_checkpoint=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(12):
        optimizer.zero_grad()
        model(torch.randn({rows}, 8)).square().mean().backward()
        optimizer.step()
"""


def with_spare_memory(probe, spare):
    """A machine of which the rule may use this much more than the job does now."""
    peak = max(each.peak_bytes for each in probe.evidence.profile.memory)
    machine = probe.evidence.environment.model_copy(update={"memory_bytes": int((peak + spare) / 0.6)})
    return replace(probe, evidence=replace(probe.evidence, environment=machine))


def test_checkpointing_is_switched_off_only_with_memory_to_spare(lab):
    probe = lab.probe(SCRIPT.format(middle="nn.GELU()", rows=512))
    spared = probe.evidence.collected("recomputation").passes[0].bytes
    assert 5 * 512 * 256 * 4 <= spared <= 8 * 512 * 256 * 4
    assert with_spare_memory(probe, spared / 2).state(RULE) == "passed"
    fix = with_spare_memory(probe, 2 * spared).fix(RULE)
    code = probe.patched(fix)
    assert "x = self.a(self.first(x))" in code and "return self.c(x)" in code and "import checkpoint" not in code
    assert "Net(use_checkpoint=False)" in code and "needs about" in fix.caveat
    assert probe.gate(fix).passed


def test_it_stays_on_for_batches_that_may_grow_and_for_batch_norm(lab):
    probe = lab.probe(SCRIPT.format(middle="nn.BatchNorm1d(256)", rows="500 + step"))
    assert "BatchNorm" in probe.findings(RULE)[0].declined
    spared = probe.evidence.collected("recomputation").passes[0].bytes
    assert "batches vary in size" in with_spare_memory(probe, 2 * spared).findings(RULE)[0].declined
