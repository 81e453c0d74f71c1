from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import Assumption, NeverUses, Place, SetOnce, Unhooked
from advisor.analysis.taped import Taped, by_line, shape_text
from advisor.analysis.variables import number
from advisor.engine import Edit, Evidence, Fix, NotMeasured, Problem, Site, rule
from advisor.model.tape import TapedCall
from advisor.patching import Source, edits
from advisor_rules.values import _skipping
from advisor_rules.values._returned import drops

FEWEST_UNUSED, LEAST_UNUSED_SHARE = 2, 0.4
"""What is still alive when a watched step ends may be read later, so it is not counted."""
DROPOUT_POSITION = "10"
"""Among the arguments of `multi_head_attention_forward`."""
READ_OUT_OF_SIGHT = NeverUses(
    ("torch.jit", "torch.nn.DataParallel", "torch.utils.cpp_extension", "threading", "concurrent.futures"),
    "may read tensors where the tape does not see it",
)


@rule("unused-work", "A result is computed and never read", needs=["tape"])
def unused_work(evidence: Evidence) -> Iterator[Problem]:
    """A result that reaches no gradient, no print and no file costs its time for nothing. Examples are logits beside
    a value head, a term whose weight is 0, and a metric that is overwritten before anything reads it.

    **Fix.** Class: `exact`. For attention it is `rounding`, or `random-stream` with dropout.

    | Who reads the result | The patch |
    | --- | --- |
    | Nobody | Its assignment is removed |
    | One branch, or the code after the loop | It is computed there |
    | A product with a weight of 0 | It is computed only while that weight is not 0 |
    | Other callers of its function | The function gets a keyword with which this caller skips it |
    | Nobody, and it is the weights of `nn.MultiheadAttention` | `need_weights=False` |

    **Assumes** that the skipped layers have no hooks.

    **Refused** where the skipped code may draw random numbers or update statistics. A term whose weight is 0 is
    reported only if one line sets that weight.
    """
    taped = Taped(evidence)
    unused = [call for call in taped.calls if _is_unused(call)]
    groups = [(calls, cost) for calls in _groups(taped, unused) if (cost := taped.cost(calls))]
    if groups and (reason := READ_OUT_OF_SIGHT.breach(evidence.program)):
        raise NotMeasured(reason)
    for calls, cost in groups:
        dearest = max(calls, key=lambda call: call.seconds)
        zeroed = next((call.zeroed_at for call in calls if call.zeroed_at), None)
        if zeroed and not (_stays_zero(taped, zeroed)):
            continue
        made = f"`{dearest.name}` gives {shape_text(dearest.output.shape)} values" if dearest.output else "It runs"
        yield Problem(
            site=dearest.site,
            title="This term is multiplied by zero" if zeroed else "This result is computed and then dropped",
            evidence=[
                f"{made}. In {dearest.unused} of {dearest.calls} watched calls the result was freed without reaching "
                "a gradient, a lasting tensor or a Python value.",
                *([f"Its weight at {zeroed} is 0, and no other line sets it."] if zeroed else []),
            ],
            cost=cost,
            fix=partial(_skipping.skip, taped, dearest, calls),
            advice="Skip it, or compute it only where it is read. Keep it if it draws random numbers.",
        )
    yield from _attention_weights(taped)


def _attention_weights(taped: Taped) -> Iterator[Problem]:
    """To hand them out, torch builds the whole matrix of scores and leaves its fused kernel aside."""
    dropped: dict[cst.Call, TapedCall] = {}
    for call in taped.calls:
        if call.through == "MultiheadAttention.forward" and call.options.get("need_weights"):
            source = taped.evidence.source(call.site)
            node = next((each for each in source.expressions_at(call.site) if isinstance(each, cst.Call)), None)
            is_plain = node and sum(not each.keyword for each in node.args) < 5
            if node and is_plain and drops(source, node, 1, 2):
                dropped.setdefault(node, call)
    calls = [call for call in taped.calls if any(call.site == each.site for each in dropped.values())]
    if dropped and (cost := taped.cost([call for call in calls if call.options.get("need_weights")])):
        yield Problem(
            site=calls[0].site,
            title="Attention weights are asked for and then dropped",
            evidence=[f"At {each.site}, no line reads the layer's second result." for each in dropped.values()][:4],
            cost=cost.model_copy(update={"is_bound": True}),
            fix=partial(_without_weights, taped, dropped),
            advice="Pass `need_weights=False`, so that torch can use its fused attention.",
        )


def _without_weights(taped: Taped, dropped: dict[cst.Call, TapedCall]) -> Fix:
    changes, assumes = list[Edit](), list[Assumption]()
    for node, call in dropped.items():
        source = taped.evidence.source(call.site)
        changes += edits.set_keyword(source, node, "need_weights", "False")
        assumes.append(Unhooked(source.code(node.func), taped.evidence.program.things(node.func)))
    has_dropout = any(call.options.get(DROPOUT_POSITION) for call in dropped.values())
    return Fix("Pass `need_weights=False`", "random-stream" if has_dropout else "rounding", changes, assumes=assumes)


def _is_unused(call: TapedCall) -> bool:
    return call.unused >= max(FEWEST_UNUSED, LEAST_UNUSED_SHARE * call.calls)


def _groups(taped: Taped, unused: list[TapedCall]) -> list[list[TapedCall]]:
    """Calls that share a line or feed each other are one piece of waste."""
    groups: list[list[TapedCall]] = []
    for calls in by_line(unused):
        near = {id(each) for call in calls for each in (*taped.sources(call), *taped.takers(call))}
        joined = [group for group in groups if any(id(each) in near for each in group)]
        groups = [group for group in groups if not any(group is each for each in joined)]
        groups.append([*calls, *(call for group in joined for call in group)])
    return groups


def _stays_zero(taped: Taped, site: Site) -> bool:
    """A weight that a schedule may raise is no waste."""
    source = taped.evidence.source(site)
    operations = (each for each in source.expressions_at(site) if isinstance(each, cst.BinaryOperation))
    product = next((each for each in operations if isinstance(each.operator, cst.Multiply)), None)
    for side in (product.left, product.right) if product else ():
        is_a_setting = isinstance(side, cst.Name | cst.Attribute) and not _may_be_computed(source, side)
        if number(source, side) == 0 or (is_a_setting and SetOnce(Place(source, side)).holds(taped.evidence.program)):
            return True
    return False


def _may_be_computed(source: Source, name: cst.BaseExpression) -> bool:
    settings = source.assignments(source.code(name))
    if isinstance(name, cst.Name) and not settings:
        return True
    return any(number(source, each.value) != 0 for each in settings)
