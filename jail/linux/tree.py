"""A directory tree that may be hostile: a workspace, a stage or a private repository."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Container, Iterator
from typing import Literal

from jail.linux import content, files
from jail.linux.mounts import open_path

Kind = Literal["file", "directory", "link", "special"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
_NO_SUCH_FLAG = (errno.EINVAL, errno.ENOSYS)  # NFS and many FUSE filesystems rename with none.


def kind_of(found: os.stat_result) -> Kind:
    return _KINDS.get(stat.S_IFMT(found.st_mode), "special")


def is_unsearchable(mode: int) -> bool:
    """Whether this is the mode of a directory that its owner cannot both list and enter."""
    return stat.S_ISDIR(mode) and mode & 0o500 != 0o500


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

    def __init__(self, top: str, owner: tuple[int, int] | None = None) -> None:
        """`owner` gets what is made here, when root works for another user."""
        self.top, self._owner = top, owner

    def below(self, path: str) -> "Tree":
        return Tree(f"{self.top}/{path}".removesuffix("/"), self._owner)

    @contextlib.contextmanager
    def parent(self, path: str) -> Iterator[tuple[int, str]]:
        directory, _, name = f"{self.top}/{path or '.'}".rpartition("/")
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

    def kind(self, path: str) -> Kind | None:
        found = self.stat(path)
        return kind_of(found) if found else None

    def walk(
        self, path: str, left_out: Container[str] = ()
    ) -> Iterator[tuple[str, os.stat_result]]:
        """`path` and all below it, each directory first. What cannot be reached is passed over."""
        pending = [path]
        while pending:
            path, found = pending.pop(), None
            if path in left_out:
                continue
            with contextlib.suppress(OSError):
                if (found := self.stat(path)) and stat.S_ISDIR(found.st_mode):
                    pending += (os.path.join(path, name) for name in self.names(path))
            if found:
                yield path, found

    def make_directory(self, path: str) -> None:
        """With those above it."""
        if path and self.stat(path) is None:
            self.make_directory(os.path.dirname(path))
            with self.parent(path) as (directory, name), contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=directory)
                self._give(name, directory)

    def _give(self, name: str, directory: int) -> None:
        if self._owner:
            os.chown(name, *self._owner, dir_fd=directory, follow_symlinks=False)

    @contextlib.contextmanager
    def create(self, path: str, mode: int = 0o666) -> Iterator[io.BufferedWriter]:
        """A new file. Raises FileExistsError."""
        self.make_directory(os.path.dirname(path))
        with self.parent(path) as (directory, name):
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory)
            with open(fd, "wb") as file:
                self._give(name, directory)
                yield file

    def write(self, path: str, data: bytes, mode: int = 0o644) -> None:
        """Put a file in place at one stroke, or a link with `data` for its text."""
        temporary = os.path.join(os.path.dirname(path), f".jail-new-{os.urandom(6).hex()}")
        if stat.S_ISLNK(mode):
            self.make_directory(os.path.dirname(path))
            with self.parent(temporary) as (directory, name):
                os.symlink(data, os.fsencode(name), dir_fd=directory)
                self._give(name, directory)
        else:
            with self.create(temporary) as file:
                file.write(data)
                os.fchmod(file.fileno(), mode & 0o777)
        try:
            self.rename(temporary, path)
        except OSError:
            self.remove(temporary)
            raise

    def rename(self, source: str, target: str) -> None:
        with self.parent(source) as old, self.parent(target) as new:
            os.rename(old[1], new[1], src_dir_fd=old[0], dst_dir_fd=new[0])

    def _rename_with(self, flag: int, source: str, target: str) -> bool:
        """False if the filesystem lacks the flag."""
        try:
            with self.parent(source) as old, self.parent(target) as new:
                files.renameat2(*old, *new, flag)
        except OSError as error:
            if error.errno in _NO_SUCH_FLAG:
                return False
            raise
        return True

    def move(self, source: str, target: str) -> None:
        """Raises FileExistsError, and replaces nothing."""
        if not self._rename_with(files.RENAME_NOREPLACE, source, target):
            if self.stat(target):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
            self.rename(source, target)

    def exchange(self, temporary: str, path: str) -> None:
        """Where that takes three moves, `path` goes by way of the temporary name with a `~`."""
        if not self._rename_with(files.RENAME_EXCHANGE, temporary, path):
            self.move(path, f"{temporary}~")
            self.move(temporary, path)
            self.move(f"{temporary}~", temporary)

    def remove(self, path: str) -> None:
        """With all that is below it, if it is there."""
        for each, found in reversed(list(self.walk(path))):
            with contextlib.suppress(FileNotFoundError), self.parent(each) as (directory, name):
                (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(name, dir_fd=directory)

    def copy(self, path: str, target: "Tree", name: str) -> None:
        """Make `name` in `target` a copy of `path`, with its times. Special files are left out."""
        for each, found in self.walk(path):
            there = name + each.removeprefix(path)
            if stat.S_ISDIR(found.st_mode):
                target.make_directory(there)
            elif stat.S_ISLNK(found.st_mode):
                target.write(there, os.fsencode(self.link(each)), found.st_mode)
            elif stat.S_ISREG(found.st_mode):
                with self.open(each) as old, target.create(there, 0o600) as new:
                    content.copy(old.fileno(), new.fileno())
                    os.fchmod(new.fileno(), found.st_mode & 0o777)
                    os.utime(new.fileno(), ns=(found.st_atime_ns, found.st_mtime_ns))
