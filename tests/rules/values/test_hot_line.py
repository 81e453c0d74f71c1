from dataclasses import replace

from advisor.analysis.line_costs import share_between_steps
from advisor.engine.discovery import choose
from advisor.engine.outcomes import diagnose
from advisor_rules.values import hot_line

SCRIPT = """
    import gc, time
    import torch

    net = torch.nn.Linear(4, 4)
    for step in range(12):
        time.sleep(0.15)
        gc.collect()
        net(torch.randn(2, 4)).sum().backward()
"""


def test_a_hot_line_is_shown_unless_another_rule_explains_it(lab):
    findings = diagnose(choose(["hot-line", "forced-cleanup"], []), lab.probe(SCRIPT).evidence).findings
    assert sorted((each.rule, each.line) for each in findings) == [("forced-cleanup", 7), ("hot-line", 6)]


EPOCHS = """
    import time, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(3):
        for step in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        print(epoch)
"""


def test_time_between_steps_that_no_line_took_is_booked_to_none(lab):
    evidence = lab.probe(EPOCHS).evidence
    noisy = replace(evidence.live, plan=evidence.plan.model_copy(update={"epoch_seconds": 5}))
    assert not diagnose(choose(["hot-line"], []), replace(evidence, probed=noisy)).findings


def test_a_slower_second_training_is_not_taken_for_time_between_steps(lab):
    slow = EPOCHS.replace("optimizer.step()", "optimizer.step(); time.sleep(0.1)").replace(
        "print(epoch)", "time.sleep(0.01)"
    )
    evidence = lab.probe(slow).evidence
    longer = replace(evidence.live, plan=evidence.plan.model_copy(update={"epoch_seconds": 5}))
    assert share_between_steps(replace(evidence, probed=longer)) < 0.5


def test_a_slow_line_of_the_set_up_is_named_where_its_time_adds_up(lab, monkeypatch):
    monkeypatch.setattr(hot_line, "SLOW_SET_UP_SECONDS", 0.8)
    monkeypatch.setattr(hot_line, "HOT_SHARE", 0.05)
    prepare = """import time, torch
    def parse():
        time.sleep(0.5)
        time.sleep(0.5)
    def load():
        return parse()
    load()"""
    evidence = lab.probe(EPOCHS.replace("import time, torch", prepare)).evidence
    findings = diagnose(choose(["hot-line"], []), evidence).findings
    assert [each.line for each in findings if each.cost.job_share and each.line < 9] == [6]
