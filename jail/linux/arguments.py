"""The paths that another process has passed to a system call: hostile, and perhaps stale."""

import ctypes
import os
import struct

from jail.linux import mounts
from jail.linux.libc import syscall

AT_FDCWD = 0xFFFFFF9C
_PATH_MAX = 4096


def text(pid: int, address: int) -> bytes:
    return memory(pid, address, _PATH_MAX).partition(b"\0")[0]


def memory(pid: int, address: int, size: int) -> bytes:
    """Through /proc, where a page that only userfaultfd could supply is an error, not a wait."""
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, address)
    except PermissionError:  # The process has a subordinate id, and the file is its own.
        buffer = ctypes.create_string_buffer(size)
        ours, theirs = (struct.pack("PN", at, size) for at in (ctypes.addressof(buffer), address))
        count = syscall("process_vm_readv", pid, ours, 1, theirs, 1, 0)
        return buffer.raw[:count]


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
