"""Puts a run behind one of the three tiers, with the patched sources in place."""

import contextlib
import getpass
import os
import shutil
import socket
import sys

from ..hooks.imports import when_imported
from ..spec import Spec
from . import landlock, native_calls, overlay
from .mirror import Mirror
from .redirect import redirect_file_calls

CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_HOME")
UNAVAILABLE = 97
"""Exit status when the kernel refuses the tier. The script has not started."""


def enter(spec: Spec, to_keeper: socket.socket | None) -> None:
    """The part that children inherit. Call it while there is one thread."""
    try:
        if spec.tier == "overlay":
            overlay.enter(spec)
        else:
            mirror = Mirror(spec)
            mirror.build()
            if spec.tier == "landlock":
                landlock.allow_writes_only_in([*spec.own_folders, "/dev", "/proc"])
        for path, patched in spec.files.items():
            _put(patched, path if spec.tier == "overlay" else mirror.for_writing(path, keep=False))
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(UNAVAILABLE)
    if to_keeper:
        with to_keeper:
            native_calls.hand_over(to_keeper)
    elif spec.tier != "overlay":
        _move_caches(mirror)
    os.environ["TMPDIR"] = os.path.join(spec.folder, "tmp")
    _share_compiled_code(spec)
    os.chdir(visible_path(spec, spec.cwd))  # the old working folder lies under the mounts


def branch(spec: Spec, folder: str) -> None:
    """In a late fork: `folder` takes the place of the run's scratch, and `spec` becomes the one that it holds."""
    overlay.branch(spec, folder)
    vars(spec).update(vars(Spec.load(spec.path)))
    for path, patched in spec.files.items():
        _put(patched, path)


def _move_caches(mirror: Mirror) -> None:
    """Native code reads what Python downloads. With no keeper to redirect it, the paths have to lead to the mirror."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    named = {"XDG_CACHE_HOME": cache, "TRITON_HOME": "~"} | {
        name: os.environ[name] for name in CACHE_VARIABLES if name in os.environ
    }
    os.environ.update({name: mirror.inside(os.path.abspath(os.path.expanduser(path))) for name, path in named.items()})


def _put(patched: str | None, path: str) -> None:
    if patched is None:
        os.unlink(path)
    else:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.copyfile(patched, path)


def _share_compiled_code(spec: Spec) -> None:
    """torch's cache lies in the temporary folder, which is new in each run, unless a variable moves it."""
    for name in os.environ.keys() & {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}:
        os.environ[name] = os.path.join(spec.compiled, name.lower())
    when_imported("torch._dynamo", lambda _: _pin_cache(spec))
    with contextlib.suppress(KeyError, OSError):  # a user without a name compiles in each run
        os.symlink(spec.compiled, os.path.join(os.environ["TMPDIR"], f"torchinductor_{getpass.getuser()}"))


def _pin_cache(spec: Spec) -> None:
    """torch sets this variable itself, to the link. Older versions find their code again only under the same path."""
    if os.path.realpath(os.environ.get("TORCHINDUCTOR_CACHE_DIR", spec.compiled)) == spec.compiled:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = spec.compiled


def guard(spec: Spec) -> None:
    """The part that lives in the Python process: lets writes outside the project work."""
    if spec.tier == "overlay":
        overlay.cover_writes_on_demand(spec)
    else:
        redirect_file_calls(Mirror(spec))


def visible_path(spec: Spec, path: str) -> str:
    return path if spec.tier == "overlay" else Mirror(spec).inside(path)


def real_path(spec: Spec, path: str) -> str:
    path = os.path.realpath(path)
    return path if spec.tier == "overlay" else Mirror(spec).outside(path)
