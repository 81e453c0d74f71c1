"""Tells modules whose forward pass leaves something behind, so that it matters how often they are called."""

from collections.abc import Iterable

import libcst as cst

from advisor.analysis import variables
from advisor.engine import Declined, Evidence
from advisor.model.weighing import Block
from advisor.patching import Source, method_name, receiver

GROWING = ("append", "extend", "update", "add", "insert", "pop")


def refuse_side_effects(evidence: Evidence, modules: Iterable[Block]) -> None:
    for module in {(each.file, each.type): each for each in modules if each.file}.values():
        source = evidence.project.source(module.file or "")
        waiting, seen = ["forward"], {"forward"}
        while waiting:
            if not (method := method_of(source, module, name := waiting.pop())):
                continue
            if lasting := _changed_for_good(source, method):
                raise Declined(f"`{module.type}.{name}` changes `{min(lasting)}`, and would do so more often")
            calls = (call for call in source.find(cst.Call, method) if method_name(call))
            called = {method_name(call) or "" for call in calls if source.code(receiver(call)) == "self"}
            waiting, seen = [*waiting, *sorted(called - seen)], seen | called


def method_of(source: Source, module: Block, name: str) -> cst.FunctionDef | None:
    classes = [each for each in source.find(cst.ClassDef) if each.name.value == module.type]
    methods = [each for each in classes[0].body.body if isinstance(each, cst.FunctionDef)] if len(classes) == 1 else []
    return next((each for each in methods if each.name.value == name), None)


def _changed_for_good(source: Source, function: cst.FunctionDef) -> set[str]:
    grown = {source.code(receiver(call)) for call in source.find(cst.Call, function) if method_name(call) in GROWING}
    changed = grown | variables.changed_in(source, [function])
    own = {each.value for each in source.find(cst.Name, function) if source.is_written(each)}
    own -= {each.name.value for statement in source.find(cst.Global, function) for each in statement.names}
    own |= {each.name.value for each in function.params.params[1:]} - grown
    roots = {name: name.partition(".")[0] for name in changed if "(" not in name}
    return {name for name, root in roots.items() if root.isidentifier() and root not in (*own, *source.imports)}
