from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import libcst as cst
import numpy as np

from advisor.analysis import Assumption, CallsTorch, Place, SetOnce, require
from advisor.analysis.line_costs import matters, share_with_backward, step_share
from advisor.analysis.recorded_calls import RecordedCalls
from advisor.analysis.variables import changed_in, contains, names_in, number, readers
from advisor.engine import Declined, Edit, Evidence, Fix, Problem, rule
from advisor.model.recording import Operation
from advisor.patching import Source, edits
from advisor_rules.kernels._formulas import FUNCTIONS, Formula, Key, NotAFormula, softmax

TELLTALES = ("tanh", "erf", "sigmoid", "exp", "sqrt", "rsqrt", "pow", "logsumexp", "softmax")
SMALLEST_FORWARD_SHARE = 0.01
"""The backward pass through these lines costs about as much again, and is not timed by line."""
SCALES = (3.0, 0.5, 1e-2, 1e-4)
"""Small inputs show on which side of the square root an epsilon stands."""
ELEMENTWISE: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("gelu", ""): lambda x: x * (1 + FUNCTIONS["erf"](x / 2**0.5)) / 2,
    ("gelu", "tanh"): lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    ("silu", ""): lambda x: x / (1 + np.exp(-x)),
    ("mish", ""): lambda x: x * np.tanh(np.log1p(np.exp(x))),
}


@dataclass(frozen=True)
class Match:
    formula: Formula
    function: str
    arguments: list[str]
    inputs: set[str]
    inlined: dict[cst.Assign, set[cst.CSTNode]]

    @property
    def assumptions(self) -> list[Assumption]:
        source, parts = self.formula.source, (self.formula.root, *self.inlined)
        calls = [call for part in parts for call in source.find(cst.Call, part)]
        constants = [SetOnce(Place(source, node)) for node in self.formula.constants]
        return [*constants, *(CallsTorch(Place(source, call)) for call in calls)]

    @property
    def lines(self) -> list[tuple[str, int]]:
        source = self.formula.source
        return [(source.file, line) for node in (self.formula.root, *self.inlined) for line in source.lines(node)]


@rule("manual-activation", "An activation or a norm is written out")
def manual_activation(evidence: Evidence) -> Iterator[Problem]:
    """A GELU, SiLU, Mish, softmax or norm that is written out of small operators passes over the tensor once for each,
    and keeps each result for the backward pass. torch's own function does it in one pass.

    **Fix.** The function from `torch.nn.functional`. The formula is evaluated on test inputs of several sizes and must
    give that function's values, so its spelling does not matter, and near misses such as a norm with an unbiased
    variance are left alone. Parameters and checkpoint keys stay. Class: `rounding`.

    **Assumes** that a global or attribute whose value makes the formula match, such as a `beta` of 1, is set by one
    line of the project and no other, and that the functions in the formula are torch's. A norm's weight, bias and
    epsilon are passed on.

    **Refused** where other code reads a value from the middle of the formula.
    """
    files = sorted({op.site.file for op in evidence.survey.operations if op.name in TELLTALES})
    matches = [match for file in files for match in _matches(RecordedCalls(evidence, evidence.project.source(file)))]
    lines = [line for match in matches for line in match.lines]
    share = step_share(evidence, lines)
    if matches and matters(evidence, share, SMALLEST_FORWARD_SHARE):
        matches.sort(key=lambda match: -step_share(evidence, match.lines))
        sites = [match.formula.source.site(match.formula.root) for match in matches]
        yield Problem(
            site=sites[0],
            title=f"{_listed(matches)} written out of small operators",
            evidence=[
                *(
                    f"The formula at {site} has the values of `{m.function}`."
                    for site, m in zip(sites, matches, strict=True)
                ),
                f"In the forward pass alone, these lines take {share:.0%} of a step.",
            ],
            cost=evidence.cost(share_with_backward(evidence, lines), is_bound=True),
            fix=partial(_fix, evidence, matches),
            expected_gain=min(0.6, 1.5 * share),
        )


def _listed(matches: list[Match]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(match.function for match in matches))


