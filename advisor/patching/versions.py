"""The two versions that `advisor verify` compares, from a patch file or a git revision."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from advisor.model.base import AdvisorError

LARGEST_CHANGE_BYTES = 100_000_000
Files = dict[str, bytes | None]
"""The files in which a version departs from those on disk, by their paths from the project's root."""


def with_patch(patch: Path, root: Path, cwd: Path) -> Files:
    """Its paths may start at the working folder, the script's project or the top of the repository."""
    try:
        if patch.stat().st_size > LARGEST_CHANGE_BYTES:
            raise AdvisorError(f"{patch} is larger than {LARGEST_CHANGE_BYTES // 10**6} MB. Is it a patch?")
        text = patch.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise AdvisorError(f"Cannot read the patch {patch}: {error.strerror}.") from error
    refusals = []
    for base in dict.fromkeys([cwd, root, _top(cwd) or cwd]):
        for variant in dict.fromkeys([text, text.replace(b"\r\n", b"\n")]):
            for strip in ("-p1", "-p0"):
                try:
                    return _from_root(root, base, _applied(variant, base, strip))
                except subprocess.CalledProcessError as error:
                    refusals.append(os.fsdecode(error.stderr).strip())
    raise AdvisorError(
        f"{patch} does not apply to the files in {cwd}:\n\n{refusals[0]}\n\n"
        "Give a unified diff against the files as they are now. If it is applied already, use --against HEAD."
    )


def at_revision(revision: str, root: Path) -> Files:
    """Files that git does not track are the same in both versions."""
    top = _top(root)
    if not top:
        raise AdvisorError(f"--against needs a git repository, and {root} is in none. Give the change as --patch FILE.")
    try:
        commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    except subprocess.CalledProcessError:
        raise AdvisorError(
            f"git knows no revision `{revision}` in {top}. A shallow clone may need `git fetch` first."
        ) from None
    fields = _git(top, "diff", "--name-status", "--no-renames", "--ignore-submodules", "-z", commit).split(b"\0")
    names = {os.fsdecode(name): status for status, name in zip(fields[::2], fields[1::2], strict=False)}
    if sum((top / name).stat().st_size for name in names if (top / name).is_file()) > LARGEST_CHANGE_BYTES:
        raise AdvisorError(f"The files changed since `{revision}` hold more than {LARGEST_CHANGE_BYTES // 10**6} MB.")
    old = {n: None if s == b"A" else _git(top, "cat-file", "--filters", f"{commit}:{n}") for n, s in names.items()}
    return _from_root(root, top, old)


def _applied(patch: bytes, base: Path, strip: str) -> Files:
    with tempfile.TemporaryDirectory() as scratch:
        _git(Path(scratch), "init", "--quiet")  # or git would look for a repository around it
        # Read backwards, a patch also names the files that it renames.
        listings = (_git(Path(scratch), "apply", strip, "--numstat", "-z", *way, given=patch) for way in ([], ["-R"]))
        names = {os.fsdecode(row.split(b"\t", 2)[2]) for listing in listings for row in listing.split(b"\0") if row}
        if outside := [name for name in names if os.path.isabs(name) or ".." in Path(name).parts]:
            raise subprocess.CalledProcessError(1, "git", stderr=os.fsencode(f"{outside[0]} lies outside the project"))
        for name in (name for name in names if (base / name).is_file()):
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(base / name, Path(scratch, name))
        _git(Path(scratch), "apply", strip, "--ignore-whitespace", "--whitespace=nowarn", "--recount", given=patch)
        return {name: Path(scratch, name).read_bytes() if Path(scratch, name).is_file() else None for name in names}


def _from_root(root: Path, base: Path, files: Files) -> Files:
    return {Path(os.path.relpath(base / name, root)).as_posix(): content for name, content in sorted(files.items())}


def _top(folder: Path) -> Path | None:
    try:
        return Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").rstrip(b"\r\n")))
    except subprocess.CalledProcessError:
        return None


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    # Within a git hook, these would point every command at the user's repository.
    variables = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    command = ["git", "--no-optional-locks", "-c", "core.autocrlf=false", *arguments]
    try:
        return subprocess.run(command, cwd=folder, env=variables, input=given, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise AdvisorError("`advisor verify` reads patches and revisions with git, which is not on PATH.") from None
