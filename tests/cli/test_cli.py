"""The commands, as a user runs them."""

import json
import shlex
import signal
import subprocess
import sys

import pytest

from advisor.cli.options import parse
from advisor.testing import write
from harness import advisor, snapshot

pytestmark = pytest.mark.slow

SLOW_STORAGE = """
    import argparse, time
    import torch
    from torch.utils.data import DataLoader, Dataset

    class Remote(Dataset):  # données
        def __len__(self):
            return 96

        def __getitem__(self, index):
            time.sleep(0.005)
            return torch.full((4,), index / 96)

    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("--jobs", type=int, default=0)
        parser.add_argument("--api-key")
        args = parser.parse_args()
        loader = DataLoader(Remote(), batch_size=4, num_workers=args.jobs)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(50):
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            torch.save(model.state_dict(), "last.pt")
"""


@pytest.mark.thorough
def test_check_apply_and_undo_on_a_file_saved_on_windows(tmp_path):
    folder = write(tmp_path / "mes modèles", SLOW_STORAGE)
    script = folder / "train.py"
    original = b"\xef\xbb\xbf" + script.read_bytes().replace(b"    ", b"\t").replace(b"\n", b"\r\n").rstrip()
    script.write_bytes(original)

    checked = advisor("check", "--select", "loader-stall", "train.py", "--api-key", "opensesame1", cwd=folder)
    assert checked.returncode == 0, checked.stderr
    assert "faster" in checked.stdout
    assert sorted(path.name for path in folder.iterdir()) == [".advisor", "train.py"]
    assert (folder / ".advisor/.gitignore").read_text() == "*\n"
    (out,) = (folder / ".advisor").glob("2*")
    report = json.loads((out / "report.json").read_text())
    assert [(each["rule"], each["file"], each["line"]) for each in report["findings"]] == [
        ("loader-stall", "train.py", 18)
    ]
    assert report["recommended"]["speedup"]["low"] > 1.02
    assert json.loads((out / "trace.json").read_text())["traceEvents"]
    assert not any(b"opensesame1" in content for content, _ in snapshot(out).values())
    subprocess.run(["git", "apply", "--check", out / "fixes.patch"], cwd=folder, check=True)

    assert "default=" in advisor("apply", "--dry-run", cwd=folder).stdout
    assert script.read_bytes() == original
    assert advisor("apply", cwd=folder).returncode == 0
    patched = script.read_bytes()
    assert patched.startswith(b"\xef\xbb\xbf") and patched.count(b"\n") == patched.count(b"\r\n")
    assert b"default=0" not in patched
    assert "applied already" in advisor("apply", cwd=folder).stderr
    assert advisor("apply", "--undo", cwd=folder).returncode == 0
    assert script.read_bytes() == original

    same = json.loads(advisor("compare", "--json", out, out, cwd=folder).stdout)
    assert (same["verdict"], same["speedup"]["estimate"]) == ("inconclusive", 1)


@pytest.mark.thorough
def test_a_spent_budget_names_the_command_that_goes_on_until_a_source_changes(tmp_path):
    before = snapshot(write(tmp_path / "project", SLOW_STORAGE))
    checked = advisor("check", "--budget", 0, "--out", tmp_path / "out", "train.py", cwd=tmp_path / "project")
    assert checked.returncode == 0 and shlex.join(["advisor", "check", "--resume", f"{tmp_path}/out"]) in checked.stdout
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["trials"] and all(t["state"] == "out of budget" and t["budget_needed"] > 0 for t in report["trials"])
    assert not [outcome for outcome in report["rules"] if outcome["state"] == "error"]
    assert snapshot(tmp_path / "project") == before
    applied = advisor("apply", tmp_path / "out", cwd=tmp_path)
    assert (applied.returncode, applied.stdout) == (0, "Nothing to apply.\n")

    write(tmp_path / "project", SLOW_STORAGE.replace("lr=0.01", "lr=0.1"))
    saved, refused = snapshot(tmp_path / "out"), advisor("check", "--resume", "out", cwd=tmp_path)
    assert refused.returncode == 1 and "train.py changed since this check began" in refused.stderr
    assert snapshot(tmp_path / "out") == saved


@pytest.mark.thorough
def test_a_check_with_a_secret_keeps_no_stages_and_names_a_new_check(tmp_path):
    words = ["--budget", 0, "--out", "out", "train.py", "--api-key", "opensesame1"]
    checked = advisor("check", *words, cwd=write(tmp_path, SLOW_STORAGE))
    assert "cannot be resumed" in checked.stdout and "advisor check --budget" in checked.stdout
    assert not (tmp_path / "out/unfinished").exists()


def stopped_at(folder, message, ending, *arguments):
    """The status of a check that gets a signal when it says `message`, and all that it said."""
    command = [sys.executable, "-m", "advisor", "check", *arguments]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as check:
        said = ""
        while message not in said and (line := check.stderr.readline()):
            said += line
        check.send_signal(ending)
        return check.wait(60), said + check.stderr.read()


