"""The next jail for a caller that repeats one `jail.run`, built while that caller does other work.

Only a jail that can wait without a trace is built ahead: see `Part.can_wait`.
"""

import atexit
import contextlib
import os
import select
import threading
import time

from jail.errors import JailError
from jail.linux.descriptors import poller
from jail.owner import forkserver
from jail.owner.owner import Owner
from jail.policy.options import Hooks, Request

IDLE_SECONDS = 3.0


class _Spare:
    """A thread builds it, and ends it if nobody has taken it in time. It closes `used` first."""

    def __init__(self, asked: Request, used: Owner) -> None:
        self.asked, self._identity = asked, forkserver.identity()
        self._built, self._wanted = threading.Event(), threading.Event()
        self._owners: list[Owner] = []  # Whoever pops the one has it.
        self._mounts = open("/proc/self/mountinfo", "rb", buffering=0)  # noqa: SIM115
        self._thread = threading.Thread(target=self._keep, args=[used], name="jail-next")
        self._thread.daemon = True
        self._thread.start()

    def _keep(self, used: Owner) -> None:
        try:
            with contextlib.suppress(JailError):  # The next call meets the same error itself.
                used.close(wait=False)
                unused = self.asked._replace(hooks=Hooks(is_unused=True))
                self._owners.append(owner := Owner(unused, used.prepared))
                owner.warm_up()
        finally:
            self._built.set()
        if not self._wanted.wait(IDLE_SECONDS):
            self.end()

    def _claim(self) -> Owner | None:
        self._built.wait()
        self._wanted.set()
        with contextlib.suppress(IndexError):
            return self._owners.pop()
        return None

    def take(self, asked: Request) -> Owner | None:
        """None unless it is what a jail that was built now would be."""
        if (owner := self._claim()) is None:
            self._mounts.close()
            return None
        with contextlib.ExitStack() as unless_taken, self._mounts:
            unless_taken.callback(owner.close, wait=False)
            has_new_mounts = poller(self._mounts, events=select.POLLPRI).poll(0)
            if has_new_mounts or self._identity != forkserver.identity() or not owner.is_as_new():
                return None
            owner.hand_over(asked)
            unless_taken.pop_all()
        return owner

    def end(self) -> None:
        if owner := self._claim():
            with self._mounts:
                owner.close(wait=False)


_spares: list[_Spare] = []  # One at most, but for a moment when threads race.
_last: tuple[Request | None, float] = None, 0.0


def _without_hooks(asked: Request) -> Request:
    """Labels and callbacks can be given to a jail that is already built."""
    return asked._replace(hooks=Hooks())


def open_jail(asked: Request) -> Owner:
    with contextlib.suppress(IndexError):
        spare = _spares.pop()
        if spare.asked != _without_hooks(asked):
            spare.end()
        elif owner := spare.take(asked):
            return owner
    return Owner(asked)


def close_jail(owner: Owner) -> None:
    """A single call has nothing built, as most scripts make no second."""
    global _last
    asked, (before, at), now = _without_hooks(owner.asked), _last, time.monotonic()
    _last = asked, now
    is_repeated = asked == before and owner.began < at + IDLE_SECONDS
    # In a vacated jail nothing of the command's is left, so the caller need not wait for its end.
    if is_repeated and owner.can_wait and owner.launcher.is_vacated and not _spares:
        with contextlib.suppress(OSError, RuntimeError):  # No descriptor or thread is left.
            _spares.append(_Spare(asked, owner))
            return
    owner.close(wait=False)


@atexit.register
def end() -> None:
    while _spares:
        _spares.pop().end()


os.register_at_fork(after_in_child=_spares.clear)
