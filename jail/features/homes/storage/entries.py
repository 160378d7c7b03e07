"""jail's own links, mount points and copies in a home where earlier jails left what they liked.

Everything is done by descriptor, one name at a time, so no link in the home is followed.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jail.linux.descriptors import closing, write_all
from jail.linux.mounts import open_path
from jail.plan.rules import ancestors
from jail.protocol.spec import StepKind


class MountPoint(NamedTuple):
    path: str  # From the top of the home.
    kind: str  # The value of DIRECTORY, LINK or FILE, which is an empty one to mount on.
    text: str  # Of a link.


class Entries:
    def __init__(self, top: str, owner: tuple[int, int] | None) -> None:
        self._top, self._owner = top, owner

    @contextlib.contextmanager
    def _parent(self, path: str) -> Iterator[tuple[int, str]]:
        above, _, name = f"{self._top}/{path}".rpartition("/")
        with closing(open_path(f"{above}/.")) as fd:
            yield fd, name

    def remove_unchanged(self, entries: Sequence[MountPoint]) -> None:
        """What a command has replaced or filled since is the command's, and stays."""
        for entry in sorted(entries, reverse=True):
            with contextlib.suppress(OSError), self._parent(entry.path) as (parent, name):
                if entry.kind == StepKind.DIRECTORY:
                    os.rmdir(name, dir_fd=parent)
                elif _is_as_made(entry, parent, name):
                    os.unlink(name, dir_fd=parent)

    def make(self, entry: MountPoint) -> bool:
        """Returns False if something else has its name. Its directory must have been made."""
        with self._parent(entry.path) as (parent, name):
            try:
                if entry.kind == StepKind.DIRECTORY:
                    os.mkdir(name, 0o700, dir_fd=parent)
                elif entry.kind == StepKind.LINK:
                    os.symlink(entry.text, name, dir_fd=parent)
                else:
                    os.mknod(name, stat.S_IFREG | 0o600, dir_fd=parent)
            except FileExistsError:
                if not _is_as_made(entry, parent, name):
                    return False
                if entry.kind == StepKind.DIRECTORY:
                    _unlock(parent, name)
            else:
                if self._owner:
                    os.chown(name, *self._owner, dir_fd=parent, follow_symlinks=False)
        return True

    def make_directories_for(self, path: str) -> str | None:
        """Returns the path of whatever stands in the place of one."""
        for directory in reversed(list(ancestors(path))):
            if not self.make(MountPoint(directory, StepKind.DIRECTORY, "")):
                return directory
        return None

    def read(self, path: str, limit: int) -> bytes | None:
        """None if nothing is there. ValueError says why what is there cannot be read."""
        try:
            found = open_path(f"{self._top}/{path}")
        except FileNotFoundError:
            return None
        with closing(found):
            status = os.fstat(found)
            if not stat.S_ISREG(status.st_mode) or not status.st_mode & stat.S_IRUSR:
                raise ValueError("is not a readable file")
            if status.st_size > limit:
                raise ValueError("is too large")
            with open(f"/proc/self/fd/{found}", "rb") as file:
                return file.read(status.st_size)

    def write(self, path: str, content: bytes, mode: int) -> None:
        """Replace a file at once, unless it is as wanted. Its directory must have been made."""
        with self._parent(path) as (parent, name):
            with contextlib.suppress(FileNotFoundError, ValueError):
                has_mode = stat.S_IMODE(os.lstat(name, dir_fd=parent).st_mode) == mode
                if has_mode and self.read(path, len(content)) == content:
                    return
            new, flags = f".new-{os.urandom(8).hex()}", os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with closing(os.open(new, flags, mode, dir_fd=parent)) as fd:
                write_all(fd, content)
                if self._owner:
                    os.fchown(fd, *self._owner)
            os.rename(new, name, src_dir_fd=parent, dst_dir_fd=parent)

    def remove(self, path: str) -> None:
        with self._parent(path) as (parent, name):
            os.unlink(name, dir_fd=parent)

    def set_aside(self, path: str) -> str:
        """Rename what is at `path`, and return its new path."""
        suffix = f".aside-{os.urandom(4).hex()}"
        with self._parent(path) as (parent, name):
            os.rename(name, new := name[:48] + suffix, src_dir_fd=parent, dst_dir_fd=parent)
        return path.removesuffix(name) + new


def _is_as_made(entry: MountPoint, parent: int, name: str) -> bool:
    found = os.lstat(name, dir_fd=parent)
    if entry.kind == StepKind.DIRECTORY:
        return stat.S_ISDIR(found.st_mode)
    if entry.kind == StepKind.LINK:
        return stat.S_ISLNK(found.st_mode) and os.readlink(name, dir_fd=parent) == entry.text
    return stat.S_ISREG(found.st_mode) and found.st_size == 0


def _unlock(parent: int, name: str) -> None:
    """Give a directory's owner back the rights that a command may have taken away."""
    with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=parent)) as fd:
        mode = stat.S_IMODE(os.fstat(fd).st_mode)
        if mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(f"/proc/self/fd/{fd}", mode | stat.S_IRWXU)
