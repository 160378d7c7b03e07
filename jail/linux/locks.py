"""flock(2), with a bounded wait; and threads' locks in forked workers."""

import errno
import fcntl
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from jail.linux.opener import Opener

_PAUSE, _ATTEMPTS = 0.005, 2000


def try_acquire(fd: int, operation: int) -> bool:
    try:
        fcntl.flock(fd, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unless_forked(
    opener: Opener, lock: AbstractContextManager[object]
) -> AbstractContextManager[object]:
    """A forked worker does without a thread lock, as it may have been born with it held."""
    return lock if opener.is_this_process else nullcontext()


class Lock:
    """A file or directory, held open for its lock until `release` or the last reference goes."""

    fd = -1

    def __init__(self, path: str, flags: int = 0) -> None:
        self.fd, self._opener = os.open(path, os.O_RDONLY | flags), Opener()
        self._path = path

    def take(self, operation: int = fcntl.LOCK_EX) -> bool:
        return try_acquire(self.fd, operation)

    def wait(self, operation: int = fcntl.LOCK_EX) -> Self:
        """Raises TimeoutError after 10 s."""
        for _ in range(_ATTEMPTS):
            if self.take(operation):
                return self
            time.sleep(_PAUSE)
        problem = f"another process, perhaps a stopped one, keeps {self._path} locked"
        raise TimeoutError(errno.ETIMEDOUT, problem)

    def release(self) -> None:
        """Closing alone would leave it locked if a forked worker has a copy of the descriptor."""
        if self.fd >= 0 and self._opener.is_this_process:
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        self.close()

    def close(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit.
        """It stays locked for as long as another process has a copy."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            close(fd)

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def directory(path: str) -> Lock:
    """Make a private directory if need be, and wait for its lock."""
    os.makedirs(path, 0o700, exist_ok=True)
    return Lock(path, os.O_DIRECTORY).wait()
