import re
from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import Assumption, CallsTorch, DifferentiatedOnce, OnlyCalled, Place, Program, require
from advisor.analysis.line_costs import matters, share_with_backward, step_share
from advisor.analysis.recorded_calls import RecordedCalls
from advisor.analysis.variables import (
    assigned_name,
    changed_in,
    contains,
    definition,
    names_in,
    number,
    only_part,
    readers,
)
from advisor.engine import Declined, Edit, Evidence, Fix, Problem, rule
from advisor.patching import Source, Statement, argument, edits, is_constant, method_name, receiver
from advisor_rules.kernels._attention_chain import PRODUCTS, Chain, ChainLink, Product, follow, layer_called, product_at
from advisor_rules.kernels._attention_masks import check_fill, is_causal, visible

SMALLEST_FORWARD_SHARE = 0.01
"""The backward pass through these lines costs about as much again, and is not timed by line."""
ORDER = re.compile(r"(multiply |divide )*(add |fill |keep )?(multiply |divide )*softmax (dropout )?")
LINE_LENGTH = 100

Found = tuple[Source, Chain]


@rule("manual-attention", "Attention is written out")
def manual_attention(evidence: Evidence) -> Iterator[Problem]:
    """Written-out attention stores a score for every pair of positions, and passes over all of them to scale, to mask
    and for the softmax. `scaled_dot_product_attention` works in blocks that fit the cache, and skips the hidden half
    of a causal mask.

    **Fix.** One call of that function. `is_causal=True` is used only for a triangular mask that is built from sizes
    alone and hid exactly the future in every call seen. Any other mask is passed on. Buffers stay, so checkpoints keep
    their keys. Class: `rounding`, or `random-stream` with dropout on the weights.

    **Assumes** that no line, run or not, differentiates twice, and that nobody hooks or replaces a softmax or dropout
    layer that the patch no longer calls. The scale and the dropout's rate and mode are passed on, and so is a mask that
    any line may change.

    **Refused** where the scores or weights are returned or used, where the scale is learned, and where a mask with a
    finite fill might hide a whole row.
    """
    found: list[Found] = []
    for file in sorted({op.site.file for op in evidence.survey.operations if op.name in PRODUCTS}):
        source = evidence.project.source(file)
        calls = RecordedCalls(evidence, source)
        products = (product_at(calls, node) for node in (*source.find(cst.BinaryOperation), *source.find(cst.Call)))
        found += [(source, chain) for product in products if product and (chain := follow(calls, product))]
    lines = [line for each in found for line in _lines(*each)]
    share = step_share(evidence, lines)
    if found and matters(evidence, share, SMALLEST_FORWARD_SHARE):
        sizes = [(s.site(c.scores.node), c.scores.made.output.shape) for s, c in found if c.scores.made.output]
        yield Problem(
            site=sizes[0][0],
            title="Attention is computed step by step",
            evidence=[
                *(f"The scores at {site} are a {' x '.join(map(str, shape))} tensor." for site, shape in sizes),
                f"In the forward pass alone, these lines take {share:.0%} of a step.",
            ],
            cost=evidence.cost(share_with_backward(evidence, lines), is_bound=True),
            fix=partial(_fix, evidence, found),
            expected_gain=min(0.7, 1.2 * share),
        )


def _lines(source: Source, chain: Chain) -> list[tuple[str, int]]:
    nodes = (*chain.statements, (chain.mix or chain.scores).node)
    return [(source.file, line) for node in nodes for line in source.lines(node)]


def _fix(evidence: Evidence, found: list[Found]) -> Fix:
    changes: list[Edit] = []
    reasons, drops, precautions = [], False, []
    assumes: list[Assumption] = [DifferentiatedOnce("the fused attention kernels do not support")]
    for source, chain in found:
        try:
            require(evidence.program, own := list(_assumptions(source, chain)))
            changes += (rewritten := _rewrite(evidence.program, source, chain))
            assumes += own
            # A mask under an `if` that this run did not take is passed on all the same.
            precautions += evidence.in_unrun_code(rewritten) if any(link.guard for link in chain.links) else []
            drops |= any(link.kind == "dropout" for link in chain.links)
        except Declined as reason:
            reasons.append(str(reason))
    if not changes:
        raise Declined(reasons[0])
    return Fix(
        title="Use `scaled_dot_product_attention`",
        effect="random-stream" if drops else "rounding",
        edits=changes,
        caveat=f"Left as it is: {'; '.join(reasons)}." if reasons else None,
        precautions=precautions,
        assumes=assumes,
    )


