"""Small things done to file descriptors. `jail exec` imports this, so it imports little."""

from __future__ import annotations

import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from _typeshed import FileDescriptorLike

_LONGEST_POLL = 1_000_000.0  # Seconds. More would overflow poll's milliseconds.


def milliseconds(seconds: float | None) -> float | None:
    """A timeout as `poll` takes it."""
    return None if seconds is None else min(max(seconds, 0), _LONGEST_POLL) * 1000


def poller(*fds: FileDescriptorLike | None, events: int = select.POLLIN) -> select.poll:
    """A poll for those that are not None. It reports an error or a hangup whatever the `events`."""
    poll = select.poll()
    for fd in fds:
        if fd is not None:
            poll.register(fd, events)
    return poll


def readable(fd: FileDescriptorLike, timeout: float | None) -> bool:
    return bool(poller(fd).poll(milliseconds(timeout)))


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:
            poller(fd, events=select.POLLOUT).poll()


class closing:
    """A block at whose end the descriptor is closed. A class, as contextlib is slow to import."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def close_others(keep: Iterable[int]) -> None:
    """Close every descriptor above 2 but these."""
    from jail.linux.calls import close_range

    first = 3
    for fd in sorted(fd for fd in keep if fd >= first):
        if first < fd:
            close_range(first, fd - 1)
        first = fd + 1
    close_range(first)
