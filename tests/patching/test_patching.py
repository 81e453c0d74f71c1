"""Edits compose in any order, on files as people save them, and apply writes all or nothing."""

import ast
import itertools
import random
import subprocess
from pathlib import Path

import libcst as cst
import pytest

from advisor.model.base import AdvisorError
from advisor.patching import edits
from advisor.patching.apply import apply, undo
from advisor.patching.project import Project
from advisor.patching.source import Declined
from untried_report import report_with

CODE = '''"""Entraînement."""
import gc

import torch


def train(model, batches):
    for x in batches:  # café
        y = model(x, "é")
        gc.collect()
        total = f(
            y,
            scale=2,
        )
    return total
'''
FORMS = {
    "clean": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
}


def fixes_for(source):
    model, collect, total = (source.calls_to(name)[0] for name in ("model", "gc.collect", "f"))
    first, last, function = source.statement(model), source.statement(total), source.find(cst.FunctionDef)[0]
    name, imports = edits.reference(source, "ctypes.CDLL")
    return [
        edits.set_keyword(source, model, "fast", "True"),
        edits.call_method(source, model, "float()"),
        edits.set_keyword(source, total, "shift", "1"),
        edits.remove_statements(source, [source.statement(collect)]),
        edits.wrap_in_with(source, first, last, "torch.no_grad()"),
        edits.insert_after(source, first, "if y:\n    y = y.detach()"),
        edits.insert_after(source, source.statement(source.find(cst.Return)[0]), "pass"),
        edits.decorate(source, function, "torch.no_grad()"),
        [*imports, *edits.after_imports(source, f"{name}(None)")],
    ]


def project_with(folder, content, name="mon modèle.py"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    project = Project(folder, [name])
    return project, name, fixes_for(project.source(name))


@pytest.mark.parametrize("form", FORMS)
def test_any_fixes_in_any_order_give_the_same_program_in_every_form(tmp_path, form):
    chance = random.Random(0)
    clean, name, clean_fixes = project_with(tmp_path / "clean", CODE.encode())
    project, _, fixes = project_with(tmp_path / "form", FORMS[form](CODE))
    for _ in range(25):
        chosen = chance.sample(range(len(fixes)), chance.randint(1, len(fixes)))
        changes = [edit for index in chosen for edit in fixes[index]]
        expected = clean.patched(edit for index in sorted(chosen) for edit in clean_fixes[index])[name].decode()
        assert project.patched(changes)[name] == FORMS[form](expected)
        subprocess.run(
            ["git", "apply"], input=project.patch(changes), cwd=project.root, check=True, capture_output=True
        )
        assert (project.root / name).read_bytes() == FORMS[form](expected)
        (project.root / name).write_bytes(project.content(name))


def test_all_the_fixes_together_read_as_if_written_so(tmp_path):
    project, name, fixes = project_with(tmp_path, CODE.encode())
    assert project.patched(itertools.chain(*fixes))[name].decode() == (
        '''"""Entraînement."""
import ctypes

import torch

ctypes.CDLL(None)


@torch.no_grad()
def train(model, batches):
    for x in batches:  # café
        with torch.no_grad():
            y = model(x, "é", fast=True).float()
            if y:
                y = y.detach()
            total = f(
                y,
                scale=2,
                shift=1,
            )
    return total
    pass
'''
    )


def test_two_fixes_to_the_same_code_are_refused(tmp_path):
    project, name, fixes = project_with(tmp_path, CODE.encode())
    source = project.source(name)
    with pytest.raises(Declined, match="same code"):
        project.patched([*fixes[0], *edits.replace(source, source.calls_to("model")[0], "x")])


def test_a_call_that_grows_too_long_is_broken(tmp_path):
    project, name, _ = project_with(tmp_path, CODE.encode())
    source = project.source(name)
    call = source.calls_to("model")[0]
    changes = [edit for key in ("a", "b") for edit in edits.set_keyword(source, call, key, key * 50)]
    text = project.patched(changes)[name].decode()
    assert max(map(len, text.splitlines())) <= 100
    assert f"model(x, 'é', a={'a' * 50}, b={'b' * 50})" in ast.unparse(ast.parse(text))


@pytest.fixture
def saved(tmp_path):
    """A report whose one fix changes two files, of which one is a link."""
    (tmp_path / "real.py").write_text(CODE)
    (tmp_path / "b.py").symlink_to("real.py")
    (tmp_path / "a.py").write_text(CODE)
    (tmp_path / "a.py").chmod(0o750)
    project = Project(tmp_path, ["a.py", "b.py"])
    changes = [edit for file in project.files for edit in fixes_for(project.source(file))[0]]
    return report_with(project, changes)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != "undo.json"}


def test_apply_keeps_links_and_modes_and_undo_restores(saved, tmp_path):
    before = contents(tmp_path)
    assert not apply(saved, tmp_path, [], [], dry_run=False).files
    assert not apply(saved, tmp_path, ["r"], [], dry_run=False).measured
    assert all("fast=True" in text for text in contents(tmp_path).values())
    assert (tmp_path / "b.py").is_symlink() and (tmp_path / "a.py").stat().st_mode & 0o777 == 0o750
    assert undo(saved, tmp_path, dry_run=False) == ["a.py", "b.py"]
    assert contents(tmp_path) == before
    assert undo(saved, tmp_path, dry_run=False) == []


def test_apply_and_undo_refuse_a_file_that_was_edited(saved, tmp_path):
    (tmp_path / "real.py").write_text(CODE + "# mine\n")
    with pytest.raises(AdvisorError, match=r"b\.py changed since the check"):
        apply(saved, tmp_path, ["r"], [], dry_run=False)
    assert (tmp_path / "a.py").read_text() == CODE
    (tmp_path / "real.py").write_text(CODE)
    apply(saved, tmp_path, ["r"], [], dry_run=False)
    (tmp_path / "a.py").write_text("# mine\n")
    with pytest.raises(AdvisorError, match="would lose that work"):
        undo(saved, tmp_path, dry_run=False)
    assert "fast=True" in (tmp_path / "b.py").read_text()


def test_a_failure_on_the_second_file_restores_the_first(saved, tmp_path, monkeypatch):
    before, replace = contents(tmp_path), Path.replace

    def failing(path, target):
        if target.name == "real.py":
            raise OSError("disk full")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(AdvisorError, match="Nothing was written: disk full"):
        apply(saved, tmp_path, ["r"], [], dry_run=False)
    assert contents(tmp_path) == before