def _assumptions(source: Source, chain: Chain) -> Iterator[Assumption]:
    """The calls that the patch removes must do nothing but what they were seen to do."""
    for node in (each.node for each in (chain.scores, *chain.links, chain.mix) if each):
        if isinstance(node, cst.Call):
            yield (
                OnlyCalled(Place(source, node.func)) if layer_called(source, node) else CallsTorch(Place(source, node))
            )


def _rewrite(program: Program, source: Source, chain: Chain) -> list[Edit]:
    assert chain.mix
    site, links = source.site(chain.scores.node), [link for link in chain.links if link.kind != "cast"]
    kinds = "".join(f"{link.kind} " for link in links)
    if not ORDER.fullmatch(kinds) or re.search("add (multiply|divide)", kinds):
        raise Declined(f"the scores at {site} go through steps that the fused function does not have")
    if any(link.guard for link in chain.links if link.kind in ("multiply", "divide", "softmax")):
        raise Declined(f"the scores at {site} are not always treated alike")
    tensors, ending = _tensors(source, chain.scores, chain.mix)
    _check_shapes(source, chain, links)

    options = [option for link in links for option in _options(program, source, link)]
    options += _scale(program, source, chain, links)
    removed = [*chain.statements, *_unused_mask(program, source, links)]
    corrected = _correct_strays(source, chain, removed, options)
    _check_inputs_stay(source, chain, links, removed)

    function, imports = edits.reference(source, "torch.nn.functional.scaled_dot_product_attention")
    arguments = ", ".join([*tensors, *options])
    indent, line = source.indent(chain.mix.node), source.lines(chain.mix.node).start
    rest = len(source.line_text(line).partition("#")[0]) - len(source.code(chain.mix.node))
    if rest + len(function + arguments + ending) > LINE_LENGTH:
        arguments = f"\n{indent}{source.module.default_indent}{arguments}\n{indent}"
    call = f"{function}({arguments}){ending}{'.contiguous()' * _is_viewed(program, source, chain.mix.node)}"
    return [*imports, *corrected, *_removed(source, removed), *edits.replace(source, chain.mix.node, call)]


def _removed(source: Source, statements: list[Statement]) -> list[Edit]:
    """A comment above the first statement stays, as it describes the whole. Those above later ones go with them."""
    changes = edits.remove_statements(source, statements)
    for statement in sorted(statements, key=source.span)[1:]:
        first, siblings = source.lines(statement).start, source.siblings(statement)
        if statement.leading_lines and not all(each in statements for each in siblings):
            start = source.line_start(first - len(statement.leading_lines))
            changes += edits.splice(source, start, source.line_start(first), "")
    return changes


def _tensors(source: Source, scores: Product, mix: Product) -> tuple[list[str], str]:
    """Queries, keys and values with positions and features last, and what gives the result its former layout."""
    ranks = {len(each.shape) for each in (*scores.made.inputs, *mix.made.inputs)}
    if len(ranks) > 1 or min(ranks) < 3 or len({each.dtype for each in scores.made.inputs}) > 1:
        raise Declined(f"the tensors at {source.site(scores.node)} are not batches of queries, keys and values")
    query, key, value = (edits.operand(source, each) for each in (scores.left, scores.right, mix.right))
    ending = ""
    if scores.equation:
        left, right, out, summed = _terms(source, scores)
        query += _permutation(source, scores, left, out[:-1] + summed)
        key += _permutation(source, scores, right, out[:-2] + out[-1] + summed)
    else:
        key = _untransposed(source, scores.right, min(ranks))
    if mix.equation:
        left, right, out, summed = _terms(source, mix)
        feature = "".join(letter for letter in right if letter not in left)
        value += _permutation(source, mix, right, left[:-2] + summed + feature)
        ending = _permutation(source, mix, left[:-1] + feature, out)
    if ranks == {3}:  # the fused kernels take four dimensions only
        return [f"{each}.unsqueeze(0)" for each in (query, key, value)], f".squeeze(0){ending}"
    bare = {edits.operand(source, each): source.code(each) for each in (scores.left, mix.right)}
    return [bare.get(each, each) for each in (query, key, value)], ending


def _terms(source: Source, product: Product) -> tuple[str, str, str, str]:
    match = re.fullmatch(r"([\w.]+),([\w.]+)->([\w.]+)", product.equation or "")
    summed = [letter for letter in match[1] if letter not in match[3]] if match else []
    if not match or len(summed) != 1:
        raise Declined(f"the `einsum` at {source.site(product.node)} is not a plain batched product")
    return match[1], match[2], match[3], summed[0]


