"""Breaks a call that a patch has made too long, as its author would have."""

import ast
import re

from advisor.patching.compose import LINES

USUAL_WIDTH = 100
WIDEST = 120


def break_long_calls(original: str, patched: str, indent: str, newline: str) -> str:
    known = {line.strip() for line in LINES.findall(original)}
    width = min(WIDEST, max(USUAL_WIDTH, *(len(line.rstrip()) for line in LINES.findall(original))))
    lines = LINES.findall(patched)
    for statement in ast.walk(ast.parse(patched)):
        call = getattr(statement, "value", None)
        if isinstance(statement, ast.stmt) and isinstance(call, ast.Call) and statement.lineno == statement.end_lineno:
            line = lines[statement.lineno - 1]
            if len(line.rstrip()) > width and line.strip() not in known and len(call.keywords) > 1:
                lines[statement.lineno - 1] = _broken(line, call, width, indent, newline)
    return "".join(lines)


def _broken(line: str, call: ast.Call, width: int, indent: str, newline: str) -> str:
    def column(offset: int | None) -> int:
        return len(line.encode()[:offset].decode())

    opening, closing = line.index("(", column(call.func.end_col_offset)), column(call.end_col_offset) - 1
    margin = line[: len(line) - len(line.lstrip())]
    inside = [line[opening + 1 : closing].strip()]
    given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    spans = sorted((column(each.col_offset), column(each.end_col_offset)) for each in given)
    arguments = [line[start:end] for start, end in spans]
    nothing_between = re.sub(r"[\s,]", "", "".join(arguments)) == re.sub(r"[\s,]", "", inside[0])
    if len(margin + indent + inside[0]) > width and nothing_between:
        inside = [f"{argument}," for argument in arguments]
    return newline.join([line[: opening + 1], *(margin + indent + part for part in inside), margin + line[closing:]])
