"""Notebooks as people save them: what runs, where a finding is, and which bytes a patch touches."""

import difflib
import json
import subprocess

import libcst as cst
import nbformat
import pytest

from advisor.model.base import AdvisorError
from advisor.patching import edits
from advisor.patching.apply import apply, undo
from advisor.patching.notebooks import as_script
from advisor.patching.project import Project
from advisor.patching.source import Declined
from sample_notebooks import notebook, read, saved
from untried_report import report_with

NAME = "mon modèle.ipynb"
CELLS = [
    "%matplotlib inline\n!pip install torch\nimport gc\n\nimport torch",
    None,
    '%%time\n\nfor x in batches:  # café <1>\n    y = model(x, "é")\n    !echo it\'s done\n    gc.collect()\n',
    "z = last(y)",
    "%time w = timed(z)",
]


FORMS = {
    "jupyter": saved(notebook(CELLS)),
    "escaped": saved(notebook(CELLS), indent=2, ensure_ascii=True).replace(b"<", b"\\u003c"),
    "one line": saved(notebook(CELLS), indent=None, separators=(",", ":")).rstrip(),
    "strings": saved(notebook(CELLS, as_string=True), indent="\t", sort_keys=True),
    "crlf file": saved(notebook(CELLS)).replace(b"\n", b"\r\n"),
    "crlf cells": saved(notebook([cell and cell.replace("\n", "\r\n") for cell in CELLS])),
    "bom": b"\xef\xbb\xbf" + saved(notebook(CELLS)),
}


def opened(folder, content):
    (folder / NAME).write_bytes(content)
    project = Project(folder, [NAME])
    return project, project.source(NAME)


def fixes_for(source):
    model, collect, last = (source.calls_to(name)[0] for name in ("model", "gc.collect", "last"))
    return [
        *edits.insert_before(source, source.find(cst.For)[0], "model.eval()"),
        *edits.set_keyword(source, model, "fast", "True"),
        *edits.remove_statements(source, [source.statement(collect)]),
        *edits.wrap_in_with(source, source.statement(last), source.statement(last), "torch.no_grad()"),
    ]


@pytest.mark.parametrize("form", FORMS)
def test_a_patch_changes_only_sources_and_applies_with_git(tmp_path, form):
    project, source = opened(tmp_path, FORMS[form])
    patched = project.patched(fixes_for(source))[NAME]
    sources, rest = read(patched)
    assert sources == [
        "%matplotlib inline\n!pip install torch\n\nimport torch",
        "# Résumé",
        '%%time\n\nmodel.eval()\nfor x in batches:  # café <1>\n    y = model(x, "é", fast=True)\n'
        "    !echo it's done\n",
        "with torch.no_grad():\n    z = last(y)",
        "%time w = timed(z)",
    ]
    assert rest == read(FORMS[form])[1]
    removed = [
        line for line in difflib.ndiff(*(c.decode().split("\n") for c in (FORMS[form], patched))) if line[0] == "-"
    ]
    assert len(removed) == {"one line": 1, "strings": 3}.get(form, 5)
    assert (b"\\u003c" in patched, patched.isascii()) == (form == "escaped",) * 2
    assert (patched.count(b"\\r\\n") > 8) == (form == "crlf cells")
    subprocess.run(["git", "apply", "-"], input=project.patch(fixes_for(source)), cwd=tmp_path, check=True)
    assert (tmp_path / NAME).read_bytes() == patched


def test_the_diff_for_reading_shows_code_by_cell(tmp_path):
    project, source = opened(tmp_path, FORMS["escaped"])
    diff = project.diff(fixes_for(source))
    assert "@@ cell 4, line 1 @@\n-z = last(y)\n+with torch.no_grad():\n+    z = last(y)\n" in diff
    assert "\n for x in batches:  # café <1>\n" in diff


def test_an_edit_across_cells_or_under_a_magic_is_declined(tmp_path):
    project, source = opened(tmp_path, FORMS["jupyter"])
    loop, last, timed = source.find(cst.For)[0], source.calls_to("last")[0], source.calls_to("timed")[0]
    for fix, reason in [
        (edits.wrap_in_with(source, loop, source.statement(last), "torch.no_grad()"), "across cells"),
        (edits.replace_statements(source, loop, source.statement(last), "pass"), "across cells"),
        (edits.set_keyword(source, timed, "fast", "True"), "cell 5 is under a magic"),
    ]:
        with pytest.raises(Declined, match=reason):
            project.patched(fix)


