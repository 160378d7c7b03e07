"""The smallest event loop that the fork server and a launcher need."""

import os
import select
import signal
from collections.abc import Callable

from jail.linux.calls import pidfd_open


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self.events = 0  # Of the descriptor being handled.
        self._handlers: dict[int, Callable[[], object]] = {}
        self.children: set[int] = set()  # Those that `watch_child` is to reap.

    def __len__(self) -> int:
        return len(self._handlers)

    def watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handler

    def watch_child(self, pid: int, on_exit: Callable[[int], None] = lambda _: None) -> None:
        """Reap it once it has exited, and pass its wait status to `on_exit`."""
        try:
            pidfd = pidfd_open(pid)
        except OSError:  # Out of descriptors. No child may run unwatched.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            raise

        def reap() -> None:
            self.forget(pidfd)
            os.close(pidfd)
            self.children.remove(pid)
            on_exit(os.waitpid(pid, os.WNOHANG)[1])

        self.children.add(pid)
        self.watch(pidfd, reap)

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def stays_idle(self, seconds: float) -> bool:
        """Wait for an event, without handling it. Unlike `step`, for less than a millisecond."""
        return not select.select([self._epoll], [], [], seconds)[0]

    def step(self, timeout: float | None) -> None:
        """Handle one event. Only one: a handler may close a descriptor that another is for."""
        seconds = None if timeout is None else min(max(timeout, 0), 3600)
        for fd, events in self._epoll.poll(seconds, 1):
            self.events = events
            self._handlers[fd]()
