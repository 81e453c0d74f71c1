"""Writes the code that checkpoints some blocks of a model."""

from itertools import groupby

import libcst as cst

from advisor.analysis import models, variables
from advisor.engine import Declined, Evidence, Fix
from advisor.model.weighing import Block
from advisor.patching import Source, Statement, edits, method_name, receiver
from advisor_rules.memory._blocks import Blocks

GROWING = ("append", "extend", "update", "add", "insert", "pop")

PLAIN = '''def {checkpointed}(block, *args, **kwargs):
    """Keep only the block's input, and run the block again in the backward pass."""
    from torch.utils.checkpoint import checkpoint

    return checkpoint(type(block).forward, block, *args, use_reentrant=False, **kwargs)'''

KEEPING_BUFFERS = '''@{contextlib}.contextmanager
def {buffers_kept}(block):
    values = [buffer.clone() for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(block.buffers(), values):
            buffer.data.copy_(value)


def {checkpointed}(block, *args, **kwargs):
    """Keep only the block's input, and run the block again in the backward pass, which leaves its statistics alone."""
    from torch.utils.checkpoint import checkpoint

    def contexts():
        return {contextlib}.nullcontext(), {buffers_kept}(block)

    return checkpoint(type(block).forward, block, *args, use_reentrant=False, context_fn=contexts, **kwargs)'''

SEGMENTS = """


def {in_segments}(layers, length, x):
    for start in range(0, len(layers), length):
        x = {checkpointed}(layers[start : start + length], x)
    return x"""


def refuse_side_effects(evidence: Evidence, blocks: Blocks) -> None:
    prefixes = tuple(f"{each.path}." if each.path else "" for each in blocks.chosen)
    for module in (each for each in blocks.modules if each.file and f"{each.path}.".startswith(prefixes)):
        source = evidence.project.source(module.file or "")
        forward = _method(source, module, "forward")
        if forward and (lasting := _changed_for_good(source, forward)):
            raise Declined(f"`{module.type}.forward` changes `{min(lasting)}`, and would do so twice")


def _changed_for_good(source: Source, function: cst.FunctionDef) -> set[str]:
    grown = {source.code(receiver(call)) for call in source.find(cst.Call, function) if method_name(call) in GROWING}
    changed = grown | variables.changed_in(source, [function])
    own = {each.value for each in source.find(cst.Name, function) if source.is_written(each)}
    own -= {each.name.value for statement in source.find(cst.Global, function) for each in statement.names}
    own |= {each.name.value for each in function.params.params[1:]} - grown
    roots = {name: name.partition(".")[0] for name in changed if "(" not in name}
    return {name for name, root in roots.items() if root.isidentifier() and root not in (*own, *source.imports)}


def _method(source: Source, module: Block, name: str) -> cst.FunctionDef | None:
    classes = [each for each in source.find(cst.ClassDef) if each.name.value == module.type]
    methods = [each for each in classes[0].body.body if isinstance(each, cst.FunctionDef)] if len(classes) == 1 else []
    return next((each for each in methods if each.name.value == name), None)


def fix_for(evidence: Evidence, index: int, blocks: Blocks, chosen: list[Block]) -> Fix:
    """The lines go at the end of the model's `__init__`, or else before its first use."""
    root = blocks.modules[0]
    source = evidence.project.source(root.file) if root.file else None
    made = _method(source, root, "__init__") if source else None
    if source and made and isinstance(made.body, cst.IndentedBlock) and not source.find(cst.Return, made):
        place = source.statement(made.body.body[-1])
        change = edits.insert_after(
            source, place, _lines(source, place, made.params.params[0].name.value, blocks, chosen)
        )
    else:
        home = models.home_of(evidence, evidence.overweight.weighing.models[index])
        source, place = home.source, home.first_use
        change = edits.insert_before(
            source, place, models.set_up(evidence, home, _lines(source, place, home.name, blocks, chosen))
        )
    has_buffers, has_segments = any(each.has_buffers for each in chosen), any(e.path in blocks.segments for e in chosen)
    contextlib, imports = edits.reference(source, "contextlib") if has_buffers else ("", [])
    names = {name: source.unused_name(name) for name in ("checkpointed", "buffers_kept", "in_segments")}
    helpers = ((KEEPING_BUFFERS if has_buffers else PLAIN) + SEGMENTS * has_segments).format(
        contextlib=contextlib, **names
    )
    imports += edits.reference(source, "functools.partial")[1]
    title = (
        f"Checkpoint {len(chosen)} of {len(blocks.chosen)} blocks"
        if len(blocks.chosen) > 1
        else "Checkpoint the layers"
    )
    return Fix(title, "rounding", [*imports, *edits.define_before(source, place, helpers), *change])


def _lines(source: Source, place: Statement, model: str, blocks: Blocks, chosen: list[Block]) -> str:
    partial = edits.reference(source, "functools.partial")[0]
    block = source.unused_name("block") if source.mentions("block", source.scope(place)) else "block"
    lines, items = ["# Trades time for memory."], []
    for parent, members in groupby(chosen, key=lambda each: each.path.rpartition(".")[0]):
        whole = []
        for each in members:
            if length := blocks.segments.get(each.path):
                layers = _reached(model, each.path)
                lines.append(f"{layers}.forward = {partial}({source.unused_name('in_segments')}, {layers}, {length})")
            else:
                whole.append(each.path)
        if len(whole) > 1 and [path.rpartition(".")[2] for path in whole] == [str(n) for n in range(len(whole))]:
            items.append(f"*{_reached(model, parent)}[:{len(whole)}]")
        else:
            items += [_reached(model, path) for path in whole]
    if items:
        listed = items[0][1:] if len(items) == 1 and items[0][0] == "*" else f"[{', '.join(items)}]"
        lines += [
            f"for {block} in {listed}:",
            f"    {block}.forward = {partial}({source.unused_name('checkpointed')}, {block})",
        ]
    return "\n".join(lines)


def _reached(model: str, path: str) -> str:
    if not all(name.isdigit() or name.isidentifier() for name in path.split(".") if path):
        return f"{model}.get_submodule({path!r})"
    return model + "".join(f"[{name}]" if name.isdigit() else f".{name}" for name in path.split(".") if name)
