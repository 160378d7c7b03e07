"""The next jail for a caller that repeats one `jail.run`, built while that caller does other work.

Only a jail that can wait without a trace is built ahead: see `Part.can_wait`.
"""

import atexit
import contextlib
import os
import threading
import time

from jail.api.spare import Spare
from jail.errors import JailError
from jail.owner.owner import Owner
from jail.policy.options import Hooks, Request

IDLE_SECONDS = 3.0


class _Next:
    """A thread builds it, and ends it if nobody has taken it in time. It closes `used` first."""

    def __init__(self, asked: Request, used: Owner) -> None:
        self.asked = asked
        self._built, self._wanted = threading.Event(), threading.Event()
        self._spare: list[Spare] = []  # Whoever pops the one has it.
        self._thread = threading.Thread(target=self._keep, args=[used], name="jail-next")
        self._thread.daemon = True
        self._thread.start()

    def _keep(self, used: Owner) -> None:
        try:
            with contextlib.suppress(JailError):  # The next call meets the same error itself.
                used.close(wait=False)
                unused = self.asked._replace(hooks=Hooks(is_unused=True))
                self._spare.append(Spare(lambda: Owner(unused, used.prepared)))
        finally:
            self._built.set()
        if not self._wanted.wait(IDLE_SECONDS):
            self.end()

    def _claim(self) -> Spare | None:
        self._built.wait()
        self._wanted.set()
        with contextlib.suppress(IndexError):
            return self._spare.pop()
        return None

    def take(self, asked: Request) -> Owner | None:
        """None unless it is what a jail that was built now would be."""
        if (spare := self._claim()) is None:
            return None
        with contextlib.ExitStack() as unless_taken:
            unless_taken.callback(lambda: spare.release().close(wait=False))
            if not (spare.is_current() and spare.owner.has_no_news()):
                return None
            spare.owner.hand_over(asked)
            unless_taken.pop_all()
        return spare.release()

    def end(self) -> None:
        if spare := self._claim():
            spare.release().close(wait=False)


_waiting: list[_Next] = []  # One at most, but for a moment when threads race.
_last: tuple[Request | None, float] = None, 0.0


def _without_hooks(asked: Request) -> Request:
    """Labels and callbacks can be given to a jail that is already built."""
    return asked._replace(hooks=Hooks())


def open_jail(asked: Request) -> Owner:
    with contextlib.suppress(IndexError):
        waiting = _waiting.pop()
        if waiting.asked != _without_hooks(asked):
            waiting.end()
        elif owner := waiting.take(asked):
            return owner
    return Owner(asked)


def close_jail(owner: Owner) -> None:
    """A single call has nothing built, as most scripts make no second."""
    global _last
    asked, (before, at), now = _without_hooks(owner.asked), _last, time.monotonic()
    _last = asked, now
    is_repeated = asked == before and owner.began < at + IDLE_SECONDS
    # In a vacated jail nothing of the command's is left, so the caller need not wait for its end.
    if is_repeated and owner.can_wait and owner.launcher.is_vacated and not _waiting:
        with contextlib.suppress(RuntimeError):  # No thread is left.
            _waiting.append(_Next(asked, owner))
            return
    owner.close(wait=False)


@atexit.register
def end() -> None:
    while _waiting:
        _waiting.pop().end()


os.register_at_fork(after_in_child=_waiting.clear)
