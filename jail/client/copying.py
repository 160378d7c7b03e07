"""Copying a tree between a jail and the host, one file at a time and in constant memory."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import IO, NamedTuple, Protocol

from jail.client import files, pipes
from jail.client.link import Link
from jail.errors import DeniedError, denied
from jail.reasons import Reason
from jail.result import FileInfo, Transfer

_DEEPEST = 100
_FARTHEST_TIME = float(1 << 62)  # As a float, the kernel's last second rounds up out of range.

Identity = tuple[int, int]  # A directory's device and inode, which are the same in every mount.


class Skip(Exception):
    """One entry is left out, for this reason, and the rest go on."""


class Tree(Protocol):
    def info(self, path: str) -> FileInfo: ...
    def identity(self, path: str) -> Identity: ...
    def names(self, path: str) -> list[str]: ...
    def reading(self, path: str) -> IO[bytes]: ...
    def make_dir(self, path: str) -> None: ...
    def make_link(self, path: str, text: str) -> None: ...
    def set_modified(self, path: str, file: IO[bytes], seconds: float) -> None: ...
    def writing(
        self, path: str, info: FileInfo, source: IO[bytes]
    ) -> contextlib.AbstractContextManager[IO[bytes]]: ...


class JailTree:
    """Each step is opened by the launcher, as a command would open it."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def info(self, path: str) -> FileInfo:
        return files.stat(self._link, path, follow_links=False)

    def identity(self, path: str) -> Identity:
        device, inode = files.call(self._link, "identity", path)
        return device, inode

    def names(self, path: str) -> list[str]:
        return files.list_names(self._link, path, mark_directories=False)

    def reading(self, path: str) -> IO[bytes]:
        return open(files.open_file(self._link, path, "read"), "rb")

    def make_dir(self, path: str) -> None:
        files.make_dir(self._link, path, parents=True, exist_ok=True)

    def make_link(self, path: str, text: str) -> None:
        try:
            files.call(self._link, "symlink", path, text)
        except FileExistsError:
            files.call(self._link, "unlink", path)
            files.call(self._link, "symlink", path, text)

    @contextlib.contextmanager
    def writing(self, path: str, info: FileInfo, source: IO[bytes]) -> Iterator[IO[bytes]]:
        """In place where it can be, since a granted file may be a mount that nothing replaces."""
        if self._is_in_the_way(path):
            files.call(self._link, "unlink", path)
        with contextlib.ExitStack() as opened:
            file = opened.enter_context(self._open_to_write(path, info))
            found = os.fstat(file.fileno())
            if os.path.samestat(found, os.fstat(source.fileno())):
                raise Skip("the source and the target are the same file")
            if found.st_nlink > 1:  # Its other names must keep their content.
                files.call(self._link, "unlink", path)
                file = opened.enter_context(self._open_to_write(path, info))
            file.truncate()
            yield file
            try:
                os.fchmod(file.fileno(), info.mode & 0o777)
            except PermissionError:  # It belongs to one of the image's users, and so not to us.
                files.call(self._link, "chmod", path, f"{info.mode & 0o777:o}")

    def set_modified(self, path: str, file: IO[bytes], seconds: float) -> None:
        try:
            os.utime(file.fileno(), (seconds, seconds))
        except PermissionError:
            files.call(self._link, "utime", path, repr(seconds))

    def _open_to_write(self, path: str, info: FileInfo) -> IO[bytes]:
        return open(files.open_file(self._link, path, "write", info.size), "wb")

    def _is_in_the_way(self, path: str) -> bool:
        """A link, which would redirect the write, or a file that is read-only."""
        try:
            found = self.info(path)
        except (DeniedError, OSError):  # It is absent, or opening it will say what is wrong.
            return False
        return found.link is not None or (found.kind == "file" and not found.mode & stat.S_IWUSR)


class Bounds(NamedTuple):
    size: int | None = None
    entries: int | None = None


