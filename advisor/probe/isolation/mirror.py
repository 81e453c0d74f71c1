"""A private image of the file system: links to the real one, replaced by copies where the script writes."""

import contextlib
import errno
import hashlib
import os
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator
from os import chmod, listdir, lstat, mkdir, readlink, symlink, unlink, utime  # bound before they are redirected
from typing import IO

from ..spec import Spec

_open, _open_handle = open, os.open
ALREADY_ROUTED = 0x2000 if sys.platform == "linux" else 0
"""`O_ASYNC`, which opening a file ignores. With it, a call is not handed to `native_calls.py`."""
EAGER_ENTRIES = 3000
MEGABYTE = 1 << 20
# Per file and in all. Without Landlock a link lets a write from native code through, so more is copied.
COPY_LIMITS = {"landlock": (MEGABYTE, 32 * MEGABYTE), "mirror": (1024 * MEGABYTE, 2048 * MEGABYTE)}
SHARED_WITH_THE_SYSTEM = ("/dev/", "/proc/", "/sys/")


class Mirror:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.base = os.path.join(spec.folder, "fs")
        self._own_folders = tuple(folder + os.sep for folder in spec.own_folders)

    def inside(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.normpath(os.path.join(self.base, drive.rstrip(":"), rest.lstrip(os.sep)))

    def outside(self, path: str) -> str:
        if path != self.base and not path.startswith(self.base + os.sep):
            return path
        rest = path[len(self.base) :] or os.sep
        return f"{rest[1]}:{rest[2:]}" if os.name == "nt" else rest

    def build(self) -> None:
        """Copy the project's small files, nearest first, for writers that no redirection reaches."""
        largest, room = COPY_LIMITS[self.spec.tier]
        entries, folders = 0, deque([self.spec.root, self.spec.cwd])
        while folders and entries < EAGER_ENTRIES:
            folder = folders.popleft()
            with contextlib.suppress(OSError):
                names = listdir(folder)
                if entries and len(names) > EAGER_ENTRIES:
                    continue
                self._own_folder(folder)
                entries += len(names)
                for path in (os.path.join(folder, name) for name in names):
                    status = lstat(path)
                    if stat.S_ISDIR(status.st_mode) and self._worth_copying(path):
                        folders.append(path)
                    elif stat.S_ISREG(status.st_mode) and status.st_size <= min(largest, room):
                        room -= status.st_size
                        self._own_file(self.inside(path), keep=True)
        self._own_folder(self.spec.cwd)
        self._link_downloads()

    def for_reading(self, path: str) -> str:
        """The mirror's path where the script has changed something, else the path as it was given."""
        absolute = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)  # the script may have left
        if self.is_exempt(absolute):
            return path
        image = self.inside(os.path.normpath(absolute))
        if self._leads_out(image):
            return path
        target = _resolve(image)
        return path if target == _resolve(absolute) or self._link_if_unlisted(target) else image

    def _leads_out(self, image: str) -> bool:
        """Whether the path soon meets one of our links. That is so for most reads, which this keeps quick."""
        end = len(self.base)
        while end < len(image):
            end = (image + os.sep).index(os.sep, end + 1)
            try:
                return readlink(image[:end]) == image[len(self.base) : end]
            except OSError as error:
                if error.errno != errno.EINVAL:
                    break
        return False

    def for_writing(self, path: str, keep: bool = True, follow: bool = True) -> str:
        """A path in the mirror that is safe to write. `keep` copies the present content first."""
        path = os.path.join(os.getcwd(), path).rstrip(os.sep) or os.sep
        if not path.startswith(self.base + os.sep):
            if self.is_exempt(path):
                return path
            path = self.inside(os.path.normpath(path))
        folder, name = os.path.split(path)
        self._link_if_unlisted(_resolve(folder))
        real = self.outside(_resolve(folder))
        if self.is_exempt(os.path.join(real, name)):
            return os.path.join(real, name)
        self._own_folder(real)
        image = os.path.normpath(os.path.join(self.inside(real), name))
        self._link_if_unlisted(image)
        if not follow or not _is(stat.S_ISLNK, image):
            return image
        target = os.path.join(os.path.dirname(image), readlink(image))
        if target != self.outside(image) and (target.startswith(self.base + os.sep) or _is(stat.S_ISDIR, target)):
            return self.for_writing(target, keep)  # a link of the user's
        if _is(stat.S_ISDIR, target):
            self._own_folder(target)
        else:
            self._own_file(image, keep)
        return image

    def for_moving(self, path: str) -> str:
        """A folder that moves cannot stay a link, since links are known by where they lie."""
        image = self.for_writing(path, follow=False)
        if self.stands_for_real_entry(image) and _is(stat.S_ISDIR, readlink(image)):
            self._own_folder(readlink(image))
        for name in listdir(image) if _is(stat.S_ISDIR, image) and image.startswith(self.base) else []:
            self.for_moving(os.path.join(image, name))
        return image

    def stands_for_real_entry(self, path: str) -> bool:
        """Whether `path` is one of our links, as opposed to a link that the user made."""
        return _is(stat.S_ISLNK, path) and readlink(path) == self.outside(os.path.abspath(path)) != path

    def is_exempt(self, path: str) -> bool:
        if path.startswith(SHARED_WITH_THE_SYSTEM) and not (path + os.sep).startswith(self.spec.root + os.sep):
            return True
        return (path + os.sep).startswith(self._own_folders)

    def _worth_copying(self, folder: str) -> bool:
        is_environment = _is(stat.S_ISREG, os.path.join(folder, "pyvenv.cfg"))
        is_ours = os.path.basename(folder) == ".advisor" or folder == os.path.dirname(self.spec.folder)
        return not (is_environment or is_ours or os.path.basename(folder) in (".git", "__pycache__"))

    def _own_folder(self, real: str) -> None:
        """Replace the link to a folder by a folder of links."""
        image, parent = self.inside(real), os.path.dirname(real)
        if parent != real:
            self._own_folder(parent)
            self._link_if_unlisted(image)
            if not (_is(stat.S_ISLNK, image) and _is(stat.S_ISDIR, real)):
                return
        elif _is(stat.S_ISDIR, image):
            return
        elif os.name == "nt":
            with contextlib.suppress(FileExistsError):
                mkdir(self.base)
        try:
            names = listdir(real)
        except PermissionError:  # we may pass through it by a name that we know
            names = []
        with open_routed(self._listing(real), "wb") as listing:
            listing.write(b"/".join(map(os.fsencode, names)))
        if parent != real:
            unlink(image)
        mkdir(image)
        for name in names:
            self._link(os.path.join(real, name))

    def _link_if_unlisted(self, image: str) -> bool:
        """What an automounter's folder or an unreadable one holds is missing here, although nobody removed it."""
        if not image.startswith(self.base + os.sep) or _is(bool, image):
            return False
        while not _is(bool, os.path.dirname(image)):
            image = os.path.dirname(image)
        folder, name = os.path.split(real := self.outside(image))
        if not (_is(bool, real) and _is(bool, self._listing(folder))):
            return False
        with open_routed(self._listing(folder), "r+b") as listing:
            if os.fsencode(name) in listing.read().split(b"/"):
                return False
            listing.write(b"/" + os.fsencode(name))
        with contextlib.suppress(FileExistsError):
            self._link(real)
        return True

    def _listing(self, folder: str) -> str:
        """A file with the names that a folder had when it was mirrored."""
        return os.path.join(self.spec.folder, f"names-{hashlib.sha256(os.fsencode(folder)).hexdigest()}")

    def _link(self, real: str) -> None:
        target = self.inside(_resolve(real)) if _is(stat.S_ISLNK, real) else real
        symlink(target, self.inside(real), target_is_directory=_is(stat.S_ISDIR, real))

    def _own_file(self, image: str, keep: bool) -> None:
        if not _is(stat.S_ISLNK, image):
            return
        real = readlink(image)
        status = lstat(real)
        if not stat.S_ISREG(status.st_mode):
            return
        with open_routed(real, "rb") as source:
            unlink(image)
            with open_routed(image, "wb") as copy:
                while keep and (block := source.read(MEGABYTE)):
                    copy.write(block)
        chmod(image, status.st_mode | stat.S_IWUSR)
        utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _link_downloads(self) -> None:
        for folder, _, names in os.walk(self.spec.downloads):
            image = self.for_writing(folder[len(self.spec.downloads) :] or os.sep)
            os.makedirs(image, exist_ok=True)
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    unlink(os.path.join(image, name))
                symlink(os.path.join(folder, name), os.path.join(image, name))


def open_routed(file: str, mode: str) -> IO[bytes]:
    return _open(file, mode, opener=routed_opener)


def routed_opener(path: str, flags: int) -> int:
    return _open_handle(path, flags | ALREADY_ROUTED, 0o666)


def files_in(folder: str) -> Iterator[str]:
    """The files themselves. Redirected calls would take our links for what they stand for, and follow them."""
    for path in (os.path.join(folder, name) for name in (listdir(folder) if _is(stat.S_ISDIR, folder) else [])):
        yield from [path] if _is(stat.S_ISREG, path) else files_in(path)


def _is(kind: Callable[[int], bool], path: str) -> bool:
    try:
        return kind(lstat(path).st_mode)
    except (OSError, ValueError):
        return False


def _resolve(path: str, depth: int = 0) -> str:
    """`os.path.realpath`, which cannot be used here because it calls what we redirect."""
    folder, name = os.path.split(path)
    if folder == path or depth > 40:
        return path
    path = os.path.normpath(os.path.join(_resolve(folder, depth), name))
    if not _is(stat.S_ISLNK, path):
        return path
    return _resolve(os.path.join(os.path.dirname(path), readlink(path)), depth + 1)
