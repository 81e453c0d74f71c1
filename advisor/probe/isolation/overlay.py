"""Makes every mount read-only, then lays throwaway overlays where the script writes."""

import contextlib
import ctypes
import errno
import functools
import glob
import itertools
import os
import re
import shutil
import stat
import struct
import sys
import tempfile
from collections import deque
from typing import Any

from ..hooks.imports import when_imported
from ..spec import Spec
from .landlock import checked, system_call

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
MNT_DETACH = 2
MOST_ENTRIES_LOOKED_AT = 2000
SOURCE = "advisor"
"""Marks our overlays in the table of mounts."""
_OURS = b" - overlay " + SOURCE.encode()
MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, READ_ONLY = 442, -100, 0x8000, 1
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
WRITTEN_ARGUMENT = {"os.mkdir": 0, "os.remove": 0, "os.rmdir": 0, "shutil.rmtree": 0, "sqlite3.connect": 0}
WRITTEN_ARGUMENT |= {"os.rename": 1, "os.symlink": 1, "os.link": 1, "os.chmod": 0, "os.utime": 0, "os.truncate": 0}


def enter(spec: Spec) -> None:
    for path in (spec.root, spec.cwd, os.path.expanduser("~")):
        os.path.exists(os.path.join(path, "."))  # an automounter mounts it now, in time to be made read-only
    foreign = _with_another_owner(spec) if os.geteuid() else []
    _unshare()
    _mount("none", "/", None, MS_REC | MS_SLAVE)  # later mounts of an automounter reach us, and ours reach nobody
    _set_read_only("/", True, AT_RECURSIVE)
    for folder in spec.own_folders:
        _mount(folder, folder, None, MS_BIND)
        _set_read_only(folder, False)
    for path in ("/dev", "/dev/shm", "/dev/pts", "/proc"):
        with contextlib.suppress(OSError):
            _set_read_only(path, False)
    for path in (spec.root, spec.cwd, *map(os.path.dirname, spec.files)):
        _cover(spec, path, even_if_writable=True)
    for path in (os.path.expanduser("~"), "/tmp", *spec.writable):
        with contextlib.suppress(OSError):  # it stays read-only, and a write there is refused by name
            _cover(spec, path)
    for path in foreign:
        _try_to_write(path)


def branch(spec: Spec, folder: str) -> None:
    """Exchanges the overlays for those in `folder`, which are copies. Overlays cannot be stacked in a container."""
    libc, cwd = ctypes.CDLL(None, use_errno=True), os.getcwd()
    checked("mount namespaces", libc.unshare(CLONE_NEWNS))
    while ours := _mount_points(only_ours=True):
        checked(f"unmounting {ours[-1]}", libc.umount2(os.fsencode(ours[-1]), MNT_DETACH))
    _overlay_devices.clear()
    _mount(folder, spec.folder, None, MS_BIND)
    layers = {}
    for layer in glob.glob(os.path.join(glob.escape(spec.folder), "layer*")):
        with open(os.path.join(layer, "top"), "rb") as note:
            layers[os.fsdecode(note.read())] = layer
    for top in sorted(layers, key=len):
        _overlay(spec, top, layers[top])
    os.chdir(cwd)


