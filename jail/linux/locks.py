"""flock(2), with a bounded wait."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator

_PAUSE, _ATTEMPTS = 0.005, 2000


def try_acquire(fd: int, operation: int) -> bool:
    try:
        fcntl.flock(fd, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def release(fd: int) -> None:
    """Closing alone would leave it locked if a forked child has a copy of the descriptor."""
    fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)


@contextlib.contextmanager
def directory(path: str) -> Iterator[None]:
    """Make a private directory if need be, and hold its lock. Raises TimeoutError after 10 s."""
    os.makedirs(path, 0o700, exist_ok=True)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for _ in range(_ATTEMPTS):
            if try_acquire(fd, fcntl.LOCK_EX):
                break
            time.sleep(_PAUSE)
        else:
            raise TimeoutError(
                errno.ETIMEDOUT, f"another process, perhaps a stopped one, keeps {path} locked"
            )
        yield
    finally:
        release(fd)
