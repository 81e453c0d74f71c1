"""The files that a run has written, read back as tensors and lines of text."""

import contextlib
import csv
import glob
import hashlib
import io
import json
import numbers
import os
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ...model.gating import SavedFile, SavedTensor
from ..isolation.mirror import Mirror, files_in
from ..spec import Spec
from .sketches import form_of, is_tensor, sketch

NOT_RESULTS = re.compile(r"/(__pycache__|\.cache|\.config|\.triton|\.nv|wandb|mlruns|\.hydra)/|tfevents|\.(lock|pyc?)$")
KEPT_OF_A_SERIES = 3
"""From each end of a series of files whose names differ only in their numbers, if it is long or they are large."""
LONGEST_SERIES, LARGEST_IN_A_SERIES = 60, 5_000_000
MOST_LINES, MOST_TENSORS = 4000, 5000
LARGEST_TEXT_BYTES = 50_000_000
IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff")


def files_written(spec: Spec, since: float) -> list[SavedFile]:
    series: defaultdict[str, list[tuple[float, str, str]]] = defaultdict(list)
    for path, real in _in_scratch(spec):
        if real not in spec.files and not NOT_RESULTS.search(real) and (written := os.stat(path).st_mtime) >= since:
            name = os.path.relpath(real, spec.root) if real.startswith(spec.root + os.sep) else real
            series[re.sub(r"\d+", "", name)].append((written, name, path))
    found: list[SavedFile] = []
    mirror = Mirror(spec).base
    for files in series.values():
        for index, (written, name, path) in enumerate(sorted(files, key=lambda file: _by_number(file[1]))):
            size, is_at_an_end = os.stat(path).st_size, min(index, len(files) - 1 - index) < KEPT_OF_A_SERIES
            is_read = is_at_an_end or (len(files) <= LONGEST_SERIES and size < LARGEST_IN_A_SERIES)
            found.append(SavedFile(name=name, time=written, **(_contents(path, mirror) if is_read else {"size": size})))
    return found


def _by_number(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", name)]


def _in_scratch(spec: Spec) -> Iterator[tuple[str, str]]:
    """Each file in the run's scratch, with the real path that it stands for."""
    layers = {os.path.join(spec.folder, "fs"): ""}
    for note in glob.glob(os.path.join(glob.escape(spec.folder), "layer*", "top")):
        with open(note, "rb") as file:
            layers[os.path.join(os.path.dirname(note), "upper")] = os.fsdecode(file.read())
    for layer, top in layers.items():
        yield from ((path, top + path[len(layer) :]) for path in files_in(layer))


def _contents(path: str, mirror: str) -> dict[str, Any]:
    """A checkpoint may name files by their paths in the mirror, which are other in each run."""
    lines: list[str] = []
    tensors: dict[str, SavedTensor] = {}
    with open(path, "rb") as file, contextlib.suppress(Exception):  # it is then compared by its bytes
        _flatten(_loaded(path, file), "", lines, tensors, depth=10)
        kept = lines if len(lines) <= MOST_LINES else lines[: MOST_LINES // 2] + lines[-MOST_LINES // 2 :]
        return {
            "lines": [line.replace(mirror, "")[:2000].encode(errors="replace").decode() for line in kept],
            "tensors": {name.replace(mirror, ""): tensor for name, tensor in tensors.items()},
        }
    with open(path, "rb") as file:
        return {"digest": hashlib.file_digest(file, "blake2b").hexdigest(), "size": file.tell()}


class Text(list[str]):
    pass


def _loaded(path: str, file: io.BufferedReader) -> Any:
    start, suffix = file.peek(8)[:8], os.path.splitext(path)[1].lower()
    if suffix == ".safetensors":
        return sys.modules["safetensors.torch"].load(file.read())
    if start.startswith(b"\x93NUMPY") or suffix == ".npz":
        return sys.modules["numpy"].load(file, allow_pickle=True)
    if suffix in IMAGES:
        return sys.modules["numpy"].asarray(sys.modules["PIL.Image"].open(file))
    if start.startswith((b"PK", b"\x80\x02\x8a\x0a")):
        return sys.modules["torch"].load(file, map_location="cpu", weights_only=False)
    if start.startswith(b"\x80"):
        return pickle.load(file)
    text = file.read(LARGEST_TEXT_BYTES).decode()
    if suffix == ".csv":
        rows = list(csv.reader(text.splitlines()))
        has_names = rows and all(re.search("[a-df-z]", name, re.I) or not name for name in rows[0])
        names = rows.pop(0) if has_names else []
        return Text(
            ", ".join(f"{n} {v}" for n, v in zip([*names, *[""] * len(row)], row, strict=False)) for row in rows
        )
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return Text(text.splitlines())


def _flatten(value: Any, path: str, lines: list[str], tensors: dict[str, SavedTensor], depth: int) -> None:
    if isinstance(value, Text):
        lines += value
    elif is_tensor(value) or (type(value).__name__ == "ndarray" and value.dtype.kind in "biufc"):
        if len(tensors) < MOST_TENSORS:
            tensor = (
                value
                if is_tensor(value)
                else sys.modules["torch"].tensor(value.astype("complex128" if value.dtype.kind == "c" else "float64"))
            )
            tensors[path] = SavedTensor(form=form_of(value), sketch=sketch(tensor))
    elif isinstance(value, str | numbers.Number | os.PathLike | type(None)):
        lines.append(f"{path} = {value}")
    elif depth and len(lines) < 50 * MOST_LINES:
        for name, part in _parts(value):
            _flatten(part, f"{path}/{name}" if path else str(name), lines, tensors, depth - 1)


def _parts(value: Any) -> Any:
    if hasattr(type(value), "named_parameters"):
        return value.state_dict().items()
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple) or type(value).__name__ == "ndarray":
        return enumerate(value)
    if type(value).__name__ == "DataFrame":
        return value.to_dict("list").items()
    return [] if isinstance(value, type) or callable(value) else getattr(value, "__dict__", {}).items()
