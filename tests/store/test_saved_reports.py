"""A report folder of every released format opens, renders and applies."""

import contextlib
import shutil

import pytest

from advisor.model.base import AdvisorError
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


@pytest.mark.parametrize("passed", [True, False])
def test_an_unconfirmed_fix_can_be_had_by_name_only_if_it_passed_the_gate(tmp_path, passed):
    folder = shutil.copytree(SAVED_RUN, tmp_path / "saved")
    shutil.copyfile(folder / "advisor_demo.py.txt", folder / "advisor_demo.py")
    report = folders.load(folder)
    gate = report.trials[0].gate.model_copy(update={"passed": passed})
    trial = report.trials[0].model_copy(update={"state": "inconclusive", "gate": gate})
    report = report.model_copy(update={"root": str(folder), "trials": [trial], "recommended": None, "optional": []})
    assert not apply(report, folder, [], [], dry_run=True).rules
    with contextlib.nullcontext() if passed else pytest.raises(AdvisorError, match="has no fix"):
        change = apply(report, folder, [trial.rule], [], dry_run=True)
        assert change.rules == [trial.rule] and not change.measured