def test_a_file_that_a_cell_writes_is_not_patched(tmp_path):
    (tmp_path / "net.py").write_text("f(1)\n")
    project, _ = opened(tmp_path, saved(notebook(["%%writefile net.py\nf(1)", "import net"])))
    source = project.source("net.py")
    with pytest.raises(Declined, match="writefile"):
        project.patched(edits.set_keyword(source, source.calls_to("f")[0], "fast", "True"))


def run_again(path, change=lambda cells: None):
    fields = json.loads(path.read_bytes())
    next(cell for cell in fields["cells"] if "outputs" in cell)["execution_count"] += 1
    fields["cells"] = [nbformat.v4.new_markdown_cell("New"), *fields["cells"], nbformat.v4.new_code_cell("")]
    change(fields["cells"])
    path.write_bytes(saved(fields))
    return path.read_bytes()


def test_apply_and_undo_keep_what_later_runs_saved(tmp_path):
    project, source = opened(tmp_path, FORMS["jupyter"])
    report, path = report_with(project, fixes_for(source)), tmp_path / NAME
    before = run_again(path)
    apply(report, tmp_path, ["r"], [], dry_run=False)
    assert "fast=True" in read(path.read_bytes())[0][3]
    undo(report, tmp_path, dry_run=False)
    assert path.read_bytes() == before

    apply(report, tmp_path, ["r"], [], dry_run=False)
    later = run_again(path)
    undo(report, tmp_path, dry_run=False)
    sources, rest = read(path.read_bytes())
    assert (sources, rest) == (["New", *read(before)[0], ""], read(later)[1])


def test_changed_code_stops_apply_and_undo(tmp_path):
    project, source = opened(tmp_path, FORMS["jupyter"])
    report, path = report_with(project, fixes_for(source)), tmp_path / NAME
    apply(report, tmp_path, ["r"], [], dry_run=False)
    edited = run_again(path, lambda cells: cells[1]["source"].insert(0, "!pip install tqdm\n"))
    with pytest.raises(AdvisorError, match="would lose that work"):
        undo(report, tmp_path, dry_run=False)
    assert path.read_bytes() == edited
    (tmp_path / "undo.json").unlink()
    for content in (edited, b"{"):
        path.write_bytes(content)
        with pytest.raises(AdvisorError, match="changed since the check"):
            apply(report, tmp_path, ["r"], [], dry_run=False)


@pytest.mark.parametrize(
    ("cell", "python"),
    [
        ("x = (7\n%n\n!= 1)", "x = (7\n%n\n!= 1)"),
        ('text = """\n%matplotlib\n!ls\n"""', 'text = """\n%matplotlib\n!ls\n"""'),
        ("run += f(\n1)", "run += f(\n1)"),
        ("if colab:\n    !pip install a \\\n        b\nx = 1", "if colab:\n    pass\n\nx = 1"),
        ("files = !ls data", "files = []"),
        ("pip install torch", "pass"),
        ("torch.nn.Linear??", "pass"),
        ("%timeit -n 3 -r1 model(x)", "model(x)"),
        ("# title\n%%capture\n%%time\nx = 1", "x = 1"),
        ("%%bash\nrm -r data\nx = 1", ""),
        ("  x = 1\n  y = 2", "x = 1\ny = 2"),
    ],
)
def test_what_runs_in_place_of_a_cell(cell, python):
    assert as_script(saved(notebook([cell]))).decode().partition("\n")[2].strip("\n") == python


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FORMS["jupyter"][:200], "not valid JSON"),
        (b"[1]", "does not have the cells"),
        (b'{"nbformat": 4, "cells": [{"cell_type": "code", "source": 1}]}', "does not have the cells"),
        (b'{"nbformat": 3, "worksheets": []}', "version 3"),
        (saved(notebook(["x <- 1"], kernelspec={"language": "R"})), "written in R"),
        (saved(notebook([None, " "])), "no code"),
        (saved(notebook(["x = 1", None, "%%time\ny = 2\nfor y"])), "syntax error in cell 3, line 3"),
    ],
    ids=range(7),
)
def test_a_notebook_that_cannot_run_is_refused_with_the_cause(content, message):
    with pytest.raises(AdvisorError, match=message):
        as_script(content)
