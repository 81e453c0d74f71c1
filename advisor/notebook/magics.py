"""Turns IPython's own syntax into Python, line for line. Shell commands are never run."""

import ast
import io
import re
import tokenize

SHELL = "_advisor_shell"
"""The built-in name under which `kernel.py` serves the magics that have an effect."""

TIMERS = {"time", "timeit", "prun", "capture"}
"""Magics around Python code, which runs once without them."""
SERVED = {"env", "set_env", "cd", "pwd"}
COSMETIC = {"matplotlib", "config", "load_ext", "reload_ext", "autoreload", "aimport", "tensorboard", "pdb", "xmode"}
COSMETIC |= {"precision", "who", "whos", "ls", "html", "HTML", "markdown", "latex", "svg", "javascript", "js"}

_ESCAPED = re.compile(r"(?P<target>[\w.]+(?:\s*,\s*[\w.]+)*\s*=\s*)?(?P<command>(?:!|%+(?=[A-Za-z_])).*)")
_HELP = re.compile(r"\?{1,2}[\w.*%]*|[\w.*%]+\?{1,2}")
_WITHOUT_PERCENT = re.compile(r"ls|pwd|(?:pip|conda|cd|ls|env|cat|mkdir|rm|cp|mv|run|matplotlib|load_ext) +[^=(\s].*")
_TIMER_OPTIONS = re.compile(r"^(?:-(?:[nrpslTD] ?\S+|[tcqo])\s+)*")

Translation = tuple[list[str], list[str]]
"""The Python lines, and the commands that were left out."""


def split_magic(lines: list[str]) -> tuple[int, str]:
    """Where a cell's own code starts, and the cell magic above it, if any."""
    start, magic = 0, ""
    for index, line in enumerate(map(str.strip, lines)):
        if line.startswith("%%"):
            start, magic = index + 1, line
            if _parts(line)[0] not in TIMERS:
                break
        elif line and not line.startswith("#"):
            break
    return start, magic


def cell_as_python(magic: str, lines: list[str]) -> Translation | None:
    """For a cell that a magic takes out of Python's hands. The result covers the magic's line too."""
    name, argument = _parts(magic)
    if not magic or name in TIMERS:
        return None
    if name in ("writefile", "file"):
        text = "".join(f"{line}\n" for line in lines)
        return [f"{SHELL}.write_file({argument!r}, {text!r})", *[""] * len(lines)], []
    return [], [] if name in COSMETIC else [magic]


def as_python(lines: list[str]) -> Translation:
    first = next((line for line in lines if line.strip()), "")
    margin = first[: len(first) - len(first.lstrip())]  # IPython forgives a cell that is indented as a whole
    python = [line.removeprefix(margin) for line in lines]
    not_run = []
    for index, line in enumerate(python):
        if not _is_magic(line.strip()) or not _is_complete(python[:index]):
            continue
        command, last = line.strip(), index
        while command.endswith("\\") and last + 1 < len(python):
            last += 1
            command, python[last] = f"{command[:-1].rstrip()} {python[last].strip()}", ""
        code, is_left_out = _statement(command)
        python[index] = line[: len(line) - len(line.lstrip())] + code
        not_run += [command] * is_left_out
    return python, not_run


def _is_magic(line: str) -> bool:
    if _WITHOUT_PERCENT.fullmatch(line):
        return line.isalpha() or (_is_complete([line]) and not line.endswith(":") and not _parses(line))
    return bool(_ESCAPED.fullmatch(line) or _HELP.fullmatch(line))


def _parses(code: str) -> bool:
    try:
        ast.parse(code)
    except (SyntaxError, ValueError):
        return False
    return True


def _is_complete(lines: list[str]) -> bool:
    """Whether the next line starts a statement. Inside brackets or a string, `%` and `!` are Python's."""
    try:
        list(tokenize.generate_tokens(io.StringIO("".join(f"{line}\n" for line in lines)).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


def _statement(line: str) -> tuple[str, bool]:
    """What stands in for a line, and whether that leaves out something that may matter."""
    if _HELP.fullmatch(line):
        return "pass", False
    escaped = _ESCAPED.fullmatch(line)
    target, command = (escaped["target"] or "", escaped["command"]) if escaped else ("", f"%{line}")
    name, argument = _parts(command)
    if name in TIMERS and _parses(code := target + _TIMER_OPTIONS.sub("", argument)):
        return code or "pass", False
    if name in SERVED:
        return f"{target}{SHELL}.run_line_magic({name!r}, {argument!r})", False
    return f"{target}[]" if target else "pass", name not in COSMETIC


def _parts(command: str) -> tuple[str, str]:
    name, _, argument = " ".join(command.lstrip("%").split(maxsplit=1)).partition(" ")
    return name, argument
