from collections.abc import Iterator
from functools import partial

from advisor.analysis.taped import Taped
from advisor.engine import Evidence, Problem, rule
from advisor_rules.values import (
    _broadcasts,
    _copies,
    _dense_targets,
    _products,
    _slow_forms,
    _temporaries,
    _wasted_rows,
)
from advisor_rules.values._dear import Dear, as_one_fix

KINDS = (
    _products.coordinate_products,
    _products.wide_convolutions,
    _products.diagonals,
    _products.inverses,
    _dense_targets.dense_targets,
    _wasted_rows.products_with_zeros,
    _wasted_rows.dropped_rows,
    _broadcasts.broadcasts,
    _copies.repeated_rows,
    _copies.gathered_copies,
    _slow_forms.norms_across_rows,
    _slow_forms.slices_in_a_loop,
    _temporaries.collected_outputs,
    _temporaries.growing_concatenations,
)


@rule("dear-operator", "An operator has a much cheaper equal", needs=["tape"])
def dear_operator(evidence: Evidence) -> Iterator[Problem]:
    """Some results are reached by a long way round: a large temporary is made and at once reduced, or an operator is
    used in a form for which torch has no fast code. The tape shows this in the shapes, however the code is spelled.

    **Fix.** The cheap equal. Parameters and checkpoint keys stay as they are. Class: `rounding`.

    | Seen | Written in its place |
    | --- | --- |
    | Distances from a broadcast difference | A matrix product, in float64 so that nothing cancels |
    | Cosine similarities of all pairs | A product of the normalised rows |
    | A product with a one-hot or a diagonal matrix | A look-up, or a scaling of rows |
    | A linear layer of whose rows few are taken | The layer on those rows |
    | A linear layer on repeated rows, joined in pairs | Each part times its own columns, and a broadcast sum |
    | Rows that are gathered many times over for one product | None is written |
    | On a CPU, a norm along an axis that is not the last | The root of a sum of squares |
    | A slice of a large tensor in each iteration of a loop | One `unbind` before the loop |
    | `cat` in a loop | A list, and one `cat` after the loop |
    | A broadcast product that is summed, as of one-hot rows | `einsum` |
    | The diagonal of a matrix product | The sums of the rows' products |
    | An inverse that is multiplied | `linalg.solve` |
    | A dense target, times log-probabilities | One `gather` and one sum |
    | Outputs that are collected, joined and then reduced by row | The reduction of each batch |
    | A product with a fixed sparse matrix in coordinate form | Compressed rows, made once for each direction |
    | A convolution whose kernel is as wide as its input | A convolution along the other axis alone |

    **Assumes** that the functions are torch's, that autocast would not take over a new product, and that a replaced
    layer has no hooks. The helpers for sparse products and convolutions test their inputs, and fall back.

    **Refused** where other code reads the large temporary.
    """
    taped, taken = Taped(evidence), set[int]()
    for kind in KINDS:
        found: list[Dear] = [each for each in kind(taped) if id(each.calls[0]) not in taken]
        calls = list({id(call): call for each in found for call in each.calls}.values())
        if found and (cost := taped.cost(calls)):
            taken |= set(map(id, calls))
            first = max(found, key=lambda each: sum(call.seconds for call in each.calls))
            yield Problem(
                site=first.calls[0].site,
                title=first.title,
                evidence=list(dict.fromkeys(f"At {each.calls[0].site}, {each.seen}." for each in found))[:4],
                cost=cost,
                fix=partial(as_one_fix, evidence, found, not cost.share) if first.rewrite else None,
                advice=first.advice,
            )
