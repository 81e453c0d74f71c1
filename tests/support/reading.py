"""Has the analysis read a project without running it. A line that says `late` counts as not run."""

import libcst as cst

from advisor.analysis import Place, Program
from advisor.patching.project import Project
from advisor.testing import write


def read(folder, script, loaded=("train.py",), **files):
    write(folder, script, **files)
    texts = {file: (folder / file).read_text().splitlines() for file in loaded}
    executed = {file: [n for n, line in enumerate(lines, 1) if "late" not in line] for file, lines in texts.items()}
    return Program(Project(folder, loaded), executed)


def at(program, code, kind=cst.BaseExpression):
    """The first place in train.py that starts with the code, or the first expression that is it."""
    source = program.project.source("train.py")
    is_it = str.__eq__ if kind is cst.BaseExpression else str.startswith
    nodes = (node for node in source.find(kind) if is_it(source.code(node), code) and not source.is_written(node))
    return Place(source, next(nodes))
