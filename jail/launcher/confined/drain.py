"""Discarding what a server writes after its command has ended, so that it gets no SIGPIPE."""

import functools
import os

from jail.linux.loop import Loop

_MOST = 64


class Drainer:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._fds = loop, list[int]()

    def add(self, fds: list[int]) -> None:
        for fd in fds:
            os.set_blocking(fd, False)  # A command could empty its own pipe before we read it.
            self._fds.append(fd)
            self._loop.watch(fd, functools.partial(self._discard, fd))
        while len(self._fds) > _MOST:
            self._close(self._fds[0])

    def _discard(self, fd: int) -> None:
        try:
            ended = not os.read(fd, 65536)
        except BlockingIOError:
            return
        except OSError:  # A pty ends in EIO.
            ended = True
        if ended:
            self._close(fd)

    def _close(self, fd: int) -> None:
        self._fds.remove(fd)
        self._loop.forget(fd)
        os.close(fd)
