"""Writes the code that checkpoints some blocks of a model."""

from itertools import groupby

import libcst as cst

from advisor.analysis import models
from advisor.engine import Declined, Evidence, Fix
from advisor.model.weighing import Block
from advisor.patching import Source, Statement, edits
from advisor_rules.memory._blocks import Blocks
from advisor_rules.memory._side_effects import method_of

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


def fix_for(evidence: Evidence, index: int, blocks: Blocks, chosen: list[Block]) -> Fix:
    """The lines go at the end of the model's `__init__`, or else before its first use."""
    root = blocks.modules[0]
    source = evidence.project.source(root.file) if root.file else None
    made = method_of(source, root, "__init__") if source else None
    if source and made and isinstance(made.body, cst.IndentedBlock) and not source.find(cst.Return, made):
        place = source.statement(made.body.body[-1])
        change = edits.insert_after(
            source, place, _lines(source, place, made.params.params[0].name.value, blocks, chosen)
        )
    else:
        home = models.home_of(evidence, evidence.overweight.weighing.models[index])
        source, place = home.source, home.first_use
        _refuse_if_pickled(evidence, index)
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


def _refuse_if_pickled(evidence: Evidence, index: int) -> None:
    """Such a file would load only beside the script that has the new functions."""
    model = models.things_of(evidence, evidence.overweight.weighing.models[index])
    for source in evidence.project.sources():
        for call in source.calls_to("torch.save", "pickle.dump"):
            if call.args and not model.isdisjoint(evidence.program.things(call.args[0].value)):
                raise Declined(f"{source.site(call)} saves the whole model, with its code")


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
