"""Notes what the user's functions return, which covers work in plain Python, NumPy and pandas too."""

from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ...model.base import Site
from ...model.tape import Returned
from ..hooks.sites import Sites
from .sameness import Sameness

MOST_PLACES = 2000
PLAIN = (bool, int, float, str, type(None))
CODE = (ModuleType, FunctionType, BuiltinFunctionType, type)


class Returns:
    def __init__(self, sites: Sites) -> None:
        self.sites, self.sameness = sites, Sameness()
        self.places: dict[tuple[int, ...], Returned] = {}

    def note(self, frame: FrameType, value: Any) -> None:
        code, caller = frame.f_code, frame.f_back
        while caller and not self.sites.user_file(caller.f_code.co_filename):
            caller = caller.f_back
        if not caller or code.co_name.startswith("<") or len(self.places) > MOST_PLACES:
            return
        key = id(code), id(caller.f_code), caller.f_lasti
        if key not in self.places:
            function = Site(file=self.sites.user_file(code.co_filename) or "", line=code.co_firstlineno)
            self.places[key] = Returned(
                function=function, caller=self.sites.of(caller), steps=0, is_constant=True, changeable=[]
            )
        record = self.places[key]
        if record.is_constant:
            record.steps += self.sameness.is_first_in_step(key)
            record.is_constant = self.sameness.holds(key, _arrays(value))
            record.changeable = sorted({*record.changeable, *_changeable(frame)}) if record.is_constant else []


def _arrays(value: Any) -> list[Any]:
    parts = list(value) if type(value) in (tuple, list) and len(value) <= 8 else [value]
    are_arrays = all(hasattr(type(each), "grad_fn") or type(each).__name__ == "ndarray" for each in parts)
    return parts if are_arrays else []


def _changeable(frame: FrameType) -> Iterator[str]:
    code, variables = frame.f_code, frame.f_locals
    names = set(_names(code))
    given = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars]
    yield from (name for name in given if name != "self" and not _is_plain(variables.get(name)))
    for name in names & frame.f_globals.keys():
        if not (_is_plain(frame.f_globals[name]) or isinstance(frame.f_globals[name], CODE)):
            yield name
    if "self" in given:
        own = getattr(variables.get("self"), "__dict__", {})
        yield from (f"self.{name}" for name in names if name not in own or not _is_plain(own[name]))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, PLAIN) or f"{type(value).__module__}.{type(value).__name__}" in TORCH_VALUES


TORCH_VALUES = ("torch.device", "torch.dtype")