class Copy:
    def __init__(self, source: Tree, sink: Tree, bounds: Bounds) -> None:
        self._source, self._sink, self._bounds = source, sink, bounds
        self._files = self._size = self._entries = 0
        self._skipped: list[tuple[str, str]] = []
        self._being_filled: list[Identity] = []  # The target's directories, from the top to here.

    def run(self, path: str, target: str, info: FileInfo) -> Transfer:
        try:
            self._copy(path, target, info, depth=0)
        except Skip as why:
            raise denied(f"cannot copy {path}: {why}", Reason.NOT_REGULAR) from None
        return Transfer(self._files, self._size, self._skipped)

    def _copy(self, path: str, target: str, info: FileInfo, depth: int) -> None:
        self._entries += 1
        if self._bounds.entries is not None and self._entries > self._bounds.entries:
            raise _too_large(path, f"more than max_entries, {self._bounds.entries}")
        if info.kind == "directory":
            self._copy_directory(path, target, depth)
        elif info.kind == "file":
            self._copy_file(path, target, info, depth)
        elif info.link is not None:
            self._sink.make_link(target, info.link)
        else:
            raise Skip("not a regular file")

    def _copy_directory(self, path: str, target: str, depth: int) -> None:
        if depth > _DEEPEST:
            raise _too_large(path, f"more than {_DEEPEST} directories deep")
        with _skipping_refusals(depth):
            if self._being_filled and self._source.identity(path) in self._being_filled:
                raise Skip("a directory cannot be copied into itself")
            names = self._source.names(path)
        self._sink.make_dir(target)
        self._being_filled.append(self._sink.identity(target))
        for name in names:
            inner = os.path.join(path, name)
            try:
                with _skipping_refusals(depth + 1):
                    info = self._source.info(inner)
                self._copy(inner, os.path.join(target, name), info, depth + 1)
            except Skip as why:
                self._skipped.append((inner, str(why)))
            except DeniedError as error:
                if error.reason != Reason.HIDDEN:  # As a .env in the target is.
                    raise
                self._skipped.append((inner, str(error)))
        self._being_filled.pop()

    def _copy_file(self, path: str, target: str, info: FileInfo, depth: int) -> None:
        if self._bounds.size is not None and self._size + info.size > self._bounds.size:
            raise _too_large(path, f"more than max_size, {self._bounds.size} bytes in all")
        with _skipping_refusals(depth):
            reader = self._source.reading(path)
        with reader, self._sink.writing(target, info, reader) as writer:
            left = info.size  # What was counted: the jail may still be appending to the file.
            while chunk := reader.read(min(left, pipes.CHUNK)):
                left -= writer.write(chunk)
            writer.flush()
            modified = max(-_FARTHEST_TIME, min(info.modified, _FARTHEST_TIME))
            self._sink.set_modified(target, writer, modified)
        self._files += 1
        self._size += info.size - left


def move(link: Link, old: str, new: str) -> None:
    """Rename between mounts. The copy takes its name by a real rename, so the kernel judges it."""
    tree, name = JailTree(link), f".jail-move-{os.urandom(6).hex()}"
    old_directory, old_name = os.path.split(old.rstrip("/"))
    new_directory, new_name = os.path.split(new.rstrip("/"))
    temporary = os.path.join(new_directory, name)
    try:
        if (info := tree.info(old)).kind == "directory":
            # Made first, so that the copy meets it if it lies in `old`, which is removed below.
            tree.make_dir(temporary)
        if skipped := Copy(tree, tree, Bounds()).run(old, temporary, info).skipped:
            path, why = skipped[0]
            raise denied(f"cannot move {path} to another mount: {why}", Reason.NOT_REGULAR)
        if old_name == new_name and files.mode(link, os.path.join(old_directory, name)):
            return  # One directory is mounted twice, so both names are the same file.
        files.call(link, "rename", temporary, new)
    finally:
        with contextlib.suppress(DeniedError, OSError):
            files.remove(link, temporary, recursive=True)
    files.remove(link, old, recursive=True)


@contextlib.contextmanager
def _skipping_refusals(depth: int) -> Iterator[None]:
    """What was asked for by name must come. What lies below it may be hidden, or gone by now."""
    try:
        yield
    except (DeniedError, FileNotFoundError) as error:
        if depth == 0 or (isinstance(error, DeniedError) and error.reason == Reason.TOO_LARGE):
            raise
        raise Skip(str(error)) from None


def _too_large(path: str, why: str) -> DeniedError:
    return denied(f"cannot copy {path}: {why}", Reason.TOO_LARGE)
