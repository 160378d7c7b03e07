"""Noting the path of each file call, which then goes ahead under the usual rules.

What is read from a command's memory is hostile and can be stale. It decides nothing here.
"""

import contextlib
import os

from jail.linux.seccomp import Notification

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
_AT: Calls = {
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
CALLS = _PLAIN | _AT
_AT_FDCWD = 0xFFFFFF9C
_MOST_BYTES = 32 << 20


class Tracer:
    """Appends `action, whether the jail has the path, whether it has the parent, path, NUL`."""

    def __init__(self, sink: int) -> None:
        self.sink, self._seen, self._room = sink, set[bytes](), _MOST_BYTES

    def note(self, name: str, call: Notification) -> bool:
        """Returns whether it is a file call."""
        if name not in CALLS:
            return False
        action, *positions = CALLS[name]
        following = call.arguments[positions[0] + 1]
        if action == "open":
            action = "write" if following & (os.O_ACCMODE | os.O_TRUNC) else "read"
        elif action == "access":
            action = "exec" if following & os.X_OK else "read"
        for position in positions:
            with contextlib.suppress(OSError, OverflowError):
                directory = call.arguments[position - 1] & 0xFFFFFFFF if name in _AT else _AT_FDCWD
                if path := _path(call.pid, call.arguments[position], directory):
                    self._write(action.encode(), path, b"/proc/%d/root" % call.pid)
        return True

    def _write(self, action: bytes, path: bytes, root: bytes) -> None:
        if (key := action + path) not in self._seen and self._room > 0:
            self._seen.add(key)
            self._room -= len(key) + 100
            there, parent = os.path.lexists(root + path), os.path.dirname(path.rstrip(b"/"))
            os.write(
                self.sink, b"%s %d %d %s\0" % (action, there, os.path.lexists(root + parent), path)
            )


def _path(pid: int, address: int, directory: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        path = os.pread(memory.fileno(), 4096, address).partition(b"\0")[0]
    if not path or path.startswith(b"/"):
        return path
    start = b"cwd" if directory == _AT_FDCWD else b"fd/%d" % directory
    return os.path.join(os.readlink(b"/proc/%d/%s" % (pid, start)), path)
