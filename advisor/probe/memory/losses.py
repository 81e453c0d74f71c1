"""Reads a loss's graph, to tell whether its gradient can be added up over parts of the batch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from ...model.weighing import Ignoring

MEAN, SUM, USUALLY_IGNORED = 1, 2, -100
LINEAR = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze")
SCALING = ("Mul", "Div")
SELECTING = ("Index", "MaskedSelect", "IndexSelect")
DEEPEST_SELECTION = 6


def tensors_by_name(torch: Any, frame: FrameType) -> dict[str, Any]:
    found = {}
    for name, value in frame.f_locals.items():
        items = value.items() if isinstance(value, Mapping) and len(value) < 20 else ()
        for key, each in ((name, value), *((f'{name}["{key}"]', each) for key, each in items)):
            if isinstance(each, torch.Tensor) and each.dim() and not each.is_nested:
                found[key] = each
    return found


def numbers_by_name(torch: Any, frame: FrameType, test: Callable[[Any], bool]) -> list[str]:
    numbers = {name: each for name, each in frame.f_locals.items() if isinstance(each, torch.Tensor) and not each.dim()}
    found = []
    for name, each in numbers.items():
        with contextlib.suppress(RuntimeError):  # the graph of an earlier step has been freed
            found += [name] * test(each)
    return found


def is_a_sum(node: Any) -> bool:
    terms = list(_terms(node))
    return bool(terms) and all(_adds_up(term) for term, _ in terms)


def is_a_ratio(node: Any) -> bool:
    """Whether it is a sum over something that has no gradient."""
    return bool(node) and _kind(node) == "Div" and len(_parents(node)) == 1 and is_a_sum(node.next_functions[0][0])


def is_made_of_ratios(node: Any) -> bool:
    terms = list(_terms(node))
    return bool(terms) and all(is_a_ratio(term) for term, _ in terms)


def read(loss: Any, variables: dict[str, Any], rows: int) -> tuple[bool, Ignoring | None]:
    """Whether it is made of means, and the labels that they leave out."""
    terms = list(_terms(loss.grad_fn))
    if not terms or not all(rows in divisors if _adds_up(term) else _is_a_mean(term) for term, divisors in terms):
        return False, None
    ignoring = [term for term, _ in terms if not _adds_up(term) and _ignores(term, rows)]
    if not ignoring:
        return True, None
    value, labels = _ignored_value(ignoring[0]), ignoring[0]._saved_target
    counted = labels[labels != value]
    forms = (
        (name + part, each[:, 1:] if part else each)
        for name, each in variables.items()
        for part in ("", "[:, 1:]")
        if not each.is_floating_point() and (not part or each.dim() == 2)
    )
    # The last may be the tensor that the model shifts and pads by itself, so the shifted form comes first.
    same = [
        (not name.endswith("1:]"), "label" not in name, name)
        for name, each in forms
        if each.numel() <= labels.numel() and counted.equal(each[each != value].to(counted))
    ]
    return len(terms) == 1, Ignoring(value=value, labels=min(same)[2] if same else None)


def _kind(node: Any) -> str:
    return str(node.name()).rpartition("::")[2].partition("Backward")[0]


def _parents(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent]


def _terms(node: Any, divisors: tuple[float, ...] = ()) -> Iterator[tuple[Any, tuple[float, ...]]]:
    """Each with the numbers that it is divided by."""
    if node and (_kind(node) in LINEAR or (_kind(node) in SCALING and _has_a_plain_factor(node))):
        more = (float(node._saved_other),) if _kind(node) == "Div" else ()
        for parent in _parents(node):
            yield from _terms(parent, divisors + more)
    elif node:
        yield node, divisors


def _adds_up(node: Any) -> bool:
    return _kind(node) == "Sum" or getattr(node, "_saved_reduction", None) == SUM


def _has_a_plain_factor(node: Any) -> bool:
    """A divisor that is a tensor, such as a mask's sum, differs from part to part."""
    if len(_parents(node)) > 1 or not (node.next_functions[0][0] or _kind(node) == "Mul"):
        return False
    if _kind(node) == "Mul":
        return True
    divisor = node._saved_other  # a Python number is saved with 8 bytes, and yields to a narrower tensor's type
    return bool(divisor.element_size() == 8 > (divisor * divisor.new_ones(()).char()).element_size())


def _is_a_mean(node: Any) -> bool:
    is_mean = _kind(node) == "Mean" or getattr(node, "_saved_reduction", None) == MEAN
    weighs_classes = _kind(node).startswith("NllLoss") and node._saved_weight is not None
    return is_mean and not weighs_classes and not _selects(node, DEEPEST_SELECTION)


def _selects(node: Any, depth: int) -> bool:
    return _kind(node) in SELECTING or (depth > 0 and any(_selects(each, depth - 1) for each in _parents(node)))


def _ignored_value(node: Any) -> int:
    return int((node._saved_ignore_index + 2**63) % 2**64 - 2**63)  # torch hands it over unsigned


def _ignores(node: Any, rows: int) -> bool:
    """A later batch may have such labels, if the script names a value for them or has many for each sample."""
    if not _kind(node).startswith("NllLoss"):
        return False
    labels = node._saved_target
    return _ignored_value(node) != USUALLY_IGNORED or labels.numel() > rows or bool((labels == USUALLY_IGNORED).any())
