"""The file in which a jail's tracer notes failed file calls, for `--explain` and `jail learn`."""

import os
from collections.abc import Iterator
from typing import NamedTuple

MAX_BYTES = 32 << 20  # The tracer notes nothing more once the file is this long.


class FileCall(NamedTuple):
    action: str  # read, write, exec, make or remove.
    errno: int  # 0 for a call that succeeded on what may be the stand-in for a hidden path.
    path: str

    def encoded(self) -> bytes:
        return os.fsencode(f"{self.action} {self.errno} {self.path}\0")


def read(fd: int, start: int = 0) -> Iterator[FileCall]:
    noted = os.pread(fd, max(os.fstat(fd).st_size - start, 0), start)
    for entry in noted.split(b"\0")[:-1]:
        action, code, path = os.fsdecode(entry).split(" ", 2)
        yield FileCall(action, int(code), path)


def is_full(fd: int) -> bool:
    return os.fstat(fd).st_size >= MAX_BYTES
