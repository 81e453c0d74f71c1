"""The record of an applied patch, and the way back. Whether a patch is in is read from the files."""

import base64
import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from advisor.model.base import AdvisorError
from advisor.patching.notebooks import Notebook, is_notebook
from advisor.patching.project import digest, proof_digest

UNDO_FILE = "undo.json"


@dataclass(frozen=True)
class WayBack:
    """For one patched file."""

    before: bytes
    after: str
    code: str
    """The digests of the patched file, and of the part of it that a proof rests on."""

    def is_undone(self, path: Path) -> bool:
        return digest_of(path) == proof_digest(path.name, self.before)

    def restored(self, path: Path) -> bytes | None:
        """The file without the patch, or None if that would lose later work. A notebook keeps its later outputs."""
        if not path.is_file():
            return None
        if digest(now := path.read_bytes()) in (self.after, digest(self.before)):
            return self.before
        if not is_notebook(path.name) or not (digest_of(path) == self.code or self.is_undone(path)):
            return None
        notebook = Notebook(now)
        pairs = zip(notebook.cells, Notebook(self.before).cells, strict=True)
        return notebook.with_cells({cell.number: old.lines for cell, old in pairs if cell.lines != old.lines})


def record(folder: Path, before: dict[str, bytes], after: dict[str, bytes]) -> None:
    fields = {
        file: {"before": base64.b64encode(before[file]).decode(), "after": digest(new), "code": proof_digest(file, new)}
        for file, new in after.items()
    }
    (folder / UNDO_FILE).write_text(json.dumps(fields), encoding="utf-8")


def ways_back(folder: Path) -> dict[str, WayBack]:
    if not (path := folder / UNDO_FILE).exists():
        return {}
    try:
        fields = json.loads(path.read_bytes()).items()
        return {
            file: WayBack(base64.b64decode(f["before"]), f["after"], f.get("code", f["after"])) for file, f in fields
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AdvisorError(f"{path} is damaged. `git apply -R` of fixes.patch takes the patch out.") from error


def still_patched(root: Path, folder: Path) -> dict[str, WayBack]:
    return {file: way for file, way in ways_back(folder).items() if not way.is_undone(root / file)}


def digest_of(path: Path) -> str | None:
    with contextlib.suppress(AdvisorError):  # a notebook that no longer reads has changed
        return proof_digest(path.name, path.read_bytes()) if path.is_file() else None
    return None
