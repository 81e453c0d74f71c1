"""The wheel holds everything that a check needs, and works outside the checkout."""

import os
import subprocess
import sys
import zipfile

from advisor.testing import write
from harness import ROOT


def test_a_wheel_runs_a_check(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    site = tmp_path / "site-packages"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert (site / "advisor/demo/train.py.txt").exists() and (site / "advisor/testing.py").exists()
    script = """
        import torch
        model = torch.nn.Linear(2, 1)
        for step in range(10):
            model(torch.ones(2)).backward()
    """
    code = "import advisor as a, advisor_rules as b, advisor_reports as c; print(a, b, c)"
    options = {"cwd": write(tmp_path / "project", script), "env": os.environ | {"PYTHONPATH": str(site)}, "check": True}
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, **options).stdout.count(bytes(site)) == 3
    subprocess.run([sys.executable, "-m", "advisor", "check", "--budget=0", "--out=out", "train.py"], **options)
    assert "train.py" in (tmp_path / "project/out/report.html").read_text()
