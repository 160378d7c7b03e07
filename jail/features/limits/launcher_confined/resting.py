"""Whether the watchdog may stop sampling, because the fork server will tell when anything runs.

The fork server's side is ../server/activity.py. It names the processes that it watches, and the
watchdog rests only if a sample taken after that finds no other.
"""

import time

from jail.features.limits.messages import StopWatching, WatchActivity, WatchingActivity
from jail.launcher.confined import processes
from jail.protocol.channel import Channel

_QUIET = 0.1  # Seconds of it, before the first request.
_BETWEEN_REQUESTS = 1.0  # Each costs the fork server a walk, which no limit of the jail's counts.


class Rest:
    def __init__(self, server: Channel, init: int) -> None:
        self._server, self._init = server, init
        self.interval: float | None = None  # At which the fork server has been asked to look.
        self._watched: set[int] | None = None  # None until it has answered.
        self._pids: set[int] = set()
        self._ask_at = 0.0
        self._serial = 0

    def note_watched(self, answer: WatchingActivity) -> None:
        if self.interval is not None and answer.serial == self._serial:
            self._watched = set(answer.pids)

    def end(self) -> None:
        if self.interval is not None:
            self._server.offer(StopWatching())
        self.interval = self._watched = None
        self._ask_at = max(self._ask_at, time.monotonic() + _QUIET)

    def is_allowed(
        self, pids: set[int], commands: list[int], is_quiet: bool, interval: float
    ) -> bool:
        """Call after each sample. The jail must not run unseen for more than `interval` seconds."""
        before, self._pids, now = self._pids, pids, time.monotonic()
        is_outdated = self.interval is not None and not 0.5 < self.interval / interval < 1.25
        if not is_quiet or pids != before or is_outdated or self._is_any_unwatched():
            self.end()
        elif self._watched is None and now >= self._ask_at:
            self.interval, self._ask_at = interval, now + _BETWEEN_REQUESTS
            self._serial += 1
            self._server.offer(WatchActivity(self._serial, self._init, commands, interval))
        return self._watched is not None

    def _is_any_unwatched(self) -> bool:
        """One listing can miss a process that forks and exits just as the pids wrap around."""
        if self._watched is None:
            return False
        return not self._pids.union(processes.pids()) <= self._watched
