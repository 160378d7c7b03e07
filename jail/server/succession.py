"""Finishing what a jail's owner does after the jail has ended, should it die first.

A killed owner's channels close before it is dead, and a live one can be killed in its last steps.
"""

import collections
import contextlib
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from jail.linux import forks
from jail.linux.descriptors import readable
from jail.linux.loop import Loop
from jail.server.helper import Helper, ServedJail

_TIME_TO_DIE = 2  # Seconds that the fork server, as it exits, waits for an unfinished owner to die.
_BETWEEN_LOOKS = 0.1
_LONGEST_WORK = 60  # An owner that takes longer is no longer followed.


class Work(NamedTuple):
    name: str  # Of the process that does it.
    is_unfinished: Callable[[], bool]
    finish: Callable[[], None]  # Should this fail too, the next launch does it.


class _Followed(NamedTuple):
    work: Work
    owner: int  # A pidfd.
    deadline: float


class Successor(Helper):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._followed: collections.deque[tuple[float, _Followed]] = collections.deque()  # By when.

    def follow_owner(self, jail: ServedJail, work: Work) -> None:
        """Call from `clear_up`."""
        with contextlib.suppress(OSError):  # Out of descriptors. The other jails must go on.
            if readable(jail.owner, 0):
                self._start(work)
            elif work.is_unfinished():
                self._later(_Followed(work, os.dup(jail.owner), time.monotonic() + _LONGEST_WORK))

    def due(self) -> float | None:
        return self._followed[0][0] if self._followed else None

    def look(self) -> None:
        self._check(self._followed.popleft()[1], 0)

    def close(self) -> None:
        for _, followed in self._followed:
            self._check(followed._replace(deadline=0), _TIME_TO_DIE)

    def _later(self, followed: _Followed) -> None:
        self._followed.append((time.monotonic() + _BETWEEN_LOOKS, followed))

    def _check(self, followed: _Followed, patience: float) -> None:
        with contextlib.suppress(OSError):
            if followed.work.is_unfinished():
                if readable(followed.owner, patience):
                    self._start(followed.work)
                elif time.monotonic() < followed.deadline:
                    self._later(followed)
                    return
        os.close(followed.owner)

    def _start(self, work: Work) -> None:
        self.loop.watch_child(forks.start(work.name, work.finish, []))