def _permutation(source: Source, product: Product, given: str, wanted: str) -> str:
    if given == wanted:
        return ""
    if sorted(given) != sorted(wanted) or len(set(given)) < len(given) or "." in given:
        raise Declined(f"the `einsum` at {source.site(product.node)} is not a plain batched product")
    moved = [index for index, letter in enumerate(given) if wanted[index] != letter]
    if len(moved) == 2:
        return f".transpose({moved[0]}, {moved[1]})"
    return f".permute({', '.join(str(given.index(letter)) for letter in wanted)})"


def _untransposed(source: Source, keys: cst.BaseExpression, rank: int) -> str:
    if isinstance(keys, cst.Attribute) and keys.attr.value == "mT":
        return edits.operand(source, keys.value)
    if isinstance(keys, cst.Call) and all(isinstance(number(source, arg.value), int) for arg in keys.args):
        axes = [int(number(source, arg.value) or 0) % rank for arg in keys.args]
        swaps = method_name(keys) == "transpose" and sorted(axes) == [rank - 2, rank - 1]
        if swaps or (method_name(keys) == "permute" and axes == [*range(rank - 2), rank - 1, rank - 2]):
            return edits.operand(source, receiver(keys))
    return f"{edits.operand(source, keys)}.transpose(-2, -1)"


def _check_shapes(source: Source, chain: Chain, links: list[ChainLink]) -> None:
    shape = chain.scores.made.output.shape if chain.scores.made.output else []
    for link in links:
        if link.kind == "softmax" and [number(source, each) for each in link.arguments] not in ([-1], [len(shape) - 1]):
            raise Declined(f"the softmax at {source.site(link.node)} is not over the keys")
        if link.made and link.made.output and link.made.output.shape != shape:
            raise Declined(f"{source.site(link.node)} changes the shape of the scores")
        if link.kind == "add" and not (link.made and len(link.made.inputs) == 2):
            raise Declined(f"what {source.site(link.node)} adds was not seen to be a tensor")
        if link.kind == "add" and link.made and any("float" not in each.dtype for each in link.made.inputs):
            raise Declined(f"the mask that {source.site(link.node)} adds does not hold floats")


def _options(program: Program, source: Source, link: ChainLink) -> list[str]:
    test = source.code(link.guard.test) if link.guard else None
    if link.kind == "dropout":
        call = cst.ensure_type(link.node, cst.Call)
        training: str | None
        if layer_called(source, call):
            rate, training = f"{source.code(call.func)}.p", f"{source.code(call.func)}.training"
        else:
            given, mode = argument(call, "p", 1), argument(call, "training", 2)
            rate, training = source.code(given.value) if given else "0.5", source.code(mode.value) if mode else None
        guard = test and link.guard and (f"({test})" if isinstance(link.guard.test, cst.BooleanOperation) else test)
        conditions = " and ".join(dict.fromkeys(each for each in (guard, training) if each))
        return [f"dropout_p={rate} if {conditions} else 0.0" if conditions else f"dropout_p={rate}"]
    if link.kind not in ("add", "fill", "keep"):
        return []
    if link.kind != "add":
        check_fill(program, source, link)
    if is_causal(program, source, link):
        return [f"is_causal=bool({test})" if test else "is_causal=True"]
    return [f"attn_mask={visible(source, link)}" + (f" if {test} else None" if test else "")]


def _scale(program: Program, source: Source, chain: Chain, links: list[ChainLink]) -> list[str]:
    factors, code = [link for link in links if link.kind in ("multiply", "divide")], ""
    for link in factors:
        factor, inputs = edits.operand(source, link.arguments[0]), link.made.inputs if link.made else []
        if len(inputs) != 1:
            constant = [each for each in inputs if each.shape in ([], [1]) and not each.requires_grad]
            may_thaw = any(each.name == "torch.nn.Parameter" for each in program.things(link.arguments[0]))
            if not constant or may_thaw:
                raise Declined(f"the scale at {source.site(link.node)} is learned, or is not one number")
            factor = f"float({source.code(link.arguments[0])})"
        elif isinstance(link.arguments[0], cst.Integer | cst.Float) or (link.kind, len(factors)) == ("multiply", 1):
            factor = source.code(link.arguments[0])
        code = f"{code or 1} / {factor}" if link.kind == "divide" else f"{code} * {factor}".removeprefix(" * ")
    names = {source.code(each).partition(".")[0] for each in (chain.scores.left, chain.scores.right)}
    width = "|".join(rf"{re.escape(name)}\.(size\(-1\)|shape\[-1\])" for name in names)
    default = rf"1(\.0)?/(math\.sqrt\(({width})\)|\(({width})\*\*0?\.5\))|({width})\*\*\(?-0?\.5\)?"
    # Only a scale that is the default by its very code may be left out: one that equals it here may not elsewhere.
    is_default = re.fullmatch(default, code.replace(" ", "")) and _has_plain_operands(source, chain.scores)
    return [] if is_default else [f"scale={code or '1.0'}"]


