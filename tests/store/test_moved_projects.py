"""`apply` and `--undo` go by the files, and by the project that holds the report. The report is one of version 1."""

import json
import shutil
import subprocess

import pytest

from harness import SAVED_RUN, advisor

pytestmark = pytest.mark.slow

SCRIPT, ORIGINAL = "advisor_demo.py", (SAVED_RUN / "advisor_demo.py.txt").read_bytes()


def checked(project, folder=".advisor/20260101-000000-a", script=SCRIPT):
    project.mkdir(exist_ok=True)
    if not (project / SCRIPT).exists():
        (project / SCRIPT).write_bytes(ORIGINAL)
    (project / folder).mkdir(parents=True)
    report = json.loads((SAVED_RUN / "report.json").read_text()) | {"root": str(project), "command": [script]}
    (project / folder / "report.json").write_text(json.dumps(report))
    shutil.copy(SAVED_RUN / "fixes.patch", project / folder)
    return project


def is_patched(project):
    return (project / SCRIPT).read_bytes() != ORIGINAL


@pytest.mark.parametrize("folder", [".advisor/20260101-000000-a", "reports/first", "../elsewhere"])
@pytest.mark.parametrize("travel", [shutil.copytree, shutil.move], ids=["copied", "moved"])
@pytest.mark.parametrize("place", ["second", "other/second"])
def test_the_project_that_we_stand_in_is_patched_and_restored(tmp_path, folder, travel, place):
    first, second = checked(tmp_path / "first", folder), tmp_path / place
    travel(first, second)
    named = [] if folder.startswith(".advisor") else [tmp_path / "elsewhere" if folder.startswith("..") else folder]
    assert f"to {SCRIPT}. " in advisor("apply", *named, cwd=second).stdout
    assert is_patched(second) and not (first.exists() and is_patched(first))
    assert advisor("apply", "--undo", *named, cwd=second).stdout == f"Restored {SCRIPT}.\n"
    assert not is_patched(second)


def test_an_edited_copy_is_refused_and_the_first_project_left_alone(tmp_path):
    first = checked(tmp_path / "first")
    copy = shutil.copytree(first, first / "copy")
    (copy / SCRIPT).write_bytes(ORIGINAL + b"# mine\n")
    assert "changed since the check" in advisor("apply", cwd=copy).stderr and not is_patched(first)


def test_a_report_named_from_elsewhere_patches_its_own_project_and_says_where(tmp_path):
    first = checked(tmp_path / "first")
    copy = shutil.copytree(first, tmp_path / "copy")
    assert f"{SCRIPT} in {copy}." in advisor("apply", copy / ".advisor/20260101-000000-a", cwd=first).stdout
    assert is_patched(copy) and not is_patched(first)


def test_a_namesake_beside_the_report_is_not_taken_for_the_script(tmp_path):
    code = checked(tmp_path / "code", "../work/.advisor/a", str(tmp_path / "code" / SCRIPT))
    (tmp_path / "work" / SCRIPT).write_text("print('another')")
    assert advisor("apply", cwd=tmp_path / "work").returncode == 0 and is_patched(code)


def test_undo_finds_the_patch_behind_a_later_report(tmp_path):
    advisor("apply", cwd=checked(tmp_path))
    checked(tmp_path, ".advisor/20260102-000000-b")
    assert advisor("apply", "--undo", cwd=tmp_path).stdout == f"Restored {SCRIPT}.\n" and not is_patched(tmp_path)


def test_a_patch_that_git_took_out_can_be_applied_again(tmp_path):
    advisor("apply", cwd=checked(tmp_path))
    (tmp_path / SCRIPT).write_bytes((tmp_path / SCRIPT).read_bytes() + b"# mine\n")
    subprocess.run(["git", "apply", "-R", ".advisor/20260101-000000-a/fixes.patch"], cwd=tmp_path, check=True)
    assert "changed since the check" in advisor("apply", cwd=tmp_path).stderr
    (tmp_path / SCRIPT).write_bytes(ORIGINAL)
    assert advisor("apply", cwd=tmp_path).returncode == 0 and is_patched(tmp_path)
    subprocess.run(["git", "apply", "-R", ".advisor/20260101-000000-a/fixes.patch"], cwd=tmp_path, check=True)
    assert "Nothing to undo" in advisor("apply", "--undo", cwd=tmp_path).stdout
