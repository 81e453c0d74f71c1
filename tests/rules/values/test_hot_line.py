from advisor.engine.discovery import choose
from advisor.engine.outcomes import diagnose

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
