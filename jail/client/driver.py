"""The one loop that waits for a command, for every interface: blocking, asyncio and terminal."""

from __future__ import annotations

import os
import time

from jail import interrupts
from jail.linux.descriptors import poller, readable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from jail.client.link import Command


class Cancellation:
    """Lets one thread end a call that another is waiting in. It can serve many calls at once."""

    _ends: tuple[int, ...] = ()

    def __init__(self) -> None:
        self._cancelled = False
        self._ends = os.pipe()
        self._followers: set[Cancellation] = set()  # Cancelled with this one.

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        if not self._cancelled:
            self._cancelled = True
            os.write(self._ends[1], b"\0")
            for follower in self._followers.copy():
                follower.cancel()

    def _add_follower(self, follower: Cancellation) -> None:
        self._followers.add(follower)
        if self._cancelled:
            follower.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it was cancelled in time."""
        return readable(self.fileno(), timeout)

    def fileno(self) -> int:
        """A descriptor that is readable once this is cancelled."""
        return self._ends[0]

    def __del__(self, close: object = os.close) -> None:  # `os` may be gone at exit.
        for fd in self._ends:
            close(fd)  # type: ignore[operator]


class Pump:
    """Other descriptors to serve while waiting."""

    def __init__(self) -> None:
        self.waiting: dict[int, int] = {}  # Each with its poll events.

    def on_ready(self, fd: int) -> None:
        """It may take `fd` out of `waiting`."""
        raise NotImplementedError


def drive(
    command: Command,
    pump: Pump | None = None,
    *,
    timeout: float | None = None,
    cancel: Cancellation | None = None,
    until_started: bool = False,
) -> bool:
    """Wait for the command to end. Returns False if `timeout` or `cancel` came first."""
    give_up_at = None if timeout is None else time.monotonic() + timeout
    if command.ended:
        return True
    channel = command.channel.fileno()
    poll = poller(channel, cancel)
    if pump:
        for fd, events in pump.waiting.items():
            poll.register(fd, events)
    while True:
        seconds = command.check_deadline()
        if command.ended or (until_started and command.started):
            return True
        if give_up_at is not None:
            left = give_up_at - time.monotonic()
            seconds = left if seconds is None else min(seconds, left)
        ready = interrupts.wait(poll, seconds)
        for fd, _ in ready:
            if fd == channel:
                command.receive()
            elif pump and fd in pump.waiting:
                pump.on_ready(fd)
                if fd not in pump.waiting:
                    poll.unregister(fd)
        out_of_time = give_up_at is not None and time.monotonic() >= give_up_at
        # A message that has come is read first, so that a finished command is seen as finished.
        if (out_of_time or (cancel and cancel.cancelled)) and channel not in dict(ready):
            return command.ended
