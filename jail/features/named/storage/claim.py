"""The lock file that says who owns a name. names.py describes it."""

import contextlib
import fcntl
import os
import struct
import time

from jail.features.named.storage import names
from jail.linux.descriptors import closing

_FLOCK = "hhqqi4x"  # struct flock: type, whence, start, length, pid.
_WHOLE_FILE = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_PATIENCE = 5.0


def holder(lock: int) -> int | None:
    """The owner's pid, which is 0 if it is outside our pid namespace."""
    kind, _, _, _, pid = struct.unpack(_FLOCK, fcntl.fcntl(lock, fcntl.F_GETLK, _WHOLE_FILE))
    return None if kind == fcntl.F_UNLCK or pid < 0 else int(pid)


def is_held(name: str) -> bool:
    """Never call this in the name's owner: closing the file would release its lock."""
    with contextlib.suppress(FileNotFoundError), open(names.lock_path(name), "rb") as lock:
        return holder(lock.fileno()) is not None
    return False


def clear_stale(name: str) -> None:
    """Remove the files of an owner that was killed.

    An open file description's lock has no pid. So another `stop` never takes this process for the
    owner and ends it, and a `start` knows to wait.
    """
    with contextlib.suppress(FileNotFoundError, BlockingIOError):
        path = names.lock_path(name)
        with closing(os.open(path, os.O_RDWR | os.O_NOFOLLOW)) as lock:
            fcntl.fcntl(lock, fcntl.F_OFD_SETLK, _WHOLE_FILE)
            if os.fstat(lock).st_nlink:
                _remove_socket(path)
                os.unlink(path)


def _remove_socket(lock_path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(lock_path.removesuffix(".lock") + ".sock")


class Claim:
    """A name, held until `release` or this process's death. Raises BlockingIOError if taken."""

    def __init__(self, name: str) -> None:
        self._path = names.lock_path(name)
        os.makedirs(names.directory(), 0o700, exist_ok=True)
        deadline = time.monotonic() + _PATIENCE
        while not self._lock():
            if time.monotonic() > deadline:
                raise TimeoutError(f"a suspended `jail stop` has locked {self._path}")
            time.sleep(0.005)
        os.ftruncate(self._fd, 0)  # A killed owner left its id and its socket.
        _remove_socket(self._path)

    def _lock(self) -> bool:
        """False if the file is being removed, or was removed while we were locking it."""
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        is_ours = False
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.fstat(self._fd).st_nlink > 0
        except BlockingIOError:
            if holder(self._fd) is not None:
                raise
        finally:
            if not is_ours:
                os.close(self._fd)
        return is_ours

    def write_id(self, jail_id: str) -> None:
        os.pwrite(self._fd, jail_id.encode(), 0)

    def release(self) -> None:
        _remove_socket(self._path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        os.close(self._fd)
