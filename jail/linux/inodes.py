"""Telling a directory from a later one that reuses its inode number."""

import fcntl
import os

_FS_IOC_GETVERSION = 0x80087601  # On x86-64 and on arm64.


def directory_identity(path: str) -> str | None:
    """A name that follows the directory through renames. None where the filesystem has none.

    ext4, XFS and btrfs give each use of an inode a generation number. tmpfs and NFS do not tell it.
    """
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        generation = fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))
        if not any(generation):  # Tools that build filesystem images leave it at zero.
            return None
        return f"{os.fstatvfs(fd).f_fsid:x}-{os.fstat(fd).st_ino:x}-{generation.hex()}"
    except OSError:
        return None
    finally:
        os.close(fd)
