"""Plug-ins, and the states in which a rule can end."""

import json
import os
import re
from pathlib import Path

from advisor.engine.discovery import all_rules
from advisor.engine.pages import catalogue
from harness import advisor, write

DOCS = Path(__file__).parents[1] / "docs"


def test_the_plug_in_from_the_guide_is_found_measured_and_applied(tmp_path):
    guide = re.search(r"```python\n(.*?)```", (DOCS / "writing-rules.md").read_text(), re.S)[1]
    plugins = write(tmp_path / "site", my_rules_py=guide, broken_rules_py="raise OSError('no licence')")
    (plugins / "my_rules-1.dist-info").mkdir()
    (plugins / "my_rules-1.dist-info/METADATA").write_text("Name: my-rules\nVersion: 1\n")
    (plugins / "my_rules-1.dist-info/entry_points.txt").write_text(
        "[advisor.rules]\nmine = my_rules\nbroken = broken_rules"
    )
    script = """
        import time
        import torch

        model = torch.nn.Linear(2, 1)
        for step in range(60):
            model(torch.ones(2)).backward()
            time.sleep(0.03)
            time.sleep(0.005)  # advisor: ignore[sleep-in-loop]
    """
    project, env = write(tmp_path / "project", script), os.environ | {"PYTHONPATH": str(plugins)}
    done = advisor(
        "check", "--out", "../out", "--select", "sleep-in-loop,broken,tf32", "train.py", cwd=project, env=env
    )
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "out/report.json").read_text())
    states = {outcome["rule"]: outcome["state"] for outcome in report["rules"]}
    assert (states["sleep-in-loop"], states["broken"]) == ("finding", "error")
    assert states["tf32"] in ("not measured", "not applicable")
    assert [finding["line"] for finding in report["findings"]] == [7]
    assert advisor("apply", "../out", cwd=project).returncode == 0
    assert (project / "train.py").read_text().count("time.sleep") == 1


def test_the_rule_pages_are_up_to_date():
    assert (DOCS / "rules.md").read_text() == catalogue(all_rules().values()), "see docs/writing-rules.md"