@pytest.mark.thorough
def test_a_check_goes_on_after_ctrl_c_and_after_a_kill_and_repeats_no_stage(tmp_path):
    write(tmp_path, SLOW_STORAGE)
    status, said = stopped_at(tmp_path, "Surveying", signal.SIGINT, "--select", "loader-stall", "train.py")
    (out,) = (tmp_path / ".advisor").glob("2*")
    assert status == 130 and f"advisor check --resume .advisor/{out.name}" in said

    status, said = stopped_at(tmp_path, "Trying", signal.SIGINT, "--resume")
    report = json.loads((out / "report.json").read_text())
    assert status == 130 and "to find its steps" not in said and "Planning to try loader-stall" in said
    assert report["interrupted"] and report["can_resume"] and report["findings"] and report["recommended"] is None

    status, said = stopped_at(tmp_path, "Confirming", signal.SIGKILL, "--resume", "--timeout", "100")
    assert status == -signal.SIGKILL and "Surveying" not in said and "Profiling" not in said

    done = advisor("check", "--resume", out, cwd=tmp_path.parent)
    report = json.loads((out / "report.json").read_text())
    assert done.returncode == 0 and "Trying" not in done.stderr
    assert report["recommended"]["rules"] == ["loader-stall"] and report["trials"][0]["gate"]["passed"]
    assert (out / "trace.json").exists() and not (out / "unfinished").exists() and not report["can_resume"]
    assert "no unfinished check" in advisor("check", "--resume", cwd=tmp_path).stderr


@pytest.mark.parametrize("words", [["--resume", "out", "train.py"], ["--resume", "--select", "amp"]])
def test_resuming_takes_no_other_script_or_rules(words, capsys):
    with pytest.raises(SystemExit):
        parse(["check", *words])
    assert "that the check began with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (None, "Cannot read train.py: No such file"),
        ("def f(:\n", "syntax error"),
        ("def f():\n    for i in range(2):\n        1 / 0\nf()", 'train.py", line 3, in f'),
        ("import missing_package", "No module named 'missing_package'"),
        ("import argparse; argparse.ArgumentParser().error('give --data')", "give --data"),
        ("import time; time.sleep(600)", "raise --timeout"),
        ("import os; os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("input('name?')", "EOFError"),
        ("print('hello')", "no step was seen"),
    ],
)
def test_a_script_that_cannot_be_checked_gets_its_cause(tmp_path, script, said):
    done = advisor(
        "check", "--timeout", 3 if "sleep" in (script or "") else 60, "train.py", cwd=write(tmp_path, script)
    )
    assert done.returncode == 1
    assert said in done.stderr
    assert "probe/" not in done.stderr and "cli.py" not in done.stderr
    assert not (tmp_path / ".advisor").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["check", "--select", "nonsense", "train.py"], "no rule `nonsense`"),
        (["check", "--bugdet", "3", "train.py"], "--bugdet"),
        (["check", "--out", "train.py", "train.py"], "not a writable folder"),
        (["check", "--out", "mine", "train.py"], "would be overwritten"),
        (["apply"], "no report under"),
        (["apply", "mine"], "not a report"),
        (["apply", "newer"], "format version 2"),
        (["compare", "train.py", "mine"], "not one of each"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, arguments, said):
    write(tmp_path, "pass", mine__report_json="[]", newer__report_json='{"schema_version": 2}')
    done = advisor(*arguments, cwd=tmp_path)
    assert done.returncode and said in done.stderr and "Traceback" not in done.stderr


def test_compare_times_two_scripts_and_can_fail_a_build(tmp_path):
    script = """
        import sys, time, torch
        model = torch.nn.Linear(4, 1)
        for step in range(10):
            time.sleep(float(sys.argv[1]))
            model(torch.ones(4)).backward()
    """
    done = advisor(
        "compare", "--json", "--fail-slower", 20, "train.py 0.01", "train.py 0.06", cwd=write(tmp_path, script)
    )
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "slower")


def test_help_imports_nothing_heavy():
    code = "import sys, advisor.cli; print({'torch', 'pydantic', 'libcst', 'scipy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("words", "target", "arguments", "budget"),
    [
        ("--budget 5 train.py --budget 7 -- -h", "train.py", ["--budget", "7", "--", "-h"], 5),
        ("--budget=5 --standalone -m lab.train -m x", "lab.train", ["-m", "x"], 5),
        ("--out train.py -- other.py --out", "other.py", ["--out"], None),
    ],
)
def test_what_follows_the_script_is_the_scripts(words, target, arguments, budget):
    given = parse(["check", *words.split()])
    assert (given.target, given.arguments, given.budget) == (target, arguments, budget)


def test_options_may_stand_between_files():
    given = parse(["trace", "a.json", "--fail-on", "amp, tf32", "b.json", "--fail-on=any"])
    assert ([path.name for path in given.traces], given.fail_on) == (["a.json", "b.json"], ["amp", "tf32", "any"])
