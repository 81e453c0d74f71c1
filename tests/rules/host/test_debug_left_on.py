from advisor.model.recording import Gpu

SCRIPT = """
    import argparse
    import os

    import torch
    from torch import autograd, nn

    parser = argparse.ArgumentParser()
    parser.add_argument("--debug", action="store_true")
    args = parser.parse_args()
    {setup}
    model = nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(20):
        optimizer.zero_grad()
        with {context}:
            {loss}.mean().backward()
        optimizer.step()
"""


def script(setup="", context="torch.enable_grad()", loss="model(torch.randn(4, 8)).square()"):
    return SCRIPT.format(setup=setup, context=context, loss=loss)


def test_anomaly_mode_is_turned_off_in_each_spelling(lab):
    setup = "import settings\n    CHECK = True\n    if CHECK:\n        autograd.set_detect_anomaly(True)"
    settings = "from torch.autograd import set_detect_anomaly as watch\n\nwatch(True)\nSEED = 0\n"
    probe = lab.probe(script(setup, "autograd.detect_anomaly()"), settings_py=settings)
    assert "watch" not in probe.patched(probe.fix("debug-left-on"), "settings.py")
    patched = probe.proven("debug-left-on")
    assert "CHECK = False" in patched and "with autograd.set_detect_anomaly(False):" in patched


def test_a_flag_on_the_command_line_is_the_users_wish(lab):
    probe = lab.probe(script("autograd.set_detect_anomaly(args.debug)"), arguments=["--debug"])
    assert "leave out `--debug`" in probe.findings("debug-left-on")[0].declined


def test_launch_blocking_costs_on_a_gpu_only(lab):
    probe = lab.probe(script("os.environ['CUDA_LAUNCH_BLOCKING'] = '1'\n    autograd.set_detect_anomaly(args.debug)"))
    assert probe.state("debug-left-on") == "passed"
    gpu = probe.pretending({"gpu": Gpu(name="A100", capability=(8, 0), bytes=1 << 35)})
    assert "BLOCKING" not in gpu.patched(gpu.fix("debug-left-on"))


def test_distributions_and_a_profiler(lab):
    loss = "torch.distributions.Normal(model(torch.randn(4, 8)), 1.0).log_prob(torch.ones(4, 2)).neg()"
    probe = lab.probe(script("torch.profiler.profile().start()", loss=loss))
    assert [bool(finding.advice) for finding in probe.findings("debug-left-on")] == [False, True]
    assert "1.0, validate_args=False)" in probe.patched(probe.fix("debug-left-on"))


def test_distributions_that_only_rollouts_build(lab):
    probe = lab.probe("""
        import torch
        policy = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
        for episode in range(6):
            for move in range(60):
                with torch.no_grad():
                    odds = policy(torch.ones(4)).softmax(0)
                action = torch.distributions.Categorical(odds).sample()
            for update in range(4):
                optimizer.zero_grad(); policy(torch.randn(8, 4)).square().mean().backward(); optimizer.step()
    """)
    assert "Categorical(odds, validate_args=False)" in probe.proven("debug-left-on")
