"""`upload` and `download`: the host's side of a copy. What a jail made is hostile here."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator
from typing import IO

from jail.client import files
from jail.client.copying import Bounds, Copy, Identity, JailTree, Skip
from jail.client.link import Link
from jail.errors import JailError
from jail.linux import mounts, proc
from jail.linux.descriptors import closing
from jail.plan import untrusted, user_paths
from jail.plan.host import Host
from jail.plan.rules import within
from jail.policy import executed
from jail.result import FileInfo, Transfer


@contextlib.contextmanager
def _parent(path: str) -> Iterator[tuple[int, str]]:
    """The directory of `path`, reached through no link, and the name in it."""
    directory, name = os.path.split(path)
    fd = mounts.open_path(directory)
    try:
        yield fd, name
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def _completes_a_repository(path: str) -> bool:
    directory, name = os.path.split(path)

    def has_other(wanted: str) -> bool:
        return wanted.casefold() != name.casefold() and os.path.lexists(f"{directory}/{wanted}")

    def would_have(wanted: str) -> bool:
        return wanted.casefold() == name.casefold() or has_other(wanted)

    return executed.is_git_directory(would_have) and not executed.is_git_directory(has_other)


class _HostTree:
    """At and below `top`. A jail may be changing these same files, so no link is ever followed."""

    def __init__(self, top: str, state_dirs: list[str], as_is: bool = False) -> None:
        self._top, self._state_dirs = top, state_dirs
        self._umask = 0 if as_is else proc.umask()
        self._as_is, self._is_recorded = as_is, False

    def info(self, path: str) -> FileInfo:
        with _parent(path) as (directory, name):
            found = os.lstat(name, dir_fd=directory)
            text = os.readlink(name, dir_fd=directory) if stat.S_ISLNK(found.st_mode) else None
        return FileInfo._of(found.st_mode, found.st_size, found.st_mtime, text)

    def identity(self, path: str) -> Identity:
        with _parent(path) as (directory, name):
            found = os.lstat(name, dir_fd=directory)
        return found.st_dev, found.st_ino

    def _open(self, path: str, flags: int) -> int:
        with _parent(path) as (directory, name):
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)

    def names(self, path: str) -> list[str]:
        if path in self._state_dirs:
            raise Skip("jail's own state")
        with closing(self._open(path, os.O_DIRECTORY)) as fd:
            return sorted(os.listdir(fd))

    def reading(self, path: str) -> IO[bytes]:
        return open(self._open(path, os.O_RDONLY), "rb")

    def _admit(self, path: str) -> None:
        """Call before making `path`. Later runs must know that a jail chose what is there."""
        if not self._as_is and path != self._top and os.path.basename(path).lower() == ".git":
            raise Skip("your git would run what it names; as_is=True copies it")
        is_asked_for = os.path.dirname(path) == self._top and self._top.endswith(".git")
        if not (self._as_is or is_asked_for) and _completes_a_repository(path):
            raise Skip("your git would take its directory for a repository; as_is=True copies it")
        if not self._is_recorded and self._top in (path, os.path.dirname(path)):
            if path == self._top and os.path.isdir(path):
                return  # The user's own directory. Each of its new entries is recorded.
            untrusted.add([path])
            self._is_recorded = path == self._top

    def make_dir(self, path: str) -> None:
        self._admit(path)
        with _parent(path) as (directory, name):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=directory)
            if not stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
                raise Skip("the host has something else of that name")

    def make_link(self, path: str, text: str) -> None:
        """Only `..` at the start can be judged: after a name, it may climb out of another link."""
        parts = text.split("/")
        climbs = len(list(itertools.takewhile(lambda part: part == "..", parts)))
        depth = path.removeprefix(self._top).count("/") - 1
        if text.startswith("/") or ".." in parts[climbs:] or climbs > depth:
            raise Skip("a link that may lead out of the target")
        with self._replacing(path) as (directory, temporary):
            os.symlink(text, temporary, dir_fd=directory)

    @contextlib.contextmanager
    def writing(self, path: str, info: FileInfo, source: IO[bytes]) -> Iterator[IO[bytes]]:
        mode = (info.mode & 0o755 | 0o600) & ~self._umask
        with self._replacing(path) as (directory, temporary):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(temporary, flags, mode, dir_fd=directory), "wb") as file:
                if self._as_is:
                    os.fchmod(file.fileno(), mode)
                yield file

    def set_modified(self, path: str, file: IO[bytes], seconds: float) -> None:
        os.utime(file.fileno(), (seconds, seconds))

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[tuple[int, str]]:
        """A rename never writes through a link or a second name, and never leaves half a file."""
        self._admit(path)
        temporary = f".jail-download-{os.urandom(6).hex()}"
        with _parent(path) as (directory, name):
            try:
                yield directory, temporary
                os.rename(temporary, name, src_dir_fd=directory, dst_dir_fd=directory)
            except BaseException as error:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(temporary, dir_fd=directory)
                if isinstance(error, IsADirectoryError):
                    raise Skip("the host has a directory of that name") from None
                raise


def _state_dirs(host: Host) -> list[str]:
    return [host.resolve(path).path for path in host.state_dirs]


def upload(link: Link, source: str, target: str) -> Transfer:
    found, draft = user_paths.resolve(os.path.expanduser(source), "upload")
    host = _HostTree(top := found.path, _state_dirs(draft.host))
    info = host.info(top)
    if info.kind == "file" and (target.endswith("/") or files.is_dir(link, target)):
        target = os.path.join(target, os.path.basename(source))
    return Copy(host, JailTree(link), Bounds()).run(top, target, info)


def _refuse_unasked_merge(source: str, target: str) -> None:
    """The jail chooses what `source` is. Asked for one file, it must not get to name many."""
    is_named_as_directory = os.path.basename(source) in ("", ".", "..")
    if not is_named_as_directory and os.path.isdir(target) and os.listdir(target):
        raise IsADirectoryError(
            errno.EISDIR,
            f"{source!r} is a directory, and {target!r} is not empty; "
            f"to merge the one into the other, download {source + '/'!r}",
        )


def download(link: Link, source: str, target: str, bounds: Bounds, as_is: bool = False) -> Transfer:
    info = files.stat(link, source, follow_links=True)
    target = os.path.expanduser(target)
    if info.kind == "file" and (target.endswith("/") or os.path.isdir(target)):
        target = os.path.join(target, os.path.basename(source))
    found, draft = user_paths.resolve(target, "write")
    state_dirs, home = _state_dirs(draft.host), draft.host.resolve(draft.host.home).path
    if any(within(path, found.path) for path in (home, *state_dirs)):
        raise JailError(
            f"refusing to download into {found.path}: the jail could name your own settings there; "
            "give a directory below it"
        )
    if info.kind == "directory":
        _refuse_unasked_merge(source, found.path)
    os.makedirs(os.path.dirname(found.path), exist_ok=True)
    host = _HostTree(found.path, state_dirs, as_is)
    return Copy(JailTree(link), host, bounds).run(source, found.path, info)