def _matches(calls: RecordedCalls) -> Iterator[Match]:
    """Later and larger expressions come first, so that a norm is matched together with its weight and bias."""
    source, taken = calls.source, list[cst.CSTNode]()
    scopes = {source.scope(source.statement_at(op.site.line)) for op in calls.all if op.name in TELLTALES}
    nodes: list[cst.BaseExpression] = [*source.find(cst.BinaryOperation), *source.find(cst.Call)]
    for node in sorted(nodes, key=lambda node: (-source.span(node)[1], source.span(node)[0])):
        made = calls.of(node)
        if not (made and made.output and made.output.shape and "float" in made.output.dtype):
            continue
        is_free = source.scope(node) in scopes and not any(contains(source, each, node) for each in taken)
        if is_free and (match := _identify(calls, Formula(source, node), made)):
            taken += [node, *match.inlined]
            yield match


def _identify(calls: RecordedCalls, formula: Formula, made: Operation) -> Match | None:
    source, parts = calls.source, [node for node, _ in formula.parts(formula.root)]
    if not made.output or not any((op := calls.of(node)) and op.name in TELLTALES for node in parts):
        return None
    shape = tuple(range(3, 3 + len(made.output.shape)))
    variables = {
        formula.key(node): node for node in parts if isinstance(node, cst.Name | cst.Attribute | cst.Subscript)
    }
    for key, node in variables.items():
        if source.find(cst.Call, node) or not _has_shape(calls, parts, formula, key, made.output.shape):
            continue
        others = {formula.key(each): each for each, is_leaf in formula.parts(formula.root, stop=key) if is_leaf}
        small = [each for each, _ in formula.parts(formula.root, stop=key) if 0 < (number(source, each) or 0) <= 0.01]
        with suppress(NotAFormula):
            if found := _plain(formula, key, shape):
                return Match(formula, found[0], [key[0], *found[1]], {key[0]}, formula.inlined)
        if len(others) <= 3 and (match := _norm(calls, formula, key, shape, others, small, made.output.shape[-1])):
            return match
    return None


def _has_shape(
    calls: RecordedCalls, parts: list[cst.BaseExpression], formula: Formula, key: Key, shape: list[int]
) -> bool:
    """Whether the value was seen as a float tensor of the result's shape, so that nothing was broadcast."""
    users = (_user(calls, node) for node in parts if formula.key(node) == key)
    return any(op and op.inputs and all(t.shape == shape and "float" in t.dtype for t in op.inputs) for op in users)


def _user(calls: RecordedCalls, node: cst.CSTNode) -> Operation | None:
    """The torch call that takes the node."""
    parent = calls.source.parent(node)
    if isinstance(parent, cst.UnaryOperation):
        return calls.of(parent, "neg")
    user = calls.source.parent(parent) if isinstance(parent, cst.Arg | cst.Attribute) else parent
    return calls.of(user) if user else None


def _samples(shape: tuple[int, ...]) -> list[Any]:
    return [scale * np.random.default_rng(0).normal(size=(*shape[:-1], 64)) for scale in SCALES]


def _same(values: list[Any], wanted: list[Any]) -> bool:
    return all(
        np.shape(a) == b.shape and np.allclose(a, b, rtol=2e-5, atol=1e-5 * np.abs(b).mean())
        for a, b in zip(values, wanted, strict=True)
    )


def _plain(formula: Formula, key: Key, shape: tuple[int, ...]) -> tuple[str, list[str]] | None:
    samples = _samples(shape)
    values = [formula.value({key: x}) for x in samples]
    for (name, variant), function in ELEMENTWISE.items():
        if _same(values, [function(x) for x in samples]):
            return name, [f"approximate={formula.source.quoted(variant)}"] * bool(variant)
    if sum(1 for _ in formula.parts(formula.root, stop=key)) < 2:
        return None  # it is torch's softmax already
    # The axis is written as the script counts it, which also holds for inputs of another rank.
    written = {
        number(formula.source, each)
        for node in (formula.root, *formula.inlined)
        for each in (*formula.source.find(cst.Integer, node), *formula.source.find(cst.UnaryOperation, node))
    }
    for axis in (each for each in range(-len(shape), len(shape)) if each in written):
        if _same(values, [softmax(x, axis) for x in samples]):
            return "softmax", [f"dim={axis}"]
        if _same(values, [np.log(softmax(x, axis)) for x in samples]):
            return "log_softmax", [f"dim={axis}"]
    return None


