"""A directory tree that may be hostile: the workspace, or what a command staged."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from typing import Literal

from jail.linux.mounts import open_path

Kind = Literal["file", "directory", "link", "special"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


def kind_of(found: os.stat_result) -> Kind:
    return _KINDS.get(stat.S_IFMT(found.st_mode), "special")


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

    def names(self, path: str) -> list[str]:
        with self._descriptor(path, os.O_DIRECTORY) as fd:
            return sorted(os.listdir(fd))

    def is_opaque(self, path: str) -> bool:
        with self._descriptor(path, os.O_DIRECTORY) as fd:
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
