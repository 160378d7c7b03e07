"""The file methods. The owner has the path opened inside the jail; only the bytes move here."""

import errno
import itertools
import os
from collections.abc import Sequence
from stat import S_ISDIR
from typing import TYPE_CHECKING, Any, Literal

from jail import interrupts
from jail.client.link import Link
from jail.errors import denied
from jail.linux import proc
from jail.linux.descriptors import closing
from jail.protocol.client import FileCall, OpenFile, Value
from jail.protocol.message import Message
from jail.reasons import Reason
from jail.result import FileInfo

MAX_READ = 16 << 20
MAX_ENTRIES = 100_000

if TYPE_CHECKING:
    from jail.protocol.client import FileCallName


class AsUser(Link):
    """A link whose file calls are made as one of the image's users."""

    def __init__(self, link: Link, user: str | None) -> None:
        self._link, self._user = link, user

    def request(self, request: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
        if isinstance(request, OpenFile | FileCall):
            request = request.replace(user=self._user)
        return self._link.request(request, fds)


def open_file(
    link: Link, path: str, purpose: Literal["read", "write", "list"], size: int = 0
) -> int:
    return link.request(OpenFile(path, purpose, size, proc.umask()))[1][0]


def read(link: Link, path: str, max_size: int) -> bytes:
    with interrupts.deferred(), open(open_file(link, path, "read"), "rb") as file:
        data = bytearray()
        while len(data) <= max_size and (chunk := file.read(1 << 20)):
            data += chunk
    if len(data) > max_size:
        raise denied(
            f"cannot read {path}: larger than max_size, {max_size} bytes", Reason.TOO_LARGE
        )
    return bytes(data)


def write(link: Link, path: str, data: memoryview, mode: int | None = None) -> None:
    with interrupts.deferred(), open(open_file(link, path, "write", len(data)), "wb") as file:
        if mode is not None:  # First, so that a secret is never open to others.
            call(link, "chmod", path, f"{mode:o}")
        before = os.fstat(file.fileno()).st_size
        try:
            if data:  # Claim the space first, so that a full disk leaves the old content whole.
                os.posix_fallocate(file.fileno(), 0, len(data))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                file.truncate(before)
                raise
        file.write(data)
        file.truncate()


def list_names(link: Link, path: str, mark_directories: bool) -> list[str]:
    names = []
    with interrupts.deferred():
        fd = open_file(link, path, "list")
        with closing(fd), os.scandir(fd) as entries:
            for entry in itertools.islice(entries, MAX_ENTRIES + 1):
                marked = mark_directories and entry.is_dir(follow_symlinks=False)
                names.append(f"{entry.name}/" if marked else entry.name)
    if len(names) > MAX_ENTRIES:
        raise denied(f"cannot list {path}: more than {MAX_ENTRIES} entries", Reason.TOO_LARGE)
    return sorted(names)


def call(link: Link, name: "FileCallName", path: str, other: str = "") -> Any:
    return link.ask(FileCall(name, path, other, proc.umask()), Value).value


def stat(link: Link, path: str, follow_links: bool) -> FileInfo:
    return FileInfo._of(*call(link, "stat" if follow_links else "lstat", path))


def mode(link: Link, path: str) -> int | None:
    """None if the jail has nothing there. That is no refusal, so it raises no alert."""
    found: int | None = call(link, "mode", path)
    return found


def is_dir(link: Link, path: str) -> bool:
    return S_ISDIR(mode(link, path) or 0)


def make_dir(link: Link, path: str, parents: bool, exist_ok: bool) -> None:
    try:
        call(link, "makedirs" if parents else "mkdir", path)
    except FileExistsError:
        if not (exist_ok and is_dir(link, path)):
            raise


def remove(link: Link, path: str, recursive: bool) -> None:
    """One call for each entry, so that the launcher is never busy for long."""
    path = path.rstrip("/") or "/"  # With the slash, a link to a directory would be followed.
    if os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EINVAL, "cannot remove /, . or ..", path)
    if stat(link, path, follow_links=False).kind != "directory":
        call(link, "unlink", path)
        return
    directories = [path]
    for directory in directories if recursive else ():  # The list grows as we go.
        for name in list_names(link, directory, mark_directories=True):
            if name.endswith("/"):
                directories.append(f"{directory}/{name[:-1]}")
            else:
                call(link, "unlink", f"{directory}/{name}")
    for directory in reversed(directories):
        call(link, "rmdir", directory)
