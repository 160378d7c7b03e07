"""A thread that waits on a jail's sockets, so that nothing is loaded until one is used."""

import os
import threading
from collections.abc import Callable

from jail.linux.descriptors import poller

_TIME_TO_END = 1.0  # A handler may be stuck in the caller's own callback.


class Waiter:
    """The thread calls a descriptor's handler while it is readable, and `at_end` last of all."""

    def __init__(
        self, name: str, handlers: dict[int, Callable[[], None]], at_end: Callable[[], None]
    ) -> None:
        self._handlers, self._at_end, self._stop = handlers, at_end, os.eventfd(0)
        self._thread = threading.Thread(target=self._wait, name=name, daemon=True)
        try:
            self._thread.start()
        except BaseException:
            os.close(self._stop)
            at_end()
            raise

    def _wait(self) -> None:
        """A handler may take descriptors out of `handlers`."""
        while self._stop not in (ready := dict(poller(self._stop, *self._handlers).poll())):
            for fd in ready:
                try:
                    if handler := self._handlers.get(fd):
                        handler()
                except Exception as error:  # As when the caller has no descriptor left.
                    _report(error)
        os.close(self._stop)
        self._at_end()

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        if self._thread is not threading.current_thread():  # The collector can run us there.
            self._thread.join(_TIME_TO_END)


def _report(error: Exception) -> None:
    import logging
    import time

    logging.getLogger("jail").warning("jail: its network failed: %r", error)
    time.sleep(0.5)  # The descriptor is still readable.