def _norm(
    calls: RecordedCalls,
    formula: Formula,
    key: Key,
    shape: tuple[int, ...],
    others: dict[Key, cst.BaseExpression],
    small: list[cst.BaseExpression],
    width: int,
) -> Match | None:
    """Tries each of the other values as the weight, the bias and the epsilon."""
    source, samples, random = calls.source, _samples(shape), np.random.default_rng(1)
    for roles in permutations(("weight", "bias", "eps"), len(others)):
        cast = dict(zip(roles, others, strict=True))
        if not all(_can_play(calls, others[each], role, width) for role, each in cast.items()):
            continue
        if "eps" not in cast and len(small) != 1:
            continue
        eps = 0.37 if "eps" in cast else number(source, small[0]) or 0
        given = {"weight": random.normal(size=64), "bias": random.normal(size=64), "eps": eps}
        weight, bias = given["weight"] if "weight" in cast else 1, given["bias"] if "bias" in cast else 0
        try:
            values = [formula.value({key: x} | {each: given[role] for role, each in cast.items()}) for x in samples]
        except NotAFormula:
            continue
        for name in ("layer_norm", "rms_norm")[: 1 if "bias" in cast else 2]:
            centred = [x - x.mean(-1, keepdims=True) * (name == "layer_norm") for x in samples]
            if _same(values, [x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight + bias for x in centred]):
                code = {"eps": source.code(small[0]) if small else ""} | {role: each[0] for role, each in cast.items()}
                keywords = [f"{role}={code[role]}" for role in ("weight", "bias", "eps") if role in code]
                inputs = {key[0], *(name for each in others.values() for name in names_in(source, each))}
                return Match(formula, name, [key[0], f"{key[0]}.shape[-1:]", *keywords], inputs, formula.inlined)
    return None


def _can_play(calls: RecordedCalls, node: cst.BaseExpression, role: str, width: int) -> bool:
    user = _user(calls, node)
    if not user or calls.source.find(cst.Call, node):
        return False
    if role == "eps":
        return len(user.inputs) == 1 and bool(user.numbers)
    return len({each.dtype for each in user.inputs}) == 1 and [each.shape for each in user.inputs].count([width]) == 1


def _fix(evidence: Evidence, matches: list[Match]) -> Fix:
    changes: list[Edit] = []
    done, reasons = [], []
    for match in matches:
        try:
            require(evidence.program, match.assumptions)
            changes += _rewrite(match.formula.source, match)
            done.append(match)
        except Declined as reason:
            reasons.append(str(reason))
    if not done:
        raise Declined(reasons[0])
    assumes = [each for match in done for each in match.assumptions]
    return Fix(title=f"Call torch's own {_listed(done)}", effect="rounding", edits=changes, assumes=assumes)


def _rewrite(source: Source, match: Match) -> list[Edit]:
    root, removed = match.formula.root, [source.statement(assignment) for assignment in match.inlined]
    for assignment, uses in match.inlined.items():
        name = source.code(assignment.targets[0].target)
        if outside := [each for each in readers(source, source.statement(assignment), name) if each not in uses]:
            raise Declined(f"`{name}` is also read at {source.site(outside[0])}")
    siblings, last = source.siblings(source.statement(root)), source.statement(root)
    between = siblings[min(map(siblings.index, (*removed, last))) : siblings.index(last)]
    if changed := match.inputs & changed_in(source, (each for each in between if each not in removed)):
        raise Declined(f"`{min(changed)}` changes in the middle of the formula at {source.site(root)}")
    function, imports = edits.reference(source, f"torch.nn.functional.{match.function}")
    call = f"{function}({', '.join(match.arguments)})"
    return [*imports, *edits.remove_statements(source, removed), *edits.replace(source, root, call)]
