"""Work that a part repeats in the background while a jail is in use."""

import contextlib
import threading
import time
from collections.abc import Callable

from jail.linux.opener import Opener

_REST = 20  # At the least, in multiples of the time that the work takes.


class Ticker:
    """It works `first` seconds after a use, and then `every` so often until no command runs."""

    def __init__(self, name: str, work: Callable[[], None], first: float, every: float) -> None:
        self._name, self._work, self._first, self._every = name, work, first, every
        self._changed, self._opener = threading.Condition(), Opener()
        self._running, self._is_due, self._is_closed = 0, False, False
        self._thread: threading.Thread | None = None

    def note_use(self, commands: int = 0) -> None:
        """`commands` is 1 when one begins, and -1 when one ends."""
        if not self._opener.is_this_process:  # A forked worker has no thread of ours.
            return
        with self._changed:
            self._running, self._is_due = self._running + commands, True
            if self._thread is None and not self._is_closed:
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                with contextlib.suppress(RuntimeError):  # No thread can be had. The work can wait.
                    self._thread.start()

    def _run(self) -> None:
        pause = self._first
        while self._wait(pause):
            began = time.monotonic()
            self._work()
            pause = max(self._every, (time.monotonic() - began) * _REST)

    def _wait(self, seconds: float) -> bool:
        """False if there is nothing more to do. The thread then ends."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed, seconds)
            goes_on = (self._is_due or self._running > 0) and not self._is_closed
            self._is_due = False
            if not goes_on:
                self._thread = None
            return goes_on

    def close(self) -> None:
        with self._changed:
            self._is_closed, thread = True, self._thread
            self._changed.notify()
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()
