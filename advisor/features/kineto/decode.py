"""Decodes a trace a few megabytes at a time, so that its text is never in memory as a whole.

The text is cut between two events, and each piece is closed into a document of its own. A cut that
falls inside a string or an event cannot give valid JSON, so a piece that decodes was cut correctly.
"""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from advisor.model.base import AdvisorError

MAX_TRACE_BYTES = 4 * 2**30
MAX_EVENT_BYTES = 64 * 2**20
BLOCK_BYTES = 2 * 2**20
RECORD_FEWER_STEPS = "Record fewer steps with torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)."

_CUTS_TO_TRY = 4
_NOTHING = msgspec.Raw(b"[]")
_OPENING, _CLOSING = b'{"traceEvents":[', b"]}"
_EVENT_START = re.compile(rb'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|args|pid|ts)")')
_CONTROL_TO_SPACE = bytes.maketrans(bytes(range(32)), b" " * 32)
_STRING_OR_NON_VALUE = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*")|N/A|-?(?:nan|NaN|Infinity|inf)\b')
_ESCAPE = re.compile(rb'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')


class ForeignFileError(AdvisorError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(
            f"{path} is not a torch.profiler trace: {reason}. "
            "Record one with torch.profiler.profile and export_chrome_trace."
        )


class Args(msgspec.Struct, gc=False, frozen=True):
    """The few arguments that are used. The decoder skips the rest without building them."""

    correlation: int | None = None
    device: int | None = None
    copied_bytes: int | None = msgspec.field(name="bytes", default=None)
    sequence: int | None = msgspec.field(name="Sequence number", default=None)
    forward_thread: int | None = msgspec.field(name="Fwd thread id", default=None)
    shapes: msgspec.Raw = msgspec.field(name="Input Dims", default=_NOTHING)
    strides: msgspec.Raw = msgspec.field(name="Input Strides", default=_NOTHING)
    types: msgspec.Raw = msgspec.field(name="Input type", default=_NOTHING)
    values: msgspec.Raw = msgspec.field(name="Concrete Inputs", default=_NOTHING)
    call_stack: str | None = msgspec.field(name="Call stack", default=None)
    called_from: str | None = msgspec.field(name="CallFrom", default=None)
    device_type: int | None = msgspec.field(name="Device Type", default=None)
    device_id: int | None = msgspec.field(name="Device Id", default=None)
    change: int | None = msgspec.field(name="Bytes", default=None)
    allocated: int | None = msgspec.field(name="Total Allocated", default=None)
    reserved: int | None = msgspec.field(name="Total Reserved", default=None)


class RawEvent(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: Args = Args()


class DeviceProperties(msgspec.Struct, rename="camel"):
    id: int = 0
    name: str | None = None
    total_global_mem: int | None = None
    compute_major: int | None = None
    compute_minor: int | None = None


class DistributedInfo(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None


class Piece(msgspec.Struct, rename="camel"):
    """A run of events, with whatever part of the trace's header or footer stood beside it."""

    trace_events: list[RawEvent]
    device_properties: list[DeviceProperties] = []
    distributed_info: DistributedInfo | None = None


_DECODER = msgspec.json.Decoder(Piece, strict=False)


def read_pieces(path: Path) -> Iterator[Piece]:
    blocks = _read_blocks(path)
    text = next(blocks, b"").removeprefix(codecs.BOM_UTF8).lstrip()
    if not text.startswith((b"{", b"[")):
        raise ForeignFileError(path, "it is not JSON" if text else "it is empty")
    is_bare_list = text.startswith(b"[")
    if is_bare_list:
        text = _OPENING + text[1:]
    elif len(text) > BLOCK_BYTES // 2 and not re.search(rb'"(traceEvents|schemaVersion)"', text):
        raise ForeignFileError(path, 'it has no "traceEvents" near its start')
    # Staying a block behind keeps the footer in the last piece.
    for block in blocks:
        if cuts := list(islice(_cuts_from_end(text), _CUTS_TO_TRY)):
            piece, text = _split(path, text, cuts)
            yield piece
        elif len(text) > MAX_EVENT_BYTES:
            raise ForeignFileError(path, f"no event ends within the limit of {MAX_EVENT_BYTES // 2**20} MiB")
        text += block
    yield _decode_last(path, text + b"}" if is_bare_list else text)


def _read_blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            if not is_gzip:
                _check_size(path, path.stat().st_size)
                _check_ending(path)
            stream = gzip.GzipFile(fileobj=file) if is_gzip else file
            size = 0
            while block := stream.read(BLOCK_BYTES):
                size += len(block)
                _check_size(path, size)
                yield block
    except EOFError:
        raise _truncated(path) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise AdvisorError(f"{path} is a damaged gzip file ({error}). Copy or export it again.") from None
    except OSError as error:
        raise AdvisorError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TRACE_BYTES:
        raise AdvisorError(f"{path} is past the limit of {MAX_TRACE_BYTES / 2**30:g} GiB of JSON. {RECORD_FEWER_STEPS}")


def _check_ending(path: Path) -> None:
    """Spots nearly every cut-off file without reading it through."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        head = file.read(BLOCK_BYTES)
        file.seek(max(0, path.stat().st_size - 4096))
        ending = file.read().rstrip()
    if b'"traceEvents"' in head and ending and not ending.endswith(b"}"):
        raise _truncated(path)


def _truncated(path: Path) -> AdvisorError:
    return AdvisorError(
        f"{path} is truncated: it ends in the middle of the trace. "
        "Let the profiler finish writing, then copy or export it again."
    )


def _cuts_from_end(text: bytes) -> Iterator[re.Match[bytes]]:
    """Only in the newest block, so that text without any cut is searched once."""
    position, first = len(text), max(len(text) - BLOCK_BYTES, 0)
    while (position := text.rfind(b"}", first, position)) >= 0:
        if cut := _EVENT_START.match(text, position):
            yield cut


def _split(path: Path, text: bytes, cuts: list[re.Match[bytes]]) -> tuple[Piece, bytes]:
    errors = []
    for cut in cuts:
        try:
            return _decode(path, text[: cut.start() + 1] + _CLOSING), _OPENING + text[cut.end() :]
        except msgspec.DecodeError as error:
            errors.append(error)
    raise _damaged(path, errors[0])


def _decode_last(path: Path, text: bytes) -> Piece:
    if b'"traceEvents"' not in text:
        raise ForeignFileError(path, 'it has no "traceEvents"')
    try:
        return _decode(path, text)
    except msgspec.DecodeError as error:
        raise (_truncated(path) if "truncated" in str(error) else _damaged(path, error)) from None


def _damaged(path: Path, error: msgspec.DecodeError) -> AdvisorError:
    # The decoder's byte offset is within a piece, and would mislead.
    reason = re.sub(r" \(byte \d+\)", "", str(error))
    return AdvisorError(f"{path} is damaged ({reason}). Copy or export it again.")


def _decode(path: Path, text: bytes) -> Piece:
    try:
        try:
            return _DECODER.decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _DECODER.decode(_repair(text))
    except (msgspec.ValidationError, RecursionError) as error:
        raise ForeignFileError(path, f"its events have another form ({error})") from None


def _repair(text: bytes) -> bytes:
    """Repairs what older torch wrote: control characters, stray bytes and backslashes, and bare `N/A`."""
    text = text.decode(errors="replace").encode().translate(_CONTROL_TO_SPACE)
    text = _ESCAPE.sub(lambda match: match[1] or b"/", text)
    return _STRING_OR_NON_VALUE.sub(lambda match: match[1] or b"null", text)
