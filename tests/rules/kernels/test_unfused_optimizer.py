SCRIPT = """
    import torch
    from torch import nn, optim

    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(12)])
    optimizer = {optimizer}
    for step in range(30):
        optimizer.zero_grad()
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
    {tail}
"""


def test_adam_is_fused(lab):
    probe = lab.probe(SCRIPT.format(optimizer="optim.Adam(model.parameters(), lr=1e-3)", tail=""))
    assert [(finding.file, finding.line) for finding in probe.findings("unfused-optimizer")] == [("train.py", 5)]
    assert not probe.fix("unfused-optimizer").replaces
    assert "lr=1e-3, fused=True)" in probe.proven("unfused-optimizer")


def test_rmsprop_has_no_fused_form(lab):
    probe = lab.probe(SCRIPT.format(optimizer="optim.RMSprop(model.parameters(), lr=1e-4)", tail=""))
    assert "foreach=True" in probe.patched(probe.fix("unfused-optimizer"))


def test_a_resume_branch_that_did_not_run_rules_out_channels_last(lab):
    tail = "if step < 0: optimizer.load_state_dict(torch.load('state.pt'))"
    probe = lab.probe(SCRIPT.format(optimizer="optim.AdamW(model.parameters())", tail=tail))
    assert probe.fix("unfused-optimizer").replaces == ("channels-last",)
