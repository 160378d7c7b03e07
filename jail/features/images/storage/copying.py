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


def plain_layer(sources: Sequence[str], destination: str) -> None:
    """Make a layer that, on top of `sources`, gives root the files of every other user."""
    os.mkdir(destination, 0o755)
    with contextlib.ExitStack() as stack:
        top, *opened = (
            stack.enter_context(layers.entered(p, None)) for p in (destination, *sources)
        )
        _PlainCopier(top).fill_in(top, ".", opened)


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


def _topmost(sources: list[int]) -> dict[str, int]:
    return {name: source for source in reversed(sources) for name in os.listdir(source)}


class _Copier:
    keeps_owners = True

    def __init__(self, top: int) -> None:
        self._top = top
        self._first_names: dict[int, str] = {}  # Of files with several, by inode.

    def fill(self, target: int, path: str, sources: list[int], below: list[int]) -> None:
        if path.count("/") > MAX_DEPTH:
            raise JailError(printable(f"{path:.60}... is more than {MAX_DEPTH} deep"))
        for name, source in _topmost(sources).items():
            self._entry(target, path, name, source, sources, below)

    def _entry(
        self, target: int, path: str, name: str, source: int, sources: list[int], below: list[int]
    ) -> None:
        found = os.lstat(name, dir_fd=source)
        if stat.S_ISDIR(found.st_mode):
            self._directory(target, f"{path}/{name}", sources, below)
        elif stat.S_ISREG(found.st_mode):
            self._file(target, f"{path}/{name}", source, found)
        elif stat.S_ISLNK(found.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        elif stat.S_ISFIFO(found.st_mode):
            os.mkfifo(name, dir_fd=target)
            os.chmod(name, stat.S_IMODE(found.st_mode) & 0o777, dir_fd=target)
        else:
            # A whiteout, or a socket that nobody will answer. With nothing beneath it to
            # hide, overlayfs could list a whiteout as a broken entry.
            if any(_status(name, directory) for directory in below):
                os.mknod(name, stat.S_IFCHR, 0, dir_fd=target)
            return
        if self.keeps_owners and (stat.S_ISLNK(found.st_mode) or stat.S_ISFIFO(found.st_mode)):
            os.chown(name, found.st_uid, found.st_gid, dir_fd=target, follow_symlinks=False)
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
            layers.copy_attributes(sources[0], target, with_owners=self.keeps_owners)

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
            layers.copy_attributes(source, target, with_owners=self.keeps_owners)


class _PlainCopier(_Copier):
    keeps_owners = False

    def fill_in(self, target: int, path: str, sources: list[int]) -> bool:
        """Copy what has to do with other users, and the way there. True if there was any."""
        for name, source in _topmost(sources).items():
            found = os.lstat(name, dir_fd=source)
            if stat.S_ISDIR(found.st_mode):
                self._visit(target, path, name, sources)
            elif _involves_others(source, name, found):
                self._entry(target, path, name, source, sources, [])
        return bool(os.listdir(target))

    def _visit(self, parent: int, path: str, name: str, parents: list[int]) -> None:
        with contextlib.ExitStack() as stack:
            sources = _descend(stack, name, parents)[0]
            others = [fd for fd in sources if _involves_others(fd, ".", os.fstat(fd))]
            if any(~os.fstat(fd).st_mode & 0o005 for fd in others):  # Overlayfs could not look in.
                self._directory(parent, f"{path}/{name}", parents, [])
                os.setxattr(stack.enter_context(layers.entered(name, parent)), OPAQUE, b"y")
                return
            os.mkdir(name, 0o700, dir_fd=parent)
            target = stack.enter_context(layers.entered(name, parent))
            if self.fill_in(target, f"{path}/{name}", sources) or others:
                layers.copy_attributes(sources[0], target, with_owners=False)
            else:
                os.rmdir(name, dir_fd=parent)


def _involves_others(directory: int, name: str, found: os.stat_result) -> bool:
    names = os.listxattr(f"/proc/self/fd/{directory}/{name}", follow_symlinks=False)
    return bool(found.st_uid or found.st_gid) or not layers.ACLS.isdisjoint(names)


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
