"""Training that begins after many epochs, and a cycle that starts anew in each epoch."""

REPLAY = """
    import torch
    policy = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    memory = []
    for episode in range(40):
        for move in range(8):
            memory.append(torch.randn(4))
            policy(memory[-1]).argmax()
        if len(memory) > 200:
            for update in range(5):
                optimizer.zero_grad(); policy(torch.stack(memory[-9:])).square().mean().backward(); optimizer.step()
"""
CRITIC = """
    import torch
    critic, maker = torch.nn.Linear(4, 1), torch.nn.Linear(4, 4)
    first, second = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (critic, maker))
    for epoch in range(5):
        for index, noise in enumerate(torch.randn(12, 8, 4)):
            first.zero_grad(); critic(noise).mean().backward(); first.step()
            if index % 5 == 0:
                second.zero_grad(); critic(maker(noise)).mean().backward(); second.step()
"""


def test_every_run_waits_for_a_replay_buffer_to_fill(lab):
    probe = lab.probe(REPLAY)
    assert probe.evidence.survey.steps and probe.evidence.profile.trace
    fix, bench = probe.fix("needless-grad"), probe.bench()
    result = bench.check([], fix)
    assert result.passed and result.losses_after


def test_a_cycle_is_found_though_it_does_not_divide_the_epoch(lab):
    assert lab.probe(CRITIC).evidence.plan.cycle == 5
