"""The examples in the README and the API's page, run as they are written."""

import re
import shlex
import subprocess
import sys

import pytest

from advisor.testing import write
from harness import ROOT, advisor

pytestmark = pytest.mark.slow

WASTEFUL = """
    import gc

    import torch

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(5000):
        optimizer.zero_grad()
        model(torch.ones(4, 8)).square().mean().backward()
        optimizer.step()
        gc.collect()
"""


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)
    return [code for name, code in found if name == language]


@pytest.fixture
def project(tmp_path):
    return write(tmp_path, WASTEFUL, pyproject_toml='[tool.advisor]\nselect = ["forced-cleanup"]\n')


def test_the_readme_checks_and_patches_a_script(project):
    lines = [line for block in blocks("README.md", "") for line in block.splitlines() if line.startswith("advisor ")]
    for line in lines:
        result = advisor(*shlex.split(line, comments=True)[1:], cwd=project)
        assert result.returncode == 0, result.stderr
    assert "gc.collect" not in (project / "train.py").read_text()


@pytest.mark.parametrize("word", ["advisor demo", "pytest -n 2 --dist"])
def test_ci_runs_the_readmes_line(word):
    (line,) = [block for block in blocks("README.md", "") if word in block]
    ci = (ROOT / ".ci" / "run").read_text().replace(" --quiet", "").splitlines()
    assert all(command in ci for command in line.strip().split(" && "))


@pytest.mark.parametrize("code", blocks("docs/api.md", "python"), ids=["script", "model"])
@pytest.mark.thorough
def test_the_python_examples_run(project, code):
    result = subprocess.run([sys.executable, "-c", code], cwd=project, capture_output=True, text=True)
    assert result.returncode == 0 and float(result.stdout.split()[0]) > 0, result.stderr


def test_every_link_between_pages_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")):
        targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
        assert [target for target in targets if not (page.parent / target).exists()] == [], page.name