def _with_another_owner(spec: Spec) -> list[str]:
    """One writable folder and file for each other owner or group. A user namespace knows only our own."""
    found: dict[tuple[int, int, bool], str] = {}
    pending, seen = deque([spec.cwd, spec.root, *spec.files]), 0
    while pending and (seen := seen + 1) < MOST_ENTRIES_LOOKED_AT:
        with contextlib.suppress(OSError):
            status = os.lstat(path := pending.popleft())
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder:
                with os.scandir(path) as entries:
                    pending += [entry.path for entry in itertools.islice(entries, MOST_ENTRIES_LOOKED_AT // 10)]
            is_cheap = is_folder or (stat.S_ISREG(status.st_mode) and status.st_size < 1 << 20)
            if is_cheap and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()) and os.access(path, os.W_OK):
                found.setdefault((status.st_uid, status.st_gid, is_folder), path)
    return list(found.values())


def _try_to_write(path: str) -> None:
    try:
        if os.path.isdir(path):
            os.rmdir(tempfile.mkdtemp(dir=path))
        else:
            os.close(os.open(path, os.O_WRONLY))
    except OSError as error:
        raise OSError(f"{path} belongs to another group or user, so an overlay cannot take writes to it") from error


def cover_writes_on_demand(spec: Spec) -> None:
    def cover(path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike) and "__pycache__" not in os.fsdecode(path):
            with contextlib.suppress(OSError, ValueError):
                _cover(spec, os.fsdecode(path))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & WRITING:
                cover(arguments[0])
        elif event in WRITTEN_ARGUMENT:
            cover(arguments[WRITTEN_ARGUMENT[event]])

    def cover_saves(torch: Any) -> None:
        save = torch.save

        @functools.wraps(save)
        def covered_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            cover(f)  # torch opens the file in C++, which raises no audit event
            return save(obj, f, *args, **kwargs)

        torch.save = covered_save

    sys.addaudithook(audit)
    when_imported("torch", cover_saves)
    os.rename, os.replace = _moving_folders(os.rename), _moving_folders(os.replace)


def _moving_folders(rename: Any) -> Any:
    """overlayfs cannot rename a folder of its lower layer."""

    @functools.wraps(rename)
    def move(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or not os.path.isdir(src):
                raise
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)

    return staticmethod(move)  # like the built-in, it must not bind when a class holds it


def _unshare() -> None:
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "overlays need Linux")
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(CLONE_NEWNS) == 0:
        return  # root keeps its view of other users' files
    checked("user namespaces", libc.unshare(CLONE_NEWUSER | CLONE_NEWNS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def _cover(spec: Spec, path: str, even_if_writable: bool = False) -> None:
    folder = os.path.realpath(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    if not os.statvfs(folder).f_flag & os.ST_RDONLY:
        is_shared = _within(folder, ["/proc"] if even_if_writable else ["/dev", "/proc"])
        if is_shared or _within(folder, spec.own_folders) or _is_covered(folder):
            return
    top = _highest_coverable(folder, _foreign_mounts(spec))
    if top == "/":
        raise OSError(errno.EROFS, "the root folder cannot be overlaid")
    _overlay(spec, top, _new_layer(spec, top))


def _foreign_mounts(spec: Spec) -> list[str]:
    return [point for point in _mount_points() if not _within(point, spec.own_folders)]


def _is_covered(folder: str) -> bool:
    """Of a writable folder. It is not, under /dev/shm or on a mount that came after the run began."""
    if (device := os.stat(folder).st_dev) not in _overlay_devices:  # another process of the run may have covered it
        with open("/proc/self/mountinfo", "rb") as table:
            ours = (line.split()[2].split(b":") for line in table if _OURS in line)
            _overlay_devices.update(os.makedev(*map(int, numbers)) for numbers in ours)
    return device in _overlay_devices


_overlay_devices: set[int] = set()


def _within(path: str, folders: list[str]) -> bool:
    return any(path == folder or path.startswith(folder + "/") for folder in folders)


def _mount_points(only_ours: bool = False) -> list[str]:
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split()[4] for line in table if not only_ours or _OURS in line]
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), point)) for point in escaped]


def _highest_coverable(folder: str, mounts: list[str]) -> str:
    """One wide overlay keeps renames working. It cannot span mounts, or copy up another owner's folder."""
    while folder not in mounts and (parent := os.path.dirname(folder)) not in ("/", "/dev/shm"):
        status = os.stat(folder)
        if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
            break
        if any(point.startswith(parent + "/") for point in mounts):
            break
        folder = parent
    return folder


def _new_layer(spec: Spec, top: str) -> str:
    layer = tempfile.mkdtemp(prefix="layer", dir=spec.folder)
    upper = os.path.join(layer, "upper")
    os.mkdir(upper)
    if os.path.isdir(spec.downloads + top):
        shutil.copytree(spec.downloads + top, upper, copy_function=os.symlink, dirs_exist_ok=True)
    os.chmod(upper, os.stat(top).st_mode)
    with open(os.path.join(layer, "top"), "wb") as note:
        note.write(os.fsencode(top))
    return layer


def _overlay(spec: Spec, top: str, layer: str) -> None:
    upper, work = os.path.join(layer, "upper"), os.path.join(layer, "work")
    os.mkdir(work)
    inner_mounts = [point for point in _foreign_mounts(spec) if point != top]
    with contextlib.ExitStack() as handles:

        def pinned(path: str) -> str:
            """A name for the folder that outlasts the mount and needs no escaping."""
            handle = os.open(path, os.O_PATH)
            handles.callback(os.close, handle)
            return f"/proc/self/fd/{handle}"

        kept = {point: pinned(point) for point in (*inner_mounts, *spec.own_folders) if _within(point, [top])}
        options = f"lowerdir={pinned(top)},upperdir={pinned(upper)},workdir={pinned(work)},userxattr,volatile"
        _mount(SOURCE, top, "overlay", 0, options)
        for point, source in sorted(kept.items()):
            _mount(source, point, None, MS_BIND | MS_REC)
    with contextlib.suppress(OSError):
        os.chdir(os.getcwd())


def _mount(source: str, target: str, kind: str | None, flags: int, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind and kind.encode(), ctypes.c_ulong(flags)
    checked(f"mounting {target}", ctypes.CDLL(None, use_errno=True).mount(*arguments, options.encode()))


def _set_read_only(path: str, read_only: bool, flags: int = 0) -> None:
    attributes = struct.pack("4Q", READ_ONLY * read_only, READ_ONLY * (not read_only), 0, 0)
    system_call("mount_setattr", MOUNT_SETATTR, AT_FDCWD, os.fsencode(path), flags, attributes, len(attributes))
