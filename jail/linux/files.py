"""File calls that `os` lacks: see renameat2(2), statfs(2), and "Leases" in fcntl(2)."""

import ctypes
import fcntl
import os
import signal

from jail.linux.libc import syscall

RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
# NFS, CIFS and SMB2 also refuse a lease whenever the server has not delegated the file.
_REMOTE = (0x6969, 0xFF534D42, 0xFE534D42)
_TMPFS = 0x01021994
_AT_EMPTY_PATH = 0x1000


def renameat2(old_dir: int, old: str, new_dir: int, new: str, flags: int) -> None:
    syscall("renameat2", old_dir, os.fsencode(old), new_dir, os.fsencode(new), flags, about=new)


def _filesystem(fd: int) -> int:
    statfs = (ctypes.c_long * 32)()
    syscall("fstatfs", fd, ctypes.addressof(statfs))
    return int(statfs[0])


def is_on_tmpfs(fd: int) -> bool:
    return _filesystem(fd) == _TMPFS


def has_writer(fd: int) -> bool:
    """Whether any process has the file open for writing. False where the kernel will not say."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # A broken lease's SIGIO would kill us.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return _filesystem(fd) not in _REMOTE
    except OSError:
        return False
    return False


def change_owner(fd: int, uid: int, gid: int) -> None:
    """Unlike fchown, it takes an O_PATH descriptor, also of a link."""
    syscall("fchownat", fd, b"", uid, gid, _AT_EMPTY_PATH)
