"""Keeping signal handlers out of bookkeeping, and losing no signal in a wait.

Python runs a handler between any two bytecodes of the main thread, such as just after a descriptor
was opened or a lock taken, and it may raise, as for Ctrl-C or an alarm. So each call into jail
defers the handlers, and runs them only where it waits, calls the caller back, or returns.
"""

from __future__ import annotations

import _thread
import os
import time

from jail.linux.descriptors import milliseconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    import select
    import signal
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, TypeVar

    T = TypeVar("T")
else:
    import _signal as signal  # `signal` imports enum, which `jail exec` has no time for.

_LONGEST_DELAY = 2.0  # After this many seconds, a further signal gets through anywhere.
_SLICE = 0.1
_NUMBERS = tuple(signal.valid_signals())


class deferred:
    """A block in which signals are noted, and handled at the next `allowing` or at its end."""

    active: deferred | None = None  # The outermost block of the main thread.
    thread: int
    is_open: bool  # Whether a handler may run now.
    _handlers: dict[int, Callable[[int, FrameType | None], object]]
    _is_reentry = False

    def __enter__(self) -> None:
        if block := deferred.active:  # It is open if a callback is calling us.
            self._is_reentry = block.is_open and block.thread == _thread.get_ident()
            if self._is_reentry:
                block.is_open = False
            return
        found = zip(_NUMBERS, map(signal.getsignal, _NUMBERS), strict=True)
        self._handlers = {number: handler for number, handler in found if callable(handler)}
        self._pending: dict[int, float] = {}  # With the time of each.
        self.thread, self.is_open = _thread.get_ident(), True
        try:
            for number in self._handlers:
                signal.signal(number, self._on_signal)
            if self._handlers:
                self.is_open = False
                deferred.active = self
        except ValueError:  # This is not the main thread, so it is never interrupted.
            return
        except BaseException:  # From a handler.
            self._restore()
            raise

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        since = self._pending.setdefault(number, time.monotonic())
        if self.is_open or time.monotonic() > since + _LONGEST_DELAY:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self._pending:
            was_open, self.is_open = self.is_open, False
            try:
                del self._pending[number := next(iter(self._pending))]
                self._handlers[number](number, frame)
            finally:  # The others too, even if this one has raised.
                self.deliver(frame)
            self.is_open = was_open

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)

    def __exit__(self, *_: object) -> None:
        if self._is_reentry and (block := deferred.active):
            block.is_open = True
            block.deliver()
        elif deferred.active is self:
            deferred.active = None
            try:
                self._restore()
            finally:  # Again, as a handler that was just put back may have raised.
                self._restore()
                self.deliver()


def allowing(function: Callable[[Any], T], argument: object) -> T:
    """Make a call that a signal's handler may end."""
    block = deferred.active
    if block is None or block.thread != _thread.get_ident():
        return function(argument)
    was_open, block.is_open = block.is_open, True
    try:
        block.deliver()
        return function(argument)
    finally:
        block.is_open = was_open


def wait(poll: select.poll, seconds: float | None) -> list[tuple[int, int]]:
    """In slices, since a signal that another thread takes does not end the main thread's poll."""
    until = None if seconds is None else time.monotonic() + seconds
    block = deferred.active
    if block is None or block.thread != _thread.get_ident():
        return poll.poll(milliseconds(seconds))
    while True:
        left = _SLICE if until is None else min(until - time.monotonic(), _SLICE)
        if (ready := allowing(poll.poll, milliseconds(left))) or left < _SLICE:
            return ready


def wakeup_descriptor() -> int:
    """For jail's own processes: it turns readable at each signal that has a handler.

    Python only notes a signal, and runs the handler later. Without this in the poll, one that came
    just before the poll began, or to another thread, would wait until something else ended that.
    """
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader
