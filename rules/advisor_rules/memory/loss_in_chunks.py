from collections.abc import Iterator
from functools import partial
from math import prod

import libcst as cst

from advisor.analysis import variables
from advisor.analysis.memory import NOTABLE_SHARE, TRAINING, Relief, in_words, part_sizes
from advisor.analysis.recorded_calls import RecordedCalls
from advisor.engine import Declined, Evidence, Fix, Problem, rule
from advisor.model.weighing import WeighedCall
from advisor.patching import Source, Statement, argument, edits, method_name, receiver
from advisor_rules.memory._heap import with_a_tight_heap
from advisor_rules.memory._side_effects import refuse_side_effects

CROSS_ENTROPY = "torch.nn.functional.cross_entropy"
RESHAPING = ("view", "reshape", "flatten", "contiguous", "float", "transpose", "permute")
OPTIONS = ("ignore_index", "label_smoothing")
COPIES = 3
"""Of the logits: their logarithms, and a gradient of each."""
MOST_PARTS = 256

HELPER = '''def {name}(head, inputs, targets, rows, ignore_index=-100, label_smoothing=0.0):
    """The mean cross-entropy of `head(inputs)`, without ever holding all of its logits."""
    from torch.utils.checkpoint import checkpoint

    def summed(inputs, targets):
        logits = head(inputs).flatten(0, -2){widened}
        options = dict(ignore_index=ignore_index, label_smoothing=label_smoothing, reduction={sum})
        return {cross_entropy}(logits, targets.flatten(), **options)

    parts = zip(inputs.split(rows), targets.reshape(len(inputs), -1).split(rows))
    return sum(checkpoint(summed, *part, use_reentrant=False) for part in parts) / (targets != ignore_index).sum()'''


@rule("loss-in-chunks", "The logits of a large vocabulary are all held at once")
def loss_in_chunks(evidence: Evidence) -> Iterator[Problem]:
    """With a large vocabulary, the logits, their logarithms and their gradients take more memory than the rest of the
    model. The loss needs only a few rows of them at a time.

    **Found** in a job that is over its memory limit, as a cross-entropy over a module's output that holds much of the
    peak.

    **Fix.** A small function that computes the logits and their loss in chunks, and again in the backward pass. It
    divides by the number of labels that are not ignored, and works in every supported torch. Class: `rounding`.

    **Assumes** that the module treats rows apart, which the gate tests.

    **Refused** where the logits are read by anything else, with class weights or soft labels, and where the module
    and the loss are in different functions.
    """
    overweight = evidence.overweight
    working = overweight.working_bytes(TRAINING)
    for source in evidence.project.sources() if overweight.is_tight(TRAINING) else ():
        for call in source.find(cst.Call):
            loss = _cross_entropy(evidence, source, call)
            if loss and (size := 4 * COPIES * prod(loss)) > NOTABLE_SHARE * working and overweight.is_notable(size):
                yield Problem(
                    site=source.site(call),
                    title=f"The logits and their loss take about {in_words(size * overweight.scale)}",
                    evidence=[f"Logits of shape {loss} are held with their logarithms and their gradients."],
                    cost=overweight.cost(size),
                    fix=partial(_in_chunks, evidence, source, call, min(1, size / working)),
                    advice="Compute the last layer and the loss for a few hundred positions at a time.",
                )


def _module_call(evidence: Evidence, source: Source, node: cst.CSTNode) -> WeighedCall | None:
    calls = (each for each in evidence.overweight.weighing.calls if each.site.file == source.file)
    near = (each for each in calls if each.site.line in source.lines(node))
    return next((each for each in near if node in source.expressions_at(each.site)), None)


def _cross_entropy(evidence: Evidence, source: Source, call: cst.Call) -> list[int] | None:
    """The shape of its logits."""
    if source.qualified(call.func) == CROSS_ENTROPY:
        seen = RecordedCalls(evidence, source).of(call)
        return seen.inputs[0].shape if seen and seen.calls_in_steps and seen.inputs else None
    module = _module_call(evidence, source, call)
    return module.shapes[0] if module and module.type == "CrossEntropyLoss" and module.builds_a_graph else None


