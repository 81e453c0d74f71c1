"""`advisor verify`, as a user runs it."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import advisor as api
from advisor.launch.launcher import free_port
from advisor.patching import versions
from advisor.testing import write
from harness import advisor, compared, snapshot
from sample_notebooks import notebook, saved

pytestmark = pytest.mark.slow

SCRIPT = """
    import json
    import torch
    from parts.net import make

    config = json.load(open("config.json"))
    torch.manual_seed(0)
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    batches = torch.randn(5, 8, 4)
    for epoch in range(4):
        for x in batches:
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch} loss {loss.item():.5f}")
    if config["export"]:
        print("exporting")
    torch.save(model.state_dict(), "last.pt")
"""
NET = """
    import torch


    def make():
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
"""


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout


def commit(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "base")
    return folder


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def as_patch(folder):
    """Takes the edits out of the working tree again."""
    git(folder, "add", "-A")
    patch = folder.parent / "change.patch"
    patch.write_bytes(git(folder, "diff", "--cached"))
    git(folder, "reset", "-q", "--hard")
    return patch


@pytest.fixture
def project(tmp_path):
    return commit(write(tmp_path / "my projé", SCRIPT, parts__net_py=NET, config_json='{"lr": 0.1, "export": false}'))


def verify(project, *options, script="train.py"):
    before = snapshot(project)
    done = advisor("verify", "--json", "--out", project.parent / "out", *options, script, cwd=project)
    assert snapshot(project) == before
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.thorough
def test_a_patch_that_moves_a_file_is_the_same_and_is_timed(project):
    (project / "parts" / "net.py").rename(project / "network.py")
    edit(project / "train.py", "parts.net", "network")
    edit(project / "train.py", "square().mean()", "square().div(3).mean() * 3")
    status, answer = verify(project, "--budget", 60, "--patch", as_patch(project))
    assert (status, answer["verdict"], answer["effect"], answer["not_run"]) == (0, "same", "rounding", [])
    assert answer["measurement"]["after_memory_bytes"] > 0 and answer["coverage"]["files"] == ["last.pt"]
    assert [each["line"] for each in answer["coverage"]["never_ran"]] == [18]
    for page in ("report.html", "report.md"):
        text = (project.parent / "out" / page).read_text()
        assert "Same: the change keeps the result" in text and "train.py:18" in text
    assert api.load(project.parent / "out").verification.gate.passed


def test_a_working_tree_that_differs_is_told_where(project):
    edit(project / "train.py", "optimizer.step()", "optimizer.step() if epoch < 2 else None  # <b>")
    edit(project / "parts" / "net.py", "GELU", "SiLU")
    done = advisor("verify", "--no-timing", "--against", "HEAD", "train.py", cwd=project)
    assert done.returncode == 3, done.stderr
    assert "step 1 of epoch 1" in done.stdout and "parts/net.py:5" in done.stdout and "`Sequential`" in done.stdout
    assert "<b>\n" not in next(project.glob(".advisor/*/report.html")).read_text()
    assert "There is no report" in advisor("apply", cwd=project).stderr


def test_an_edit_that_never_runs_is_unproved_through_the_api(project, monkeypatch):
    edit(project / "train.py", "exporting", "exported")
    edit(project / "config.json", "0.1", "0.10")
    write(project, README_md="notes")
    monkeypatch.chdir(project)
    result = api.verify("train.py", patch=as_patch(project), timing=False)
    assert (result.verdict, result.effect, result.speedup) == ("unproved", None, None)
    assert [str(site) for site in result.not_run] == ["train.py:18"] and (result.report / "report.html").exists()


def test_a_patch_that_crashes_is_different(project):
    edit(project / "train.py", "torch.save(", "torch.save((")
    status, answer = verify(project, "--patch", as_patch(project))
    assert status == 3 and "SyntaxError" in answer["first_difference"]["what"]


def test_other_draws_are_the_same_only_if_allowed(lab):
    script = SCRIPT.replace("for x in batches", "for x in torch.utils.data.DataLoader(batches, 2, shuffle=True)")
    write(lab.folder, parts__net_py=NET, config_json='{"lr": 0.1, "export": false}')
    other_draws = ("batches = ", "torch.rand(1, generator=None); torch.manual_seed(0); make(); batches = ")
    shifted = ("for epoch in", "torch.rand(1)\nfor epoch in")
    assert compared(lab, script, *other_draws).verdict == "same"
    assert compared(lab, script, *shifted).verdict == "different"
    result = compared(lab, script, *shifted, allow=["random-stream"])
    assert (result.verdict, result.effect) == ("same", "random-stream")
    assert (
        compared(lab, script, *shifted, 'config["lr"]', "0.11", allow=["random-stream", "precision"]).verdict
        == "different"
    )


def test_a_notebook_is_verified_by_cell(tmp_path):
    def cells(power):
        loop = f"for step in range(9):\n    model(torch.ones(4)).pow({power}).sum().backward()\n    optimizer.step()"
        return saved(
            notebook(
                ["import torch\nmodel = torch.nn.Linear(4, 1)", "optimizer = torch.optim.SGD(model.parameters())", loop]
            )
        )

    project = commit(write(tmp_path / "project", train_ipynb=cells(2)))
    write(project, train_ipynb=cells(4))
    status, answer = verify(project, "--no-timing", "--against", "HEAD", script="train.ipynb")
    assert status == 3 and [(each["cell"], each["line"]) for each in answer["first_difference"]["changed_lines"]] == [
        (3, 2)
    ]


@pytest.mark.thorough
def test_a_fault_on_another_node_is_found(tmp_path):
    script = SCRIPT.replace(
        "model = make()",
        "torch.distributed.init_process_group('gloo')\n    model = torch.nn.parallel.DistributedDataParallel(make())",
    )
    first, second = (
        write(tmp_path / name, script, parts__net_py=NET, config_json='{"lr": 0.1, "export": false}') for name in "ab"
    )
    edit(
        commit(first) / "train.py",
        "optimizer.step()",
        "optimizer.step(); model.module[0].bias.data += torch.distributed.get_rank()",
    )
    options = [
        "--patch",
        as_patch(first),
        "--no-timing",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    with ThreadPoolExecutor() as pool:
        done = list(
            pool.map(
                lambda rank: advisor("verify", *options, f"--node-rank={rank}", "train.py", cwd=(first, second)[rank]),
                range(2),
            )
        )
    assert [each.returncode for each in done] == [3, 0], done[0].stderr + done[1].stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--against", "nowhere"], "no revision `nowhere`"),
        (["--against=--output=x"], "no revision"),
        (["--patch", "missing.patch"], "Cannot read the patch"),
        (["--patch", "config.json"], "does not apply"),
        (["--patch", "../change.patch"], "train.py: patch does not apply"),
        (["--against", "HEAD", "--allow", "training"], "--allow takes random-stream or precision"),
        ([], "either as --patch"),
    ],
)
def test_bad_input_is_named(project, options, said):
    edit(project / "train.py", "range(4)", "range(5)")
    as_patch(project)
    edit(project / "train.py", "range(4)", "range(6)")
    done = advisor("verify", *options, "train.py", cwd=project)
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("saved_as", ["crlf patch", "crlf script", "bom", "no prefix", "from the top"])
def test_a_patch_applies_however_it_was_saved(project, saved_as):
    script, cwd = project / "train.py", project / "parts" if saved_as == "from the top" else project
    edit(script, "range(4)", "range(5)")
    wanted, patch = script.read_bytes(), as_patch(project)
    forms = {
        "crlf patch": patch.read_bytes().replace(b"\n", b"\r\n"),
        "bom": b"\xef\xbb\xbf" + patch.read_bytes(),
        "no prefix": patch.read_bytes().replace(b" a/", b" ").replace(b" b/", b" "),
    }
    patch.write_bytes(forms.get(saved_as, patch.read_bytes()))
    if saved_as == "crlf script":
        script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
    (content,) = versions.with_patch(patch, cwd, cwd).values()
    assert content.splitlines() == wanted.splitlines()


@pytest.mark.parametrize("tier", ["landlock", "mirror"])
@pytest.mark.thorough(after=1)
def test_saved_files_are_compared_without_an_overlay(project, tier):
    edit(project / "train.py", "model.state_dict()", "model.half().state_dict()")
    done = advisor("verify", "--json", "--no-timing", "--isolation", tier, "--against", "HEAD", "train.py", cwd=project)
    if "is not available here" in done.stderr:
        pytest.skip(done.stderr)
    answer = json.loads(done.stdout)
    assert (answer["first_difference"]["saved_file"], answer["coverage"]["files"]) == ("last.pt", ["last.pt"])
