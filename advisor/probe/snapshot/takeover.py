"""Makes a fork run the code of its own run: patched, and with the loops marked that its orders name."""

import ast
import gc
import linecache
import sys
from collections import Counter
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..orders import ForkPoint
from ..process.session import Session
from .difference import imported, imports_in, new_definitions
from .point import compile_rest, find, nested_code


@dataclass
class Loaded:
    """A file of the user's, as the set-up ran it."""

    name: str
    source: bytes
    code: CodeType


class Takeover:
    def __init__(self, session: Session, point: ForkPoint, loaded: dict[str, Loaded]) -> None:
        """Call it before the run's observer is made, which may replace functions that the script has imported."""
        self.session, self.point, self.loaded = session, point, loaded
        self.modules = [
            (vars(module), loaded[path])
            for module in list(sys.modules.values())
            if type(module) is ModuleType and (path := vars(module).get("__file__")) in loaded
        ]
        for path, file in loaded.items():
            if _read(path) != file.source:
                session.sites.outdated |= {id(code) for code in nested_code(file.code)}
        self._unwatched = [self._import(names, file, file.source) for names, file in self.modules]

    def replace_code(self) -> None:
        linecache.clearcache()
        replacements: dict[int, CodeType] = {}
        for path, file in self.loaded.items():
            new = _by_name(self.session.compiler.compile(path))
            replacements |= {id(code): new[key] for key, code in _by_name(file.code).items() if key in new}
        for each in gc.get_objects():
            code = type(each) is FunctionType and replacements.get(id(each.__code__))
            if code and code.co_freevars == each.__code__.co_freevars:
                each.__code__ = code
        for (names, file), unwatched in zip(self.modules, self._unwatched, strict=True):
            self._bind(names, file, unwatched)

    def rest(self, path: str) -> CodeType:
        tree = self.session.compiler.parse(path)
        place = find(tree, self.point)
        assert place
        self.session.compiler.mark_loops(path, tree)
        return compile_rest(tree, place, path)

    def _bind(self, names: dict[str, Any], file: Loaded, unwatched: dict[str, Any]) -> None:
        source = _read(file.code.co_filename)
        watched = self._import(names, file, source)
        for name in unwatched.keys() - watched.keys():
            names.pop(name, None)
        names |= {name: value for name, value in watched.items() if names.get(name) is unwatched.get(name)}
        tree = self._before_the_point(file, source)
        added = new_definitions(ast.parse(file.source), tree)
        self.session.compiler.mark_loops(file.code.co_filename, tree)
        exec(compile(ast.Module([*added], []), file.code.co_filename, "exec", dont_inherit=True), names)

    def _import(self, names: dict[str, Any], file: Loaded, source: bytes) -> dict[str, Any]:
        """Runs a file's imports again, aside."""
        tree, aside = self._before_the_point(file, source), dict(names)
        exec(compile(ast.Module([*imports_in(tree)], []), file.code.co_filename, "exec", dont_inherit=True), aside)
        return {name: aside[name] for name in imported(tree)}

    def _before_the_point(self, file: Loaded, source: bytes) -> ast.Module:
        tree = ast.parse(source)
        if file.name == self.point.file and not self.point.scope and (place := find(tree, self.point)):
            place.take_rest()
        return tree


def _by_name(module: CodeType) -> dict[tuple[str, int], CodeType]:
    """Without lambdas and comprehensions, which nothing tells apart."""
    seen: Counter[str] = Counter()
    codes = {}
    for code in nested_code(module):
        if not code.co_name.startswith("<"):
            seen[code.co_qualname] += 1
            codes[code.co_qualname, seen[code.co_qualname]] = code
    return codes


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