def _has_plain_operands(source: Source, scores: Product) -> bool:
    keys = _untransposed(source, scores.right, len(scores.made.inputs[1].shape))
    return not scores.equation and isinstance(scores.left, cst.Name) and keys.isidentifier()


def _unused_mask(program: Program, source: Source, links: list[ChainLink]) -> list[Statement]:
    """The local variable that held a causal mask, if nothing else reads it."""
    for link in (link for link in links if is_causal(program, source, link)):
        for name in source.find(cst.Name, link.arguments[0]):
            made = definition(source, name) if name in source.mentions(name.value, link.arguments[0]) else None
            is_mask = made and source.has_name("tril", "triu", "tril_", "triu_", "self", within=made)
            if made and is_mask and readers(source, source.statement(made), name.value) == [name]:
                return [source.statement(made)]
    return []


def _correct_strays(source: Source, chain: Chain, removed: list[Statement], options: list[str]) -> list[Edit]:
    """The scores no longer exist. Code that only asks for their device or type can ask the queries."""
    changes: list[Edit] = []
    assert chain.mix
    for stray in dict.fromkeys(chain.strays):
        parent, query = source.parent(stray), chain.scores.left
        is_gone = any(contains(source, each, stray) for each in (*removed, chain.mix.node))
        asks = isinstance(parent, cst.Attribute) and parent.attr.value in ("device", "dtype")
        asks_size = isinstance(parent, cst.Attribute) and parent.attr.value in ("size", "shape")
        pattern = re.compile(rf"(?<![\w.]){source.code(stray)}(?=\.)")
        if asks and isinstance(query, cst.Name) and is_gone:
            options[:] = [re.sub(rf"{pattern.pattern}(?=\.(device|dtype))", query.value, each) for each in options]
        elif asks and isinstance(query, cst.Name):
            changes += edits.replace(source, stray, query.value)
        elif not (asks_size and is_gone and not any(pattern.search(each) for each in options)):
            raise Declined(f"the attention scores or weights are also used at {source.site(stray)}")
    return changes


def _check_inputs_stay(source: Source, chain: Chain, links: list[ChainLink], removed: list[Statement]) -> None:
    """Everything is now evaluated at the last product, so nothing may change on the way there."""
    assert chain.mix
    last, scope = source.span(source.statement(chain.mix.node))[0], source.scope(chain.mix.node)
    kept = [each for each in source.find(cst.SimpleStatementLine, scope) if each not in removed]
    moved = [chain.scores.left, chain.scores.right, *(each for link in links for each in link.arguments)]
    moved += [link.guard.test for link in links if link.guard and not _tests_for_none(link.guard.test)]
    for node in moved:
        between = [each for each in kept if source.span(node)[1] <= source.span(each)[0] < last]
        if changed := names_in(source, node) & changed_in(source, between):
            raise Declined(f"`{min(changed)}` changes in the middle of the attention at {source.site(node)}")


def _tests_for_none(test: cst.BaseExpression) -> bool:
    last = test.comparisons[-1] if isinstance(test, cst.Comparison) else None
    return last is not None and isinstance(last.operator, cst.IsNot) and is_constant(last.comparator, "None")


def _is_viewed(program: Program, source: Source, node: cst.CSTNode) -> bool:
    """The fused result may be laid out otherwise, which `view` does not take."""
    statement, users = source.statement(node), [node]
    if name := assigned_name(only_part(statement)):
        users += readers(source, statement, name)
    viewed = (call.owners for call in program.calls(".view", ".view_as"))
    elsewhere = any(owners & program.things(node) and all(e.kind != "view" for e in owners) for owners in viewed)
    return elsewhere or any(isinstance(p := source.parent(e), cst.Attribute) and p.attr.value == "view" for e in users)
