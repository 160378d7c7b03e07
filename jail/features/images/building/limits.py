"""Holding a build to its time, memory and disk. A jail's own watchdog knows only its commands."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator

from jail.errors import JailError
from jail.features.images.storage import rights
from jail.linux import proc
from jail.owner.launcher import Launcher
from jail.policy.profile import Profile
from jail.policy.values import show_size
from jail.text import show_duration

INTERVAL = 0.1  # Seconds between looks.
_REST, _LEAST_REST = 10, 5.0  # Between walks of the disk: in multiples of one, and in seconds.
_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", re.M)


class Limits:
    def __init__(self, profile: Profile, work: str) -> None:
        self.profile, self._work = profile, work
        self._began = time.monotonic()
        self._next_walk = self._began + _LEAST_REST
        self._used, self._free = 0, self._free_now()

    @contextlib.contextmanager
    def watching(self, launcher: Launcher) -> Iterator[None]:
        """Kills the jail at a limit, and then raises JailError.

        It has a thread, since whoever reads the build's output may keep the caller's waiting.
        """
        over, breaches = threading.Event(), []

        def watch() -> None:
            try:
                while not over.wait(INTERVAL):
                    self._check(launcher.init_pid)
            except Exception as error:  # A build that cannot be measured ends too.
                breaches.append(error)
                launcher.kill()

        (thread := threading.Thread(target=watch, name="jail-build", daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()
        if breaches:
            raise breaches[0]

    def _check(self, init: int) -> None:
        timeout, memory, disk = self.profile.timeout, self.profile.memory, self.profile.disk
        if timeout and time.monotonic() > self._began + timeout:
            raise _reached("timeout", show_duration(timeout))
        if memory and _memory(init) > memory:
            raise _reached("memory", show_size(memory))
        if disk and self._is_over(disk):
            raise _reached("disk", show_size(disk))

    def _free_now(self) -> int:
        found = os.statvfs(self._work)
        return found.f_bfree * found.f_frsize

    def _is_over(self, limit: int) -> bool:
        """A walk is urgent if the filesystem has lost as much room as the build had left."""
        began, free = time.monotonic(), self._free_now()
        if self._free - free > limit - self._used or began > self._next_walk:
            self._used, self._free = rights.size(self._work), free
            took = time.monotonic() - began
            self._next_walk = began + max(took * _REST, _LEAST_REST)
        return self._used > limit


def _reached(name: str, value: str) -> JailError:
    return JailError(f"the limit of {value} was reached; raise it with --{name}")


def _memory(init: int) -> int:
    """By thread, since a process whose first thread has exited shows none under its own pid."""
    kibibytes, top = 0, f"{init}/root/proc"
    with contextlib.suppress(OSError):  # The jail has ended.
        for pid in filter(str.isdigit, os.listdir(f"/proc/{top}")):
            with contextlib.suppress(OSError):
                threads = os.listdir(f"/proc/{top}/{pid}/task")
                statuses = (proc.read(f"{top}/{pid}/task/{each}", "status") for each in threads)
                kibibytes += sum(map(int, next(filter(None, map(_RESIDENT.findall, statuses)), [])))
    return kibibytes << 10
