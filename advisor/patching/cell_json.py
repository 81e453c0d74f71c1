"""Rewrites cells' sources inside a notebook's JSON. Every byte outside the changed lines stays."""

import difflib
import json
import re
from collections.abc import Iterator
from typing import Any

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,:]*")
_ESCAPED_LINE = re.compile(r"(?:[^\\]|\\[^n])*\\n|.+")

Span = tuple[int, int]


def source_spans(text: str) -> list[Span]:
    """Where each cell's `source` is. The text must be a valid notebook."""
    cells = _member(text, text.index("{"), "cells")
    return [_member(text, start, "source") for _, (start, _) in _children(text, cells[0])]


def with_lines(raw: str, lines: list[str], ascii_only: bool) -> str:
    """A JSON string, or list of strings, made to hold these lines."""
    if raw.startswith('"'):
        old = [f'"{piece}"' for piece in _ESCAPED_LINE.findall(raw[1:-1])]
        return '"' + "".join(piece[1:-1] for piece in _reusing(old, lines, ascii_only)) + '"'
    spans = [span for _, span in _children(raw, 0)]
    opening, closing = raw[: spans[0][0]], raw[spans[-1][1] :]
    separator = raw[spans[0][1] : spans[1][0]] if len(spans) > 1 else f",{opening[1:]}"
    pieces = _reusing([raw[start:end] for start, end in spans], lines, ascii_only)
    return opening + separator.join(pieces) + closing if pieces else "[]"


def _reusing(old: list[str], lines: list[str], ascii_only: bool) -> list[str]:
    """The lines as JSON strings. Those that were there keep their own escapes."""
    pieces = [json.dumps(line, ensure_ascii=ascii_only) for line in lines]
    matcher = difflib.SequenceMatcher(None, [json.loads(piece) for piece in old], lines, autojunk=False)
    for before, after, count in matcher.get_matching_blocks():
        pieces[after : after + count] = old[before : before + count]
    return pieces


def _member(text: str, start: int, name: str) -> Span:
    children = _children(text, start)
    return {key: span for (key, _), (_, span) in zip(children, children, strict=True)}.get(name, (start, start))


def _children(text: str, start: int) -> Iterator[tuple[Any, Span]]:
    """The items of the array at `start`, or the keys and values of the object there, in turn."""
    end = start + 1
    while (gap := _BETWEEN.match(text, end)) and text[gap.end()] not in "]}":
        value, end = _DECODER.raw_decode(text, gap.end())
        yield value, (gap.end(), end)
