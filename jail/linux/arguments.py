"""The paths that another process has passed to a system call: hostile, and perhaps stale."""

import os

from jail.linux import mounts

AT_FDCWD = 0xFFFFFF9C
_PATH_MAX = 4096


def text(pid: int, address: int) -> bytes:
    """Through /proc, where a page that only userfaultfd could supply is an error, not a wait."""
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0]


def link_to(directory: int) -> str:
    """The name in /proc/PID of the directory that an `at` call was given."""
    return "cwd" if directory == AT_FDCWD else f"fd/{directory}"


def absolute(pid: int, directory: int, path: bytes) -> bytes:
    if path.startswith(b"/"):
        return path
    return os.path.join(os.readlink(os.fsencode(f"/proc/{pid}/{link_to(directory)}")), path)


def error_as_directory(pid: int, path: bytes) -> int | None:
    """Asks only the kernel's cache, since a lookup can wait for a lock that a command holds."""
    root = os.open(f"/proc/{pid}/root", os.O_PATH)
    try:
        os.close(mounts.open_directory_in(root, path, cached=True))
    except OSError as error:
        return error.errno
    finally:
        os.close(root)
    return None
