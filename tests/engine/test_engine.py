"""Plug-ins, and the states in which a rule can end."""

import json
import os
import re

import pytest

from advisor.engine.discovery import all_rules
from advisor.engine.pages import catalogue
from advisor.testing import write
from harness import ROOT, advisor

DOCS = ROOT / "docs"
FAULTY = {
    "faulty__exits_py": "raise SystemExit('no licence')",
    "faulty__rules_py": """
        from advisor.engine import Cost, Fix, Problem, rule
        from advisor.patching import edits

        @rule("tf32", "Takes an id")
        def namesake(evidence):
            return []

        @rule("raises", "Fails late")
        def raises(evidence):
            change = edits.replace(evidence.entry, evidence.entry.calls_to("time.sleep")[0], "None")
            fix = Fix("Skip", "exact", change, took_effect=lambda _: 1 / 0)
            yield Problem(None, "Waits", [], Cost(share=1), lambda: fix)
    """,
}


@pytest.mark.thorough
def test_the_plug_in_from_the_guide_is_found_measured_and_applied(tmp_path):
    guide = re.search(r"```python\n(.*?)```", (DOCS / "writing-rules.md").read_text(), re.S)[1]
    plugins = write(tmp_path / "site", my_rules_py=guide, broken_rules_py="raise OSError('no licence')", **FAULTY)
    (plugins / "my_rules-1.dist-info").mkdir()
    (plugins / "my_rules-1.dist-info/METADATA").write_text("Name: my-rules\nVersion: 1\n")
    (plugins / "my_rules-1.dist-info/entry_points.txt").write_text(
        "[advisor.rules]\nmine = my_rules\nbroken = broken_rules\nfaulty = faulty"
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
        "check",
        "--out",
        "../out",
        "--select",
        "sleep-in-loop,broken,tf32,raises,faulty.exits,faulty:tf32",
        "train.py",
        cwd=project,
        env=env,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "out/report.json").read_text())
    states = {outcome["rule"]: outcome["state"] for outcome in report["rules"]}
    assert (states["sleep-in-loop"], states["broken"]) == ("finding", "error")
    assert states["tf32"] in ("not measured", "not applicable")
    errors = {outcome["rule"]: outcome["reason"] for outcome in report["rules"] if outcome["state"] == "error"}
    assert "ZeroDivisionError" in errors["raises"] and "rules.py:" in errors["raises"]
    assert "SystemExit" in errors["faulty.exits"] and "another rule has the id" in errors["faulty:tf32"]
    assert [finding["line"] for finding in report["findings"] if finding["rule"] == "sleep-in-loop"] == [7]
    assert advisor("apply", "../out", cwd=project).returncode == 0
    assert (project / "train.py").read_text().count("time.sleep") == 1


def test_the_rule_pages_are_up_to_date():
    assert (DOCS / "rules.md").read_text() == catalogue(all_rules().values()), "see CONTRIBUTING.md"


def test_ignore_protects_a_statement_from_any_of_its_lines(lab):
    script = """
        import time, torch

        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 32

            def __getitem__(self, index):
                time.sleep(0.002)
                return torch.ones(2)

        if __name__ == "__main__":
            workers = (
                0  {on_the_value}
            )
            loader = torch.utils.data.DataLoader(
                Slow(), num_workers=workers,  {on_the_call}
            )
            model = torch.nn.Linear(2, 1)
            for batch in loader:
                model(batch).sum().backward()
    """
    comment = "# advisor: ignore[loader-stall]"
    assert lab.probe(script.format(on_the_value="", on_the_call=comment)).findings("loader-stall") == []
    (finding,) = lab.probe(script.format(on_the_value=comment, on_the_call="")).findings("loader-stall")
    assert "train.py:12, which has `# advisor: ignore`" in finding.declined
