"""Notes the user's calls that look into tables, read files, tokenise text or convert lists of arrays."""

import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...model.samples import CallKind, Lookup, SampleCall, Table
from .digests import digest, global_random_state
from .sites import Sites

MOST_SITES, MOST_SUBJECTS, MOST_COLUMNS, MOST_TEXTS = 200, 2000, 2000, 200
MOST_COMPARED = 6
"""Look-ups at one place that are described. After these, only every so many is."""
LOOKUPS = ("__getitem__", "__getattr__", "iterrows")
READERS = ("open", "load", "read", "imread", "parse", "__init__")
NOT_DATA = (".py", ".pyc", ".so")
FEWEST_WORDS = 4


class SampleTape:
    """Its memory is bounded, and it stops listening after `events` calls and returns."""

    def __init__(self, sites: Sites, safely: Callable[..., Any], events: int) -> None:
        self.sites, self.safely, self.events = sites, safely, events
        self.calls: dict[Any, SampleCall] = {}
        self.turn: object = None
        """The sample or step that is being made."""
        self._subjects: dict[Any, object] = {}
        self._returns: list[tuple[FrameType, Callable[[Any], None]]] = []
        self._is_listening, self._texts = False, 0

    def listen(self) -> None:
        if self.events > 0 and sys.getprofile() is None:  # the script may run a profiler of its own
            self._is_listening = True
            sys.setprofile(self._event)

    def rest(self) -> None:
        if self._is_listening:
            sys.setprofile(None)
            self._is_listening, self._returns = False, []

    def note_arrays(self) -> None:
        self._record("arrays", "torch.tensor")

    def note_file(self, path: str, name: str) -> None:
        if path.endswith(NOT_DATA) or path.startswith(("/proc/", "/sys/")) or not os.path.isfile(path):
            return
        if call := self._record("file", name):
            subject = id(call), os.path.abspath(path), os.stat(path).st_mtime_ns  # a file that was rewritten is new
            is_again = self._remember(subject, self.turn) != self.turn
            call.repeats += is_again
            if is_again or not call.file:
                call.file = os.path.basename(path)

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        self.events -= 1
        if self.events < 0:
            self.rest()
        elif event == "call":
            if frame.f_back and self.sites.user_file(frame.f_back.f_code.co_filename):
                self.safely(self._called, frame)
        elif event == "return":
            if self._returns and self._returns[-1][0] is frame:
                self.safely(self._returns.pop()[1], argument)
        elif event == "c_call" and argument.__name__ == "split" and self.sites.user_file(frame.f_code.co_filename):
            text = argument.__self__
            if _is_text(text):
                self.safely(self._note_tokens, self.sites.stack(), "str.split", text, None, False)

    def _called(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module.startswith("_advisor") or code.co_name.startswith("<"):
            return
        given = _arguments(frame)
        if module.startswith("pandas.") and code.co_name in LOOKUPS:
            self._note_lookup(frame, given)
        elif (text := next(filter(_is_text, given), None)) is not None:
            self._await_tokens(frame, text, f"{module}.{code.co_qualname}")
        elif code.co_name.startswith(READERS) and not self.sites.user_file(code.co_filename):
            # HDF5, Parquet and others open their files in C, where no audit event tells of it.
            path = next((each for each in given if isinstance(each, str | os.PathLike)), None)
            modes = (each for each in given if isinstance(each, str) and len(each) <= 2)
            if path and not module.startswith("pathlib") and not any(set(mode) & set("wax+") for mode in modes):
                self.note_file(os.fspath(path), f"{module}.{code.co_qualname}")

    def _note_lookup(self, frame: FrameType, given: list[Any]) -> None:
        pandas, name = sys.modules["pandas"], frame.f_code.co_name
        table = given[0].obj if type(given[0]).__name__.endswith("Indexer") else given[0]
        if not isinstance(table, pandas.DataFrame | pandas.Series) or not (call := self._record("table", name)):
            return
        if name == "iterrows" or (call.calls > MOST_COMPARED and call.calls % (10 * MOST_COMPARED)):
            return

        def compare(result: Any) -> None:
            lookup = _describe(pandas, table, given[1], result)
            call.varies |= call.lookup is not None and _outline(call.lookup) != _outline(lookup)
            call.lookup = lookup

        self._returns.append((frame, compare))

    def _await_tokens(self, frame: FrameType, text: Any, name: str) -> None:
        stack = [self.sites.of(each) for each in self.sites.frames() if each is not frame]
        self._texts += 1
        if self._texts > MOST_TEXTS:
            return
        state = global_random_state()

        def compare(result: Any) -> None:
            if _is_tokens(result):
                self._note_tokens(stack, name, text, result, state != global_random_state())

        self._returns.append((frame, compare))

    def _note_tokens(self, stack: list[Any], name: str, text: Any, tokens: Any, drew: bool) -> None:
        if call := self._record("text", name, stack):
            subject, made = (id(call), digest(text)), digest(tokens)
            call.repeats += subject in self._subjects
            call.varies |= drew or self._remember(subject, made) != made

    def _remember(self, subject: Any, value: object) -> object:
        """What was first noted for the subject."""
        if len(self._subjects) < MOST_SUBJECTS:
            self._subjects.setdefault(subject, value)
        return self._subjects.get(subject, value)

    def _record(self, kind: CallKind, name: str, stack: list[Any] | None = None) -> Any:
        frame = None if stack else next(self.sites.frames(), None)
        site = stack[0] if stack else self.sites.of(frame) if frame else None
        if site is None:
            return None
        key = kind, site.file, site.line, site.call_end
        if key not in self.calls and len(self.calls) < MOST_SITES:
            stack = stack or self.sites.stack()
            self.calls[key] = SampleCall(kind=kind, stack=stack, name=name, calls=0, repeats=0, varies=False)
        if call := self.calls.get(key):
            call.calls += 1
        return call


def _arguments(frame: FrameType) -> list[Any]:
    code, values = frame.f_code, frame.f_locals
    named = code.co_argcount + code.co_kwonlyargcount
    given = [values.get(name) for name in code.co_varnames[:named]]
    rest = values.get(code.co_varnames[named]) if code.co_flags & inspect.CO_VARARGS else ()
    return [*given, *(rest[:4] if isinstance(rest, tuple) else ())]


def _is_text(value: Any) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(first, str) and first.count(" ", 0, 1000) >= FEWEST_WORDS - 1 and not os.path.exists(first[:1000])


def _is_tokens(value: Any, depth: int = 0) -> bool:
    if isinstance(value, str | int):
        return depth > 0
    if hasattr(type(value), "dtype"):
        return "int" in str(value.dtype)
    if type(value).__name__ in ("Encoding", "BatchEncoding"):
        return True
    parts = list(value.values()) if isinstance(value, dict) else value
    return isinstance(parts, list | tuple) and bool(parts) and depth < 3 and _is_tokens(parts[0], depth + 1)


def _describe(pandas: Any, table: Any, key: Any, result: Any) -> Lookup:
    is_series = isinstance(table, pandas.Series)
    types = {None: table.dtype} if is_series else table.dtypes.iloc[:MOST_COLUMNS].to_dict()
    is_frame = isinstance(result, pandas.DataFrame)
    return Lookup(
        table=Table(
            is_series=is_series,
            columns={repr(name): str(dtype) for name, dtype in types.items()},
            row_type=str(table.dtype if is_series or not len(table) else table.iloc[0].dtype),
            has_unique_index=bool(table.index.is_unique) and table.index.nlevels == 1,
        ),
        keys=[_type_of_key(each) for each in (key if isinstance(key, tuple) else [key])],
        gives="series" if isinstance(result, pandas.Series) else "frame" if is_frame else "cell",
        dtype=str(result.dtype) if isinstance(result, pandas.Series) else None,
    )


def _type_of_key(key: Any) -> str:
    is_number = isinstance(key, int) or (type(key).__module__ == "numpy" and "int" in type(key).__name__)
    return "int" if is_number and not isinstance(key, bool) else type(key).__name__


def _outline(lookup: Lookup) -> object:
    return vars(lookup) | {"table": vars(lookup.table)}
