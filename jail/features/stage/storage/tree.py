"""A directory tree that may be hostile: the workspace, or what a command staged."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterator
from typing import Literal

from jail.features.stage.storage import content
from jail.linux.mounts import open_path

Kind = Literal["file", "directory", "link", "special"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


def kind_of(found: os.stat_result) -> Kind:
    return _KINDS.get(stat.S_IFMT(found.st_mode), "special")


def is_whiteout(found: os.stat_result) -> bool:
    """How overlayfs records a deletion."""
    return stat.S_ISCHR(found.st_mode) and found.st_rdev == 0


def version_of(found: os.stat_result) -> list[int]:
    """What an edit changes and a rename does not. No device number, which a reboot may change."""
    if stat.S_ISDIR(found.st_mode):
        return [stat.S_IFDIR, found.st_ino]
    return [found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns]


class Tree:
    """Paths below one directory, none of them reached through a link."""

    def __init__(self, top: str) -> None:
        self._top = top

    @contextlib.contextmanager
    def parent(self, path: str) -> Iterator[tuple[int, str]]:
        directory, _, name = f"{self._top}/{path or '.'}".rpartition("/")
        fd = open_path(f"{directory}/.")
        try:
            yield fd, name
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _descriptor(self, path: str, flags: int) -> Iterator[int]:
        with self.parent(path) as (directory, name):
            fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        try:
            yield fd
        finally:
            os.close(fd)

    def stat(self, path: str) -> os.stat_result | None:
        try:
            with self.parent(path) as (directory, name):
                return os.lstat(name, dir_fd=directory)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if error.errno == errno.ELOOP:  # A link stands where a directory was.
                return None
            raise

    def version(self, path: str) -> list[int] | None:
        found = self.stat(path)
        return version_of(found) if found else None

    def read(self, path: str, limit: int) -> bytes | None:
        """A whole regular file. None if there is none, or it is unreadable, sparse or too long."""
        with contextlib.suppress(OSError):
            if (found := self.stat(path)) and kind_of(found) == "file":
                with self.open(path) as file:
                    return content.whole(file.fileno(), limit)
        return None

    def was_copied_up(self, path: str) -> bool:
        """Whether overlayfs made this staged file from one of the workspace's, under any name."""
        with self._descriptor(path, os.O_RDONLY) as fd:
            return "user.overlay.origin" in os.listxattr(fd)

    def directory(self, path: str) -> contextlib.AbstractContextManager[int]:
        return self._descriptor(path, os.O_DIRECTORY)

    def names(self, path: str) -> list[str]:
        with self.directory(path) as fd:
            return sorted(os.listdir(fd))

    def is_opaque(self, path: str) -> bool:
        with self.directory(path) as fd:
            name = "user.overlay.opaque"
            return name in os.listxattr(fd) and os.getxattr(fd, name) == b"y"

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[io.BufferedReader]:
        with self._descriptor(path, os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
            yield file

    def link(self, path: str) -> str:
        with self.parent(path) as (directory, name):
            return os.readlink(name, dir_fd=directory)

    def chmod(self, path: str, mode: int) -> None:
        with self._descriptor(path, os.O_PATH) as fd:
            if not stat.S_ISLNK(os.fstat(fd).st_mode):
                os.chmod(f"/proc/self/fd/{fd}", mode)
