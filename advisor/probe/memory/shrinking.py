"""Runs a job with smaller batches, wherever the script sets their size, and holds a card to a limit."""

import ast
import math
import re
from collections.abc import Iterator
from typing import Any

from ..hooks import machine
from ..hooks.imports import when_imported, wrap

BATCH_SIZE = re.compile(r"(?i:(^|[_-])((mini)?batch[_-]?size|bsz?)$|^batch$)|^B$")
OF_EVALUATION = re.compile("val|test", re.IGNORECASE)


class Shrinking:
    """A size is divided once, at the first place where it is seen: a literal, a parsed option or a loader."""

    def __init__(self, divisor: int) -> None:
        self.divisor = divisor
        self._sizes: list[tuple[bool, int, int]] = []
        when_imported("argparse", self._watch_options)
        when_imported("torch", self._watch_loaders)

    @property
    def batch_sizes(self) -> tuple[int, int] | None:
        """The script's and this run's, for training where that can be told."""
        return max(self._sizes)[1:] if self._sizes else None

    def _smaller(self, name: str, size: int, may_be_small: bool = True) -> int:
        if size < 2 or (may_be_small and any(size == small for _, _, small in self._sizes)):
            return size
        self._sizes.append((not OF_EVALUATION.search(name), size, math.ceil(size / self.divisor)))
        return self._sizes[-1][2]

    def rewrite(self, file: str, tree: ast.AST) -> None:
        for node in _outside_models(tree):
            for name, value in _named_values(node):
                if isinstance(value, ast.Constant) and type(value.value) is int and BATCH_SIZE.search(name):
                    value.value = self._smaller(name, value.value, may_be_small=False)

    def _watch_options(self, argparse: Any) -> None:
        @wrap(argparse.ArgumentParser, "parse_known_args")
        def _(parse: Any, *args: Any, **kwargs: Any) -> Any:
            options, rest = parse(*args, **kwargs)
            for name, value in vars(options).items():
                if type(value) is int and BATCH_SIZE.search(name):
                    setattr(options, name, self._smaller(name, value))
            return options, rest

    def _watch_loaders(self, torch: Any) -> None:
        @wrap(torch.utils.data.BatchSampler, "__init__")
        def _(make: Any, sampler: Any, *args: Any, **kwargs: Any) -> None:
            make(sampler, *args, **kwargs)
            sampler.batch_size = self._smaller("", sampler.batch_size)


def _outside_models(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.FunctionDef) and child.name == "forward"):
            yield from _outside_models(child)


def _named_values(node: ast.AST) -> list[tuple[str, ast.AST | None]]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return [(_last_name(target), value) for target, value in zip(targets, values, strict=False)]
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
            return [(_last_name(target), value)]
        case ast.keyword(arg=str(name), value=value):
            return [(name, value)]
        case ast.Dict(keys=keys, values=values):
            return [(str(getattr(key, "value", "")), value) for key, value in zip(keys, values, strict=True)]
        case ast.Call(func=ast.Attribute(attr="split"), args=[size], keywords=[]):
            return [("batch", size)]
        case ast.arguments(args=parameters, defaults=defaults):
            return [(each.arg, value) for each, value in zip(parameters[::-1], defaults[::-1], strict=False)]
    return []


def _last_name(target: ast.AST) -> str:
    return ast.unparse(target).rpartition(".")[2]


def limit_cards(limit: int, torch: Any) -> None:
    """The launcher watches the host's memory from outside."""

    def limit_each() -> None:
        for card in range(torch.cuda.device_count()):
            share = (limit - machine.context_bytes(card)) / torch.cuda.mem_get_info(card)[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)), card)

    torch.cuda._lazy_call(limit_each)
