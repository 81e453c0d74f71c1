"""Tells code that runs again and again, also where a short run did not get to it."""

import libcst as cst

from advisor.analysis.evidence import Evidence
from advisor.analysis.recorded_calls import called_name
from advisor.analysis.variables import number
from advisor.patching.origins import Expression
from advisor.patching.source import Source, argument

DEEPEST = 4


def period(evidence: Evidence, source: Source, node: cst.CSTNode, depth: int = 0) -> int | None:
    """Every how many steps the code runs, by the `if step % n` around it. None if it is not known to run in steps."""
    every, child = 1, node
    for parent in source.ancestors(node):
        if isinstance(parent, cst.ExceptHandler):
            return None
        if isinstance(parent, cst.If) and child is not parent.test:
            modulus = _modulus(evidence, source, parent.test) if child is parent.body else None
            if not modulus and not evidence.ran(source.file, source.lines(_first(child))):
                return None
            every *= modulus or 1
        elif isinstance(parent, cst.For | cst.While) and _is_step_loop(evidence, source, parent):
            return every
        elif isinstance(parent, cst.FunctionDef):
            outer = [period(evidence, *call, depth + 1) for call in callers(evidence, parent) if depth < DEEPEST]
            return min((every * each for each in outer if each), default=None)
        child = parent
    return None


def callers(evidence: Evidence, function: cst.FunctionDef) -> list[tuple[Source, cst.Call]]:
    """By name. None are given where two functions share it."""
    name, sources = function.name.value, evidence.project.sources()
    if sum(each.name.value == name for source in sources for each in source.find(cst.FunctionDef)) > 1:
        return []
    return [(source, call) for source in sources for call in source.find(cst.Call) if called_name(source, call) == name]


def _first(node: cst.CSTNode) -> cst.CSTNode:
    block = node.body if isinstance(node, cst.Else) else node
    return block.body[0] if isinstance(block, cst.IndentedBlock) else node


def _is_step_loop(evidence: Evidence, source: Source, loop: cst.For | cst.While) -> bool:
    site = evidence.plan.loops[evidence.plan.step].site
    return bool(site and (site.file, site.line) == (source.file, source.site(loop).line))


def _modulus(evidence: Evidence, source: Source, test: cst.BaseExpression) -> int | None:
    for each in source.find(cst.BinaryOperation, test):
        if isinstance(each.operator, cst.Modulo):
            return integer(evidence, source, each.right)
    return None


def integer(evidence: Evidence, source: Source, node: cst.BaseExpression) -> int | None:
    """A literal, a constant or an argparse option."""
    name = source.code(node).rpartition(".")[2]
    for option in evidence.survey.options:
        if option.name == name and isinstance(node, cst.Attribute):
            if option.given:
                return int(option.given) if option.given.isdigit() else None
            source = evidence.source(option.site)
            default = argument(source.call_at(option.site), "default")
            node = default.value if default else node
    if isinstance(node, cst.Name | cst.Attribute):
        node = next(
            (each.node for each in evidence.origins.definitions(Expression(source, node)) if each.source is source),
            node,
        )
    value = number(source, node)
    return value if isinstance(value, int) and value > 0 else None
