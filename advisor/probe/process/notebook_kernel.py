"""What a notebook expects of its kernel, without IPython."""

import ast
import builtins
import contextlib
import linecache
import os
import re
import shlex
from types import SimpleNamespace
from typing import Any

from ...notebook.cells import Cell, joined, locate, not_run, read_cells
from ...notebook.magics import SHELL
from ..hooks.imports import when_imported, wrap

_opened: dict[str, list[Cell]] = {}


class Shell:
    """What `get_ipython()` returns."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.user_ns = namespace
        self.config: dict[str, Any] = {}

    def run_line_magic(self, name: str, line: str = "") -> Any:
        if name in ("env", "set_env"):
            return _environment(self._expanded(line))
        if name == "cd":
            folder = self._expanded(line).removeprefix("-q ").strip().strip("'\"").replace("\\ ", " ")
            with contextlib.suppress(OSError):  # IPython also goes on, in the folder that it was in
                os.chdir(os.path.expanduser(folder or "~"))
        return os.getcwd() if name == "pwd" else None

    def magic(self, line: str) -> Any:
        name, _, argument = line.lstrip("%").partition(" ")
        return self.run_line_magic(name, argument)

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        raise RuntimeError(f"A check cannot see into `run_cell_magic({name!r}, ...)`. Write it as a %%{name} cell.")

    def system(self, command: str) -> list[str]:
        return []

    getoutput = system

    def write_file(self, line: str, text: str) -> None:
        words = shlex.split(self._expanded(line))
        mode = "a" if {"-a", "--append"} & set(words) else "w"
        with open(os.path.expanduser(words[-1]), mode, encoding="utf-8") as file:
            file.write(text)

    def _expanded(self, line: str) -> str:
        """With `$name` and `{expression}` filled in. What cannot be evaluated stays as typed."""

        def value(match: re.Match[str]) -> str:
            try:
                return str(eval(match[1] or match[2], self.user_ns))
            except Exception:
                return match[0]

        return re.sub(r"\$([A-Za-z_][\w.]*)|\{([^{}]+)\}", value, line)


def start(path: str, namespace: dict[str, Any]) -> None:
    shell = Shell(namespace)
    vars(builtins).update({SHELL: shell, "display": _display})
    namespace["get_ipython"] = lambda: shell  # not a built-in, or libraries would draw widgets for us
    os.chdir(os.path.dirname(path))
    when_imported("matplotlib", lambda matplotlib: matplotlib.use("agg"))
    # As under Jupyter, showing a figure waits for nobody and frees it.
    when_imported("matplotlib.pyplot", lambda pyplot: wrap(pyplot, "show")(lambda *_, **__: pyplot.close("all")))


def parse(content: bytes, path: str) -> ast.Module:
    _opened[path] = read_cells(content)
    text = joined(_opened[path])
    # For tracebacks and `inspect`, which would read JSON. Without a time, the entry is never refreshed.
    linecache.cache[path] = (len(text), None, [f"{line}\n" for line in text.split("\n")], path)
    tree = ast.parse(text, path)
    tree.body.sort(key=lambda node: getattr(node, "module", None) != "__future__")  # any cell may start with one
    return tree


def by_cell(traceback: str) -> str:
    """The traceback with its places as cells, below a word on the commands that were left out."""
    for path, cells in _opened.items():
        frame = f'File "{path}", '
        for line in set(re.findall(rf"{re.escape(frame)}line (\d+),", traceback)):
            cell, within = locate(cells, int(line))
            traceback = traceback.replace(f"{frame}line {line},", f"{frame}cell {cell.number}, line {within},")
        traceback = f"{not_run(cells)}\n\n{traceback}".lstrip()
    return traceback


def _environment(line: str) -> Any:
    name, *value = re.split(r"\s*=\s*|\s+", line.strip(), maxsplit=1)
    if value:
        os.environ[name] = value[0]
    return os.environ.get(name) if name else dict(os.environ)


def _display(*objects: object, display_id: object = None, **_: object) -> Any:
    for each in objects:
        print(repr(each))
    return SimpleNamespace(update=_display, display=_display) if display_id else None
