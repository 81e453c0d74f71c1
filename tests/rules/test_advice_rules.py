"""legacy-api, slow-housekeeping, memory-growth and data-parallel."""

SCRIPT = """
    import torch
    from torch import nn
    from torch.autograd import Variable
    torch.set_num_threads(1)
    model = {model}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    history, recent = [], []
    for step in range(60):
        optimizer.zero_grad({zero})
        loss = model({batch}).square().mean()
        loss.backward()
        optimizer.step()
        {tail}
"""
RULES = ("legacy-api", "slow-housekeeping", "memory-growth", "data-parallel")


def script(model="nn.Linear(1024, 1024)", zero="", batch="torch.randn(1, 1024)", tail="history.append(loss.item())"):
    return SCRIPT.format(model=model, zero=zero, batch=batch, tail=tail)


def test_a_plain_script_has_no_finding(lab):
    probe = lab.probe(script())
    assert not [finding for rule in RULES for finding in probe.findings(rule)]


def test_old_forms(lab):
    wrapped = "nn.DataParallel(nn.Linear(1024, 1024))"
    probe = lab.probe(script(wrapped, "set_to_none=False", "Variable(torch.randn(1, 1024), volatile=True)"))
    assert probe.findings("data-parallel")[0].line == 5
    assert "volatile" in probe.findings("legacy-api")[-1].title
    assert "optimizer.zero_grad()" in probe.proven("legacy-api")


def test_saving_and_keeping_everything(lab):
    tail = "recent = []\n        recent.append(loss)\n        history.append(torch.ones(1_500_000))"
    probe = lab.probe(script(tail=f"{tail}\n        torch.save([model.state_dict(), history[-1]], 'last.pt')"))
    assert [(finding.line, finding.title) for finding in probe.findings("slow-housekeeping")] == [
        (16, "Saving holds training up")
    ]
    (growth,) = probe.findings("memory-growth")
    assert growth.line == 15
    assert "`history`" in growth.evidence[1] and len(growth.evidence) == 2


def test_a_block_that_runs_too_seldom_to_be_traced(lab):
    tail = "if step % 15 == 14:\n            torch.save(snapshot, 'last.pt')"
    slow = "class Slow:\n        def __reduce__(self): return time.sleep(0.1) or (int, ())\n    snapshot = Slow()"
    text = script("nn.Linear(4, 4)", batch="torch.randn(1, 4)", tail=tail)
    (finding,) = lab.probe(text.replace("history, recent = [], []", f"import time\n    {slow}")).findings(
        "slow-housekeeping"
    )
    assert (finding.line, finding.title) == (16, "Saving holds training up")
    assert "every 15 steps" in finding.evidence[0]
