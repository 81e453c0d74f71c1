"""`[tool.advisor]`, `--fail-on` and `advisor render`."""

import json
import shutil
from pathlib import Path

import pytest

from advisor.inputs.settings import settings_for
from advisor.model.base import AdvisorError
from advisor.testing import write
from harness import SAVED_RUN, advisor, snapshot

pytestmark = pytest.mark.slow


def test_the_nearest_table_holds_and_what_is_given_wins(tmp_path):
    table = '[tool.advisor]\nbudget = 30\nnproc-per-node = 2\nignore = ["amp", "tf32"]'
    write(tmp_path, pyproject_toml=table, inner__pyproject_toml="[tool.ruff]")
    settings = settings_for(tmp_path / "inner", budget=0, nproc_per_node=None, select=("amp",))
    assert (settings.budget, settings.timeout, settings.nproc_per_node) == (0, 180, 2)
    assert (settings.select, settings.ignore) == (["amp"], ["tf32"])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("bugdet = 3", "no setting `bugdet`.*budget, timeout"),
        ('budget = "3"', "`budget` in .*pyproject.toml should be a valid number"),
        ("budget = -1", "greater than or equal to 0"),
        ("nproc-per-node = true", "`nproc-per-node`.*integer"),
        ('select = "amp"', "valid list"),
        ('isolation = "none"', "'overlay', 'landlock' or 'mirror'"),
        ("budget = ", "Cannot read the settings.*line 2"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, line, said):
    with pytest.raises(AdvisorError, match=said):
        settings_for(write(tmp_path, pyproject_toml=f"[tool.advisor]\n{line}\n"))


@pytest.mark.thorough
def test_a_check_in_the_mirror_takes_its_settings_and_fails_on_a_finding(tmp_path):
    script = """
        import gc, torch
        model = torch.nn.Linear(2, 1)
        for step in range(12):
            model(torch.ones(2)).backward()
            gc.collect()
        torch.save(model.state_dict(), "last.pt")
    """
    table = '[tool.advisor]\nbudget = 400\nisolation = "overlay"\nselect = ["amp"]\nfail-on = ["forced-cleanup"]'
    project, out = write(tmp_path / "project", script, pyproject_toml=table, last_pt="trained"), tmp_path / "out"
    before = snapshot(project)
    done = advisor(
        "check", "--isolation", "mirror", "--select", "forced-cleanup", "--out", out, "train.py", cwd=project
    )
    assert done.returncode == 3 and "findings by forced-cleanup" in done.stderr
    report = json.loads((out / "report.json").read_text())
    assert report["environment"]["isolation"] == "mirror"
    assert [(trial["gate"]["passed"], trial["measurement"]["pairs"] > 0) for trial in report["trials"]] == [
        (True, True)
    ]
    assert snapshot(project) == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["check", "--fail-on", "nonsense", "train.py"], "no rule `nonsense`"),
        (["trace", "--fail-on", "any,nonsense", "trace.json"], "no rule `nonsense`"),
        (["check", "--nnodes", 2, "train.py"], "--master-addr"),
        (["check", "--nnodes", 2, "--node-rank", 2, "train.py"], "less than --nnodes"),
        (["check", "--nnodes", 2, "--rdzv-endpoint", "127.0.0.1:http", "train.py"], "HOST:PORT"),
        (["render"], "no report under"),
    ],
)
def test_bad_options_are_refused_before_any_run(tmp_path, arguments, said):
    done = advisor(*arguments, cwd=write(tmp_path, "pass"))
    assert done.returncode == 1 and said in done.stderr and "Running" not in done.stderr


def test_a_saved_run_is_rendered_again(tmp_path):
    (tmp_path / "run").mkdir()
    saved = Path(shutil.copy(SAVED_RUN / "report.json", tmp_path / "run")).read_bytes()
    forms = ("html", "markdown", "json", "terminal")
    shown = {form: advisor("render", "run", "--format", form, cwd=tmp_path).stdout for form in forms}
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["report.json"]
    assert json.loads(shown["json"])["created"] == json.loads(saved)["created"]
    assert json.loads(saved)["findings"][0]["rule"] in shown["terminal"]
    assert advisor("render", "run/report.json", cwd=tmp_path).returncode == 0
    assert (tmp_path / "run/report.html").read_text() == shown["html"]
    assert (tmp_path / "run/report.md").read_text() == shown["markdown"]
    assert (tmp_path / "run/report.json").read_bytes() == saved
