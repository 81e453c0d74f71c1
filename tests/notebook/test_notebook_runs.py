"""A notebook through the real probe, the gate and the command."""

import json

import pytest

from advisor.gather.crashes import ScriptCrashed
from advisor.gather.evidence import gather_evidence
from advisor.gather.probing import Prober
from advisor.inputs.jobs import job_for
from advisor.testing import Probe, write
from harness import advisor, snapshot
from sample_notebooks import notebook, read, saved

pytestmark = pytest.mark.slow

CELLS = [
    None,
    "%matplotlib inline\n!echo ran > {marker}\nimport gc, os\nimport matplotlib.pyplot as plt\nimport torch",
    "from __future__ import annotations\nwidth = 8\n%env WIDTH={{width}}\nassert os.environ['WIDTH'] == '8'",
    "%%bash\necho ran > {marker}",
    "from beside import make\n%cd data\nassert open('here.txt').read()\nget_ipython().system('echo ran > {marker}')",
    "%time model = make(width)\ndisplay(model)\nplt.plot([1, 2])\nplt.show()\nassert not plt.get_fignums()",
    "%%time\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)\nfor step in range(400):  # étape\n"
    "    optimizer.zero_grad()\n    model(torch.randn(4, width)).square().mean().backward()\n"
    "    optimizer.step()\n    gc.collect()",
]


def project(folder, cells):
    content = saved(notebook([cell and cell.format(marker=folder / "marker") for cell in cells]))
    beside = "import torch\nmake = lambda width: torch.nn.Linear(width, 1)\n"
    return write(folder, nb__train_ipynb=content, nb__beside_py=beside, nb__data__here_txt="x")


def probe(lab, monkeypatch, cells):
    monkeypatch.chdir(project(lab.folder, cells))
    lab.launcher.deadline = None
    lab.launcher.start_forking()
    prober = Prober(lab.launcher, job_for("nb/train.ipynb", []), lambda _: None)
    return Probe(lab, *gather_evidence(prober, lab.launcher.scratch / "trace"))


@pytest.mark.thorough
def test_a_check_reports_by_cell_and_its_patch_applies(tmp_path):
    before = snapshot(project(tmp_path, CELLS))
    options = ["--out", "out", "--select", "forced-cleanup", "--budget", "400"]
    run = advisor("check", *options, "nb/train.ipynb", cwd=tmp_path)
    assert "nb/train.ipynb, cell 7, line 7" in run.stdout, run.stdout + run.stderr
    assert snapshot(tmp_path / "nb") == before
    report = json.loads((tmp_path / "out/report.json").read_bytes())
    (finding,) = report["findings"]
    assert (finding["file"], finding["cell"], finding["line"]) == ("nb/train.ipynb", 7, 7)
    assert finding["excerpt"][-1] == [7, "    gc.collect()"]
    assert {line["cell"] for line in report["profile"]["lines"] if "gc.collect" in line["code"]} == {7}
    assert any("`%%bash` (cell 4)" in note for note in report["notes"])
    assert "train.ipynb:" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")

    assert "-    gc.collect()" in advisor("apply", "out", "--dry-run", cwd=tmp_path).stdout
    assert snapshot(tmp_path / "nb") == before
    advisor("apply", "out", cwd=tmp_path)
    assert read((tmp_path / "nb/train.ipynb").read_bytes())[0][6].endswith("    optimizer.step()")
    advisor("apply", "out", "--undo", cwd=tmp_path)
    assert snapshot(tmp_path / "nb") == before


def test_a_crash_names_its_cell_and_the_commands_left_out(lab, monkeypatch):
    with pytest.raises(ScriptCrashed) as crash:
        probe(lab, monkeypatch, [None, "!wget example.org/a.csv", "x = 1\nopen('a.csv')"])
    assert "cell 3, line 2, in <module>\n    open('a.csv')" in str(crash.value)
    assert "not run: `!wget example.org/a.csv` (cell 2)" in str(crash.value)
