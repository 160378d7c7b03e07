"""The lock file that says who owns a name. names.py describes it."""

import contextlib
import fcntl
import os
import struct

from jail.protocol import names

_FLOCK = "hhqqi4x"  # struct flock: type, whence, start, length, pid.


def holder(lock: int) -> int | None:
    """The pid that has the lock, which is 0 if that is outside our pid namespace."""
    wanted = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    kind, _, _, _, pid = struct.unpack(_FLOCK, fcntl.fcntl(lock, fcntl.F_GETLK, wanted))
    return None if kind == fcntl.F_UNLCK else int(pid)


class Claim:
    """A name, held until `release` or this process's death. Raises BlockingIOError if taken."""

    def __init__(self, name: str) -> None:
        self._path = names.lock_path(name)
        os.makedirs(names.directory(), 0o700, exist_ok=True)
        while not self._lock():
            continue
        self._remove_socket()  # A killed owner's.

    def _lock(self) -> bool:
        """False if the last owner removed the file while we were locking it."""
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            os.close(self._fd)
            raise
        if os.fstat(self._fd).st_nlink == 0:
            os.close(self._fd)
            return False
        return True

    def write_id(self, jail_id: str) -> None:
        os.ftruncate(self._fd, 0)
        os.pwrite(self._fd, jail_id.encode(), 0)

    def _remove_socket(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path.removesuffix(".lock") + ".sock")

    def release(self) -> None:
        self._remove_socket()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        os.close(self._fd)
