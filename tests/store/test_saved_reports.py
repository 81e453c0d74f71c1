"""A report folder of every released format opens, renders and applies."""

import shutil

from advisor.patching.apply import apply
from advisor.store import folders
from harness import SAVED_RUN


def test_version_1(tmp_path):
    folder = shutil.copytree(SAVED_RUN, tmp_path / "saved")
    report = folders.load(folder).model_copy(update={"root": str(folder)})
    shutil.copyfile(folder / "advisor_demo.py.txt", folder / "advisor_demo.py")
    folders.render(report, folder)
    assert report.findings[0].rule in (folder / "report.html").read_text()
    change = apply(report, folder, [], [], dry_run=False)
    assert (change.rules, change.diff) == (report.recommended.rules, (folder / "fixes.patch").read_text())
