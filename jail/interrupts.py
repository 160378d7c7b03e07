"""Keeping Ctrl-C out of bookkeeping.

Python raises KeyboardInterrupt between any two bytecodes of the main thread, such as just after
a descriptor was opened or a lock taken. So each call into jail defers the interrupt, and lets it
through only where it waits, or when it returns.
"""

from __future__ import annotations

import _thread
import time

from jail.linux.descriptors import milliseconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    import select
    import signal
    from collections.abc import Callable
    from types import FrameType
else:
    import _signal as signal  # `signal` imports enum, which `jail exec` has no time for.

_LONGEST_DELAY = 2.0  # After this many seconds, a further interrupt gets through anywhere.


class deferred:
    """A block in which SIGINT is noted, and handled at the next `wait` or at the block's end."""

    active: deferred | None = None  # The outermost block of the main thread.

    def __enter__(self) -> None:
        handler = signal.getsignal(signal.SIGINT)
        if deferred.active is not None or not callable(handler):
            return
        self._handler: Callable[[int, FrameType | None], object] = handler
        self._pending_since: float | None = None
        self.thread, self.waiting = _thread.get_ident(), False
        try:
            signal.signal(signal.SIGINT, self._on_signal)
        except ValueError:  # This is not the main thread, so it is never interrupted.
            return
        deferred.active = self

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._pending_since is None:
            self._pending_since = time.monotonic()
        if self.waiting or time.monotonic() > self._pending_since + _LONGEST_DELAY:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self._pending_since is not None:
            waiting, self.waiting, self._pending_since = self.waiting, False, None
            self._handler(signal.SIGINT, frame)  # The usual one raises KeyboardInterrupt.
            self.waiting = waiting

    def __exit__(self, *_: object) -> None:
        if deferred.active is self:
            deferred.active = None
            if signal.getsignal(signal.SIGINT) == self._on_signal:
                signal.signal(signal.SIGINT, self._handler)
            self.deliver()


def wait(poll: select.poll, seconds: float | None) -> list[tuple[int, int]]:
    """`poll.poll`, which an interrupt may end."""
    block = deferred.active
    if block is None or block.thread != _thread.get_ident():
        return poll.poll(milliseconds(seconds))
    block.waiting = True
    try:
        block.deliver()
        return poll.poll(milliseconds(seconds))
    finally:
        block.waiting = False
