"""For `--explain` and `jail learn`: the calls that a tracer sees, and its file of failures."""

import os
from collections.abc import Iterator
from typing import NamedTuple

MAX_BYTES = 32 << 20  # The tracer notes nothing more once the file is this long.

# What each call does, and which arguments are paths. In an `at` call a directory precedes each.
Calls = dict[str, tuple[str, *tuple[int, ...]]]
_PLAIN: Calls = {
    "open": ("open", 0),
    "stat": ("read", 0),
    "lstat": ("read", 0),
    "chdir": ("read", 0),
    "access": ("access", 0),
    "execve": ("exec", 0),
    "creat": ("write", 0),
    "truncate": ("write", 0),
    "chmod": ("write", 0),
    "mkdir": ("make", 0),
    "mknod": ("make", 0),
    "link": ("make", 1),
    "symlink": ("make", 1),
    "unlink": ("remove", 0),
    "rmdir": ("remove", 0),
    "rename": ("remove", 0, 1),
}
AT_CALLS: Calls = {
    "openat": ("open", 1),
    "newfstatat": ("read", 1),
    "statx": ("read", 1),
    "faccessat": ("access", 1),
    "faccessat2": ("access", 1),
    "execveat": ("exec", 1),
    "fchmodat": ("write", 1),
    "utimensat": ("write", 1),
    "mkdirat": ("make", 1),
    "mknodat": ("make", 1),
    "linkat": ("make", 3),
    "symlinkat": ("make", 2),
    "unlinkat": ("remove", 1),
    "renameat": ("remove", 1, 3),
    "renameat2": ("remove", 1, 3),
}
CALLS = _PLAIN | AT_CALLS


class TracedCall(NamedTuple):
    action: str  # read, write, exec, make or remove.
    errno: int  # 0 for a call that succeeded on what may be the stand-in for a hidden path.
    path: str

    def encoded(self) -> bytes:
        return os.fsencode(f"{self.action} {self.errno} {self.path}\0")


def read(fd: int, start: int = 0) -> Iterator[TracedCall]:
    noted = os.pread(fd, max(os.fstat(fd).st_size - start, 0), start)
    for entry in noted.split(b"\0")[:-1]:
        action, code, path = os.fsdecode(entry).split(" ", 2)
        yield TracedCall(action, int(code), path)


def is_full(fd: int) -> bool:
    return os.fstat(fd).st_size >= MAX_BYTES
