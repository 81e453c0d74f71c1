"""Finds where a script switches checkpointing on, and switches it off there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import libcst as cst

from advisor.analysis import frameworks, variables
from advisor.engine import Declined, Edit, Evidence, Site
from advisor.patching import Expression, Rewrite, Source, argument, edits, is_constant, method_name

ENABLERS = (
    *("gradient_checkpointing_enable", "activation_checkpointing_enable"),
    *("enable_gradient_checkpointing", "set_grad_checkpointing"),
)
OPTIONS = ("gradient_checkpointing", "activation_checkpointing")
PREPARERS = ("prepare_model_for_kbit_training", "prepare_model_for_int8_training")
SINGLE, SEQUENTIAL = "torch.utils.checkpoint.checkpoint", "torch.utils.checkpoint.checkpoint_sequential"
HARMLESS = ("use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop")


@dataclass(frozen=True)
class Switch:
    site: Site
    off: Callable[[], Rewrite]


def find_switches(evidence: Evidence, stacks: list[list[Site]]) -> list[Switch]:
    ran = [
        (source, call)
        for source in evidence.project.sources()
        for call in source.find(cst.Call)
        if evidence.ran(source.file, source.lines(call))
    ]
    found = [Switch(s.site(call), partial(_drop_call, evidence, s, call)) for s, call in ran if _enables(call)]
    found += _trainer_options(evidence)
    found += [
        Switch(source.site(call), partial(_tell_peft, evidence, source, call))
        for source, call in ran
        if (source.qualified(call.func) or "").endswith(PREPARERS)
        and not _is_off(call, "use_gradient_checkpointing", 1)
    ]
    used = {(site.file, site.line) for stack in stacks for site in stack[:1]}
    direct = [
        (source, call)
        for source, call in ran
        if source.qualified(call.func) in (SINGLE, SEQUENTIAL)
        and any((source.file, line) in used for line in source.lines(call))
    ]
    if direct and not found:
        return [Switch(direct[0][0].site(direct[0][1]), partial(_call_directly, evidence, direct))]
    return found


def _enables(call: cst.Call) -> bool:
    return method_name(call) in ENABLERS and not _is_off(call, "enable", 0)


def _is_off(call: cst.Call, keyword: str, position: int) -> bool:
    given = argument(call, keyword, position)
    return given is not None and is_constant(given.value, "False")


def _trainer_options(evidence: Evidence) -> Iterator[Switch]:
    trainer = frameworks.named(evidence, "transformers")
    for name in OPTIONS if trainer and trainer.stack else ():
        if trainer and trainer.given.get(name):
            place = evidence.origins.keyword(trainer.stack, name) if trainer.supply.kind == "call" else None
            site = place.source.site(place.node) if place else trainer.stack[0]
            yield Switch(site, partial(frameworks.set_option, evidence, trainer, name, False))
            return


def _set_false(evidence: Evidence, source: Source, node: cst.BaseExpression) -> Rewrite | None:
    origin = evidence.origins.origin(Expression(source, node), True)
    if origin and origin.flag and not _takes_a_value(evidence, origin.flag):
        raise Declined(f"the script has its own switch: leave out `{origin.flag}`")
    return origin.set_to(False) if origin else None


def _takes_a_value(evidence: Evidence, flag: str) -> bool:
    """argparse's flags take none, or read any word as true."""
    return not any(flag in option.flags for option in evidence.survey.options)


def _by_own_switch(evidence: Evidence, source: Source, call: cst.Call) -> Rewrite | None:
    """Where a condition that names checkpointing leads to the call, the value that it tests is changed."""
    child: cst.CSTNode = call
    for parent in source.ancestors(call):
        if isinstance(parent, cst.FunctionDef):
            break
        if isinstance(parent, cst.If | cst.IfExp) and child is parent.body:
            for test in _conjuncts(parent.test):
                if any(word in source.code(test).lower() for word in ("checkpoint", "ckpt", "recompute", "remat")):
                    if change := _set_false(evidence, source, test):
                        return change
                    raise Declined(f"the script has its own switch: make `{source.code(test)}` false")
        child = parent
    return None


def _conjuncts(test: cst.BaseExpression) -> list[cst.BaseExpression]:
    if isinstance(test, cst.BooleanOperation) and isinstance(test.operator, cst.And):
        return [*_conjuncts(test.left), *_conjuncts(test.right)]
    return [test]


def _drop_call(evidence: Evidence, source: Source, call: cst.Call) -> Rewrite:
    if change := _by_own_switch(evidence, source, call):
        return change
    given = argument(call, "enable", 0) if method_name(call) == "set_grad_checkpointing" else None
    if given and not is_constant(given.value, "True"):
        return _set_false(evidence, source, given.value) or _cannot(source, given.value)
    if not isinstance(source.parent(call), cst.Expr):
        raise Declined(f"the result of the call at {source.site(call)} is used")
    return Rewrite(edits.remove_statements(source, [source.statement(call)]))


def _tell_peft(evidence: Evidence, source: Source, call: cst.Call) -> Rewrite:
    given = argument(call, "use_gradient_checkpointing", 1)
    if given and not is_constant(given.value, "True"):
        return _set_false(evidence, source, given.value) or _cannot(source, given.value)
    return Rewrite(edits.set_keyword(source, call, "use_gradient_checkpointing", "False", 1))


def _cannot(source: Source, node: cst.CSTNode) -> Rewrite:
    raise Declined(f"the script has its own switch: make `{source.code(node)}` false")


def _call_directly(evidence: Evidence, calls: list[tuple[Source, cst.Call]]) -> Rewrite:
    change, rewritten = Rewrite(), list[tuple[Source, cst.Call]]()
    for source, call in calls:
        if own := _by_own_switch(evidence, source, call):
            change += own
        else:
            change += Rewrite(edits.replace(source, call, _plain_call(source, call)))
            rewritten.append((source, call))
    for source, call in rewritten:
        change += Rewrite(_unused_import(source, call, [each for _, each in rewritten]))
    return change


def _plain_call(source: Source, call: cst.Call) -> str:
    if source.qualified(call.func) == SEQUENTIAL:
        layers, given = argument(call, "functions", 0), argument(call, "input", 2)
        if not layers or not given or isinstance(layers.value, cst.List | cst.ListComp):
            raise Declined(f"the layers at {source.site(call)} are not an `nn.Sequential`")
        return f"{edits.operand(source, layers.value)}({source.code(given.value)})"
    function, *rest = call.args
    if function.star or function.keyword or argument(call, "context_fn") or any(arg.star == "**" for arg in rest):
        raise Declined(f"the call at {source.site(call)} may pass options to `checkpoint` that change what it does")
    kept = (arg for arg in rest if not (arg.keyword and arg.keyword.value in HARMLESS))
    return f"{edits.operand(source, function.value)}({', '.join(_spelled(source, arg) for arg in kept)})"


def _spelled(source: Source, arg: cst.Arg) -> str:
    return (f"{arg.keyword.value}=" if arg.keyword else arg.star) + source.module.code_for_node(arg.value)


def _unused_import(source: Source, call: cst.Call, rewritten: list[cst.Call]) -> list[Edit]:
    if not isinstance(call.func, cst.Name):
        return []
    others = [node for node in source.mentions(call.func.value) if not any(node is each.func for each in rewritten)]
    statements = {source.statement(node) for node in others}
    part = variables.only_part(statements.pop()) if len(statements) == 1 else None
    if isinstance(part, cst.ImportFrom) and not isinstance(part.names, cst.ImportStar) and len(part.names) == 1:
        return edits.remove_statements(source, [source.statement(part)])
    return []
