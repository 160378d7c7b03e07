"""Telling a directory from a later one with its inode number, and one change from the next."""

import contextlib
import ctypes
import fcntl
import os
import struct
import time

from jail.linux.descriptors import closing
from jail.linux.libc import syscall

_FS_IOC_GETVERSION = 0x80087601  # On x86-64 and on arm64.
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, _BTIME_OFFSET = -100, 0x100, 0x800, 80
_CLOCK_REALTIME_COARSE = 5
TICK_NS = 11_000_000  # The kernel's clock for file times moves at least this often.


def file_time() -> int:
    """The earliest time that a file can get from now on. That clock lags by up to a tick."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def wait_out_tick(time_ns: int) -> bool:
    """Sleep while another change could leave a file this same time. Returns whether it slept."""
    is_fresh = abs(time.time_ns() - time_ns) < TICK_NS
    if is_fresh:
        time.sleep(TICK_NS / 1e9)
    return is_fresh


def birth(path: str) -> str:
    """A directory's inode number and, where the filesystem keeps it, its time of creation.

    Both last through a rename and a reboot, and no process can set them. See statx(2).
    Without that time, a new directory can pass for a deleted one whose inode it has taken.
    """
    inode, born = os.stat(path).st_ino, birth_time(path, follow_symlinks=True)
    return str(inode) if born is None else f"{inode}-{born // 10**9}.{born % 10**9:09}"


def birth_time(path: str, *, follow_symlinks: bool) -> int | None:
    """In nanoseconds, where the filesystem keeps it."""
    found = ctypes.create_string_buffer(256)
    flags, address = 0 if follow_symlinks else _AT_SYMLINK_NOFOLLOW, ctypes.addressof(found)
    with contextlib.suppress(OSError):  # Then `found` stays empty.
        syscall("statx", _AT_FDCWD, os.fsencode(path), flags, _STATX_BTIME, address)
    if not struct.unpack_from("I", found)[0] & _STATX_BTIME:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", found, _BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds)


def directory_identity(path: str) -> str | None:
    """A name that follows the directory through renames. None where the filesystem has none.

    ext4, XFS and btrfs give each use of an inode a generation number. tmpfs and NFS do not tell it.
    """
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    with contextlib.suppress(OSError), closing(os.open(path, flags)) as fd:
        generation = fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))
        if any(generation):  # Tools that build filesystem images leave it at zero.
            return f"{os.fstatvfs(fd).f_fsid:x}-{os.fstat(fd).st_ino:x}-{generation.hex()}"
    return None
