"""A part that keeps up a rule while the host changes a tree, or else ends the jail."""

import contextlib
import threading
from collections.abc import Callable

from jail.linux import locks
from jail.linux.opener import Opener
from jail.owner.launcher import Launcher
from jail.owner.part import Opening, Part
from jail.owner.watching import Watch
from jail.policy.options import Request
from jail.protocol.launcher import JailEnded
from jail.text import printable

_MOST_WARNINGS = 10


class Guard(Part):
    """It looks before each use, and from the watcher's thread in between."""

    what_failed: str  # The start of the reason that it gives for ending a jail.

    def __init__(self, opening: Opening) -> None:
        self.opener, self._lock = Opener(), threading.RLock()
        self._watch: Watch | None = None
        self._warnings: list[str] = []
        self._is_just_built = True

    def check(self, changed: set[str] | None) -> None:
        """Apply the rule to these directories, or to all if None. If it raises, the jail ends."""
        raise NotImplementedError

    def extend(self, watch: Watch) -> None:
        """Have it cover what the last `check` has found."""
        raise NotImplementedError

    def begin_watching(self, launcher: Launcher, is_urgent: Callable[[str], bool]) -> None:
        self._launcher = launcher
        self._watch = Watch(self._look_meanwhile, self._end_jail, is_urgent)

    def turn(self) -> contextlib.AbstractContextManager[object]:
        return locks.unless_forked(self.opener, self._lock)

    def hand_over(self, asked: Request) -> None:
        self._is_just_built = False

    def before_use(self, last: bool) -> None:
        if not (last and self._is_just_built):  # `start` has looked.
            self._look(is_watcher=False)
        self._is_just_built = False

    def look_everywhere(self) -> None:
        """For the moment in which another part has opened the directories that a command barred."""
        self._look(is_watcher=False, everywhere=True)

    def _look_meanwhile(self) -> bool:
        self._look(is_watcher=True)
        return False

    def _look(self, *, is_watcher: bool, everywhere: bool = False) -> None:
        with self.turn():
            if (watch := self._watch) is None:
                return
            if (changed := None if everywhere else watch.take()) == set():
                return
            try:
                self.check(changed)
            except Exception as error:  # `changed` is taken, so no later look would make up for it.
                self._end_jail(error)
                return
            # The first watches are slow to set, so no command waits for them.
            if self.opener.is_this_process and (is_watcher or watch.is_complete):
                self.extend(watch)

    def _end_jail(self, error: Exception) -> None:
        self.failure = f"{self.what_failed}: {error}"
        self._launcher.kill(JailEnded(self.failure))

    def warn(self, warning: str) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(printable(warning))

    def take_warnings(self) -> list[str]:
        taken, self._warnings = self._warnings, []
        return taken

    def close(self) -> None:
        if watch := self._watch:
            watch.close()
        with self._lock:
            self._watch = None
