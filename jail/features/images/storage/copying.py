"""Making one layer out of a jail's upper directory, or out of several layers.

The trees are hostile. Everything is opened by descriptor without following a link, no special file
is ever opened for reading, and the work is bounded by the data on disk, not by apparent sizes.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

from jail.errors import JailError
from jail.features.images.storage import layers
from jail.features.images.storage.layers import MAX_DEPTH, OPAQUE
from jail.linux.descriptors import closing
from jail.text import printable

_FICLONE = 0x40049409
_TO_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_TO_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Fingerprint(NamedTuple):
    digest: str  # It changes whenever anything below the top does.
    entries: int
    newest_ns: int


def fingerprint(top: str) -> Fingerprint:
    digest, entries, newest = hashlib.sha256(), 0, 0
    for path, _, _, found in layers.walk(top):
        if path != ".":
            facts = (path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
            digest.update(ascii(facts).encode())
            entries, newest = entries + 1, max(newest, found.st_ctime_ns)
    return Fingerprint(digest.hexdigest(), entries, newest)


def merge(sources: Sequence[str], below: Sequence[str], destination: str) -> None:
    """Make `destination`, which on top of `below` shows what `sources` do. Topmost first."""
    os.mkdir(destination, 0o755)
    with contextlib.ExitStack() as stack:
        paths = (destination, *sources, *below)
        top, *opened = (stack.enter_context(layers.entered(path, None)) for path in paths)
        _Copier(top).fill(top, ".", opened[: len(sources)], opened[len(sources) :])


def _status(name: str, directory: int) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=directory)
    except FileNotFoundError:
        return None


def _descend(stack: contextlib.ExitStack, name: str, parents: list[int]) -> tuple[list[int], bool]:
    """The directories that overlayfs would merge, and whether they hide all that lies beneath."""
    merged: list[int] = []
    for parent in parents:
        if found := _status(name, parent):
            if not stat.S_ISDIR(found.st_mode):
                return merged, True
            merged.append(stack.enter_context(layers.entered(name, parent)))
            if layers.is_opaque(merged[-1]):
                return merged, True
    return merged, False


class _Copier:
    def __init__(self, top: int) -> None:
        self._top = top
        self._first_names: dict[int, str] = {}  # Of files with several, by inode.

    def fill(self, target: int, path: str, sources: list[int], below: list[int]) -> None:
        if path.count("/") > MAX_DEPTH:
            raise JailError(printable(f"{path:.60}... is more than {MAX_DEPTH} deep"))
        topmost = {name: source for source in reversed(sources) for name in os.listdir(source)}
        for name, source in topmost.items():
            found = os.lstat(name, dir_fd=source)
            if stat.S_ISDIR(found.st_mode):
                self._directory(target, f"{path}/{name}", sources, below)
            elif stat.S_ISREG(found.st_mode):
                self._file(target, f"{path}/{name}", source, found)
            elif stat.S_ISLNK(found.st_mode):
                os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
            elif stat.S_ISFIFO(found.st_mode):
                os.mkfifo(name, dir_fd=target)
                os.chmod(name, layers.stored_mode(found.st_mode, False), dir_fd=target)
            else:
                # A whiteout, or a socket that nobody will answer. With nothing beneath it to
                # hide, overlayfs could list a whiteout as a broken entry.
                if any(_status(name, directory) for directory in below):
                    os.mknod(name, stat.S_IFCHR, 0, dir_fd=target)
                continue
            times = (found.st_atime_ns, found.st_mtime_ns)
            os.utime(name, ns=times, dir_fd=target, follow_symlinks=False)

    def _directory(self, parent: int, path: str, sources: list[int], below: list[int]) -> None:
        name = os.path.basename(path)
        with contextlib.ExitStack() as stack:
            sources, is_opaque = _descend(stack, name, sources)
            if not sources:
                raise FileNotFoundError(errno.ENOENT, "it changed while it was being copied")
            os.mkdir(name, 0o700, dir_fd=parent)
            target = stack.enter_context(layers.entered(name, parent))
            self.fill(target, path, sources, [] if is_opaque else _descend(stack, name, below)[0])
            if is_opaque:
                os.setxattr(target, OPAQUE, b"y")
            _copy_attributes(sources[0], target)

    def _file(self, parent: int, path: str, directory: int, found: os.stat_result) -> None:
        name = os.path.basename(path)
        if first := self._first_names.get(found.st_ino):
            os.link(first, name, src_dir_fd=self._top, dst_dir_fd=parent, follow_symlinks=False)
            return
        if found.st_nlink > 1:
            self._first_names[found.st_ino] = path
        with (
            closing(os.open(name, _TO_READ, dir_fd=directory)) as source,
            closing(os.open(name, _TO_CREATE, 0o600, dir_fd=parent)) as target,
        ):
            _copy_data(source, target, found.st_size)
            _copy_attributes(source, target)


def _copy_attributes(source: int, target: int) -> None:
    """overlayfs's own attributes stay behind: they are about another mount, or forged."""
    for name in os.listxattr(source):
        if name.startswith("user.") and not name.startswith("user.overlay."):
            os.setxattr(target, name, os.getxattr(source, name))
    mode = os.fstat(source).st_mode
    os.fchmod(target, layers.stored_mode(mode, stat.S_ISDIR(mode)))


def _copy_data(source: int, target: int, size: int) -> None:
    """A reflink where the filesystem has them. Otherwise a hole stays a hole."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(target, _FICLONE, source)
        return
    at = 0
    while at < size:
        try:
            at = os.lseek(source, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = os.lseek(source, at, os.SEEK_HOLE)
        os.lseek(target, at, os.SEEK_SET)
        while at < end and (sent := os.sendfile(target, source, at, end - at)):
            at += sent
        at = end
    os.ftruncate(target, size)
