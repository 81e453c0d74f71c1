"""Finds the script's Hugging Face `Trainer`, and names things from its package."""

import libcst as cst

from advisor.engine import Declined, Edit, Evidence
from advisor.patching import Source, edits

TRAINERS = ("transformers.Trainer", "transformers.Seq2SeqTrainer")


def trainer_call(evidence: Evidence) -> tuple[Source, cst.Call]:
    made = [
        (source, call)
        for source in evidence.project.sources()
        for call in source.find(cst.Call)
        if evidence.ran(source.file, source.lines(call)) and _makes_a_trainer(evidence, source, call)
    ]
    if len(made) != 1:
        raise Declined("the script does not make exactly one `Trainer` of its own")
    return made[0]


def _makes_a_trainer(evidence: Evidence, source: Source, call: cst.Call) -> bool:
    name = source.qualified(call.func) or ""
    subclasses = (
        each.name.value
        for other in evidence.project.sources()
        for each in other.find(cst.ClassDef)
        if any(other.qualified(base.value) in TRAINERS for base in each.bases)
    )
    return name in TRAINERS or name.rpartition(".")[2] in subclasses


def beside(source: Source, name: str) -> tuple[str, list[Edit]]:
    """How to spell a name from `transformers`. It joins the file's own `from transformers import`."""
    for statement in source.find(cst.ImportFrom):
        is_at_top = source.parent(source.statement(statement)) is source.module
        if not (is_at_top and statement.module and source.code(statement.module) == "transformers"):
            continue
        if isinstance(statement.names, cst.ImportStar) or source.has_name(name):
            break
        later = next((each for each in statement.names if _order(each.evaluated_name) > _order(name)), None)
        anchor = later or statement.names[-1]
        is_alone = source.line_text(source.lines(anchor).start).strip(" \t,") == source.code(anchor.name)
        separator = f",\n{source.indent(anchor)}" if is_alone else ", "
        at = source.span(anchor)[0] if later else source.span(anchor.asname or anchor.name)[1]
        return name, edits.splice(source, at, at, name + separator if later else separator + name)
    return edits.reference(source, f"transformers.{name}")


def _order(name: str) -> tuple[bool, str]:
    return name[:1].islower(), name
