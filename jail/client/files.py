"""The file methods. The owner has the path opened inside the jail; only the bytes move here."""

import errno
import itertools
import os
from typing import Literal

from jail import interrupts
from jail.client.link import Link
from jail.errors import denied
from jail.linux import status
from jail.protocol.client import OpenFile
from jail.reasons import Reason

MAX_READ = 16 << 20
MAX_ENTRIES = 100_000


def _open(link: Link, path: str, purpose: Literal["read", "write", "list"], size: int = 0) -> int:
    return link.request(OpenFile(path, purpose, size, status.umask()))[1][0]


def read(link: Link, path: str, max_size: int) -> bytes:
    with interrupts.deferred(), open(_open(link, path, "read"), "rb") as file:
        data = bytearray()
        while len(data) <= max_size and (chunk := file.read(1 << 20)):
            data += chunk
    if len(data) > max_size:
        raise denied(
            f"cannot read {path}: larger than max_size, {max_size} bytes", Reason.TOO_LARGE
        )
    return bytes(data)


def write(link: Link, path: str, data: memoryview) -> None:
    with interrupts.deferred(), open(_open(link, path, "write", len(data)), "wb") as file:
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
        fd = _open(link, path, "list")
        try:
            with os.scandir(fd) as entries:
                for entry in itertools.islice(entries, MAX_ENTRIES + 1):
                    marked = mark_directories and entry.is_dir(follow_symlinks=False)
                    names.append(f"{entry.name}/" if marked else entry.name)
        finally:
            os.close(fd)
    if len(names) > MAX_ENTRIES:
        raise denied(f"cannot list {path}: more than {MAX_ENTRIES} entries", Reason.TOO_LARGE)
    return sorted(names)
