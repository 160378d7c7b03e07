"""The smallest event loop that the fork server and a launcher need."""

import select
from collections.abc import Callable


class Loop:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self.events = 0  # Of the descriptor being handled.
        self._handlers: dict[int, Callable[[], None]] = {}

    def __len__(self) -> int:
        return len(self._handlers)

    def watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def stays_idle(self, seconds: float) -> bool:
        """Wait for an event, without handling it. Unlike `step`, for less than a millisecond."""
        return not select.select([self._epoll], [], [], seconds)[0]

    def step(self, timeout: float | None) -> None:
        """Handle one event. Only one: a handler may close a descriptor that another is for."""
        for fd, events in self._epoll.poll(
            None if timeout is None else min(max(timeout, 0), 3600), 1
        ):
            self.events = events
            self._handlers[fd]()
