"""However a script was saved and wherever it lies, it gets the same finding, and a patch changes only its lines."""

import subprocess

import pytest

from advisor.gather.evidence import gather_evidence
from advisor.gather.probing import Prober
from advisor.inputs.jobs import job_for
from advisor.patching.apply import apply, undo
from advisor.testing import Probe
from harness import snapshot
from untried_report import report_with

SCRIPT = """\
import torch

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
history = {"élan": []}
for step in range(40):
    optimizer.zero_grad()
    étape = model(torch.randn(4, 8)).square().mean()  # café
    étape.backward()
    optimizer.step()
    history["élan"].append(étape)
"""
PATCHED = SCRIPT.replace("append(étape)", "append(étape.detach())")
FORMS = {
    "crlf and a bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs and no last newline": lambda text: text.replace("    ", "\t").rstrip().encode(),
    "coding line": lambda text: f"# -*- coding: cp1252 -*-\n{text}".encode("cp1252"),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "form feed": lambda text: text.replace("torch\n\n", "torch  # \u2028\n\f\n").encode(),
}


def carry_through(lab, monkeypatch, typed, real, form):
    """Probe, finding, gate, `git apply`, apply and undo."""
    monkeypatch.chdir(lab.folder)
    before = snapshot(lab.folder)
    lab.launcher.deadline = None
    lab.launcher.start_forking()
    prober = Prober(lab.launcher, job_for(typed, []), lambda _: None)
    probe = Probe(lab, *gather_evidence(prober, lab.launcher.scratch / "trace"))
    (finding,) = probe.findings("retained-graph")
    assert (finding.file, dict(finding.excerpt)[finding.line].strip()) == (real, SCRIPT.splitlines()[-1].strip())
    fix, project = probe.fix("retained-graph"), probe.evidence.project
    assert probe.gate(fix).passed

    for options, text in (([], PATCHED), (["-R"], SCRIPT)):
        subprocess.run(["git", "apply", *options], input=project.patch(fix.edits), check=True, capture_output=True)
        assert (lab.folder / real).read_bytes() == form(text)
    report = report_with(project, fix.edits)
    apply(report, lab.folder, ["r"], [], dry_run=False)
    assert (lab.folder / typed).read_bytes() == form(PATCHED)
    undo(report, lab.folder, dry_run=False)
    assert snapshot(lab.folder) == before


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.thorough(after=3)
def test_a_script_in_any_form(lab, monkeypatch, form):
    (lab.folder / "train.py").write_bytes(FORMS[form](SCRIPT))
    carry_through(lab, monkeypatch, "train.py", "train.py", FORMS[form])


def test_a_link_to_a_script_with_spaces_and_accents_in_its_path(lab, monkeypatch):
    real = "mes expériences/modèle 模型.py"
    (lab.folder / real).parent.mkdir()
    (lab.folder / real).write_bytes(SCRIPT.encode())
    (lab.folder / "lié ici.py").symlink_to(real)
    carry_through(lab, monkeypatch, "lié ici.py", real, str.encode)
    assert (lab.folder / "lié ici.py").is_symlink()