def _in_chunks(evidence: Evidence, source: Source, loss: cst.Call, share: float) -> list[Fix]:
    logits, targets = argument(loss, "input", 0), argument(loss, "target", 1)
    if not logits or not targets or any(arg.star for arg in loss.args):
        raise Declined("the loss's arguments cannot be told apart")
    options = _options(source, loss, [arg for arg in loss.args if arg not in (logits, targets)])
    head, unneeded, widens = _head(source, logits.value)
    seen = _module_call(evidence, source, head)
    if not (seen and seen.output_shape and seen.shapes[:1] != [None] and len(head.args) == 1 and not head.args[0].star):
        raise Declined("the logits are not the output of one module with one input")
    is_linear = seen.type == "Linear"
    step = next(iter(evidence.overweight.weighing.losses), None)
    if not is_linear and step and step.uses_batch_statistics:
        raise Declined("BatchNorm would see other statistics in a part of the batch")
    refuse_side_effects(evidence, [] if is_linear else evidence.overweight.weighing.blocks)
    rows = prod(seen.output_shape[:-1]) if is_linear else seen.output_shape[0]
    inputs = edits.operand(source, head.args[0].value) + ".flatten(0, -2)" * is_linear
    name, (cross_entropy, imports) = source.unused_name("loss_in_chunks"), edits.reference(source, CROSS_ENTROPY)
    helper = HELPER.format(
        name=name, cross_entropy=cross_entropy, sum=source.quoted("sum"), widened=".float()" * widens
    )
    shared = [*imports, *edits.define_before(source, loss, helper), *edits.remove_statements(source, unneeded)]
    full = rows * evidence.overweight.scale

    def at(size: int) -> Fix:
        given = [source.code(head.func), inputs, source.code(targets.value), f"rows={size}", *options]
        return Fix(
            title=f"Compute the loss for {size} {'positions' if is_linear else 'rows'} at a time",
            effect="random-stream" if step and step.draws and not is_linear else "rounding",
            edits=[*shared, *edits.replace(source, loss, f"{name}({', '.join(given)})")],
            relief=Relief(TRAINING, (share if is_linear else 1) * (1 - size / full), slows=0.2 + full / size / 1e3),
        )

    if rows < 2:
        raise Declined("the batch has only one row")
    return with_a_tight_heap(evidence, [at(size) for size in part_sizes(rows) if rows / size <= MOST_PARTS])


def _options(source: Source, loss: cst.Call, rest: list[cst.Arg]) -> list[str]:
    if source.qualified(loss.func) != CROSS_ENTROPY:
        if source.find(cst.Call, loss.func):
            raise Declined("the loss's module has no name")
        return [f"{name}={source.code(loss.func)}.{name}" for name in OPTIONS]
    if any(not arg.keyword or arg.keyword.value not in OPTIONS for arg in rest):
        raise Declined("the loss has weights or a reduction of its own")
    return [f"{arg.keyword.value}={source.code(arg.value)}" for arg in rest if arg.keyword]


def _head(source: Source, logits: cst.BaseExpression) -> tuple[cst.Call, list[Statement], bool]:
    """The call that makes the logits, the statements that only pass them on, and whether they are made fp32."""
    node, passing, widens, use = logits, list[Statement](), False, source.statement(logits)
    while not isinstance(node, cst.Call) or method_name(node) in RESHAPING:
        if isinstance(node, cst.Call):
            node, widens = receiver(node), widens or method_name(node) == "float"
            continue
        made = variables.definition(source, node) if isinstance(node, cst.Name) else None
        if not (made and isinstance(node, cst.Name)):
            raise Declined("the logits are made in another function, or are changed before the loss")
        passing.append(source.statement(made))
        for reader in variables.readers(source, passing[-1], node.value):
            if not variables.contains(source, logits, reader) and source.statement(reader) not in passing:
                raise Declined(f"{source.site(reader)} reads the logits too")
        node = made.value
    siblings = source.siblings(use)
    between = siblings[siblings.index(passing[-1]) : siblings.index(use)] if passing else []
    if variables.names_in(source, node) & variables.changed_in(source, [e for e in between if e not in passing]):
        raise Declined("the module's input changes before the loss")
    return node, passing, widens
