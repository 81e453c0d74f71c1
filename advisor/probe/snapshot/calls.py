"""Notes which of the user's functions the set-up calls, in this process and in its forks."""

import ast
import mmap
import sys

from ..hooks.instrument import is_compiled, placed
from .point import outer_functions

MOST_FUNCTIONS = 1 << 20
FLAGS = "_advisor_called"


class Calls:
    def __init__(self) -> None:
        self._functions: list[tuple[str, str]] = []
        self._flags = mmap.mmap(-1, MOST_FUNCTIONS)
        setattr(sys, FLAGS, self._flags)

    def mark(self, file: str, tree: ast.Module) -> None:
        """A statement at the top of each function costs far less than tracing."""
        for name, function in outer_functions(tree):
            number = len(self._functions)
            self._functions.append((file, name))
            if is_compiled(function):  # its source has been read
                self._flags[number] = 1
                continue
            note = ast.parse(f"__import__('sys').__dict__.get({FLAGS!r}, {{}})[{number}] = 1").body[0]
            function.body.insert(ast.get_docstring(function) is not None, placed(note, function.body[0]))

    def called(self, file: str) -> list[str]:
        return [name for number, (each, name) in enumerate(self._functions) if each == file and self._flags[number]]
